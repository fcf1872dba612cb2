"""Read a tensor's gradient while another thread may be training it.

`tensor.grad = None`, as in `zero_grad`, lets other threads run while it frees the old gradient, and only then
clears the pointer. Reading `grad` in between crashes the process.
"""

from __future__ import annotations

import dis
import sys
import time
from collections.abc import Iterator
from itertools import chain, compress, repeat, tee
from operator import attrgetter, contains, getitem
from typing import Any

from gpucells.model import other_threads

_SETTING = (dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"])
_NAMES, _BYTECODE, _OFFSET = map(attrgetter, ("co_names", "co_code", "f_lasti"))


def gradient_of(tensor: Any) -> Any:
    return next(iter(gradients_of([tensor])), None)


def gradients_of(tensors: list[Any]) -> list[Any]:
    """Those that leaves have. They are read together, while no thread may be replacing one."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        leaves = filter(torch.Tensor.is_leaf.__get__, tensors)  # by now, or torch would warn
        gradients = chain(map(torch.Tensor.grad.__get__, leaves), [None])
        while not (found := other_threads.read(other_threads.unless(_may_set_gradients(), gradients))):
            time.sleep(0.0001)
    return [each for each in found if each is not None]


def _may_set_gradients() -> Iterator[bool]:
    """For each thread whose code has the name."""
    first, second, third = tee(other_threads.innermost_frames(), 3)
    has_name = map(contains, map(_NAMES, map(other_threads.code_of, first)), repeat("grad"))
    instructions = map(getitem, map(_BYTECODE, map(other_threads.code_of, second)), map(_OFFSET, third))
    return map(_SETTING.__contains__, compress(instructions, has_name))
