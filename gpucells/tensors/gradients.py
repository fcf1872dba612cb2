"""Read a tensor's gradient while another thread may be training it.

`tensor.grad = None`, as in `zero_grad`, gives up the GIL while it frees the old gradient, and only then
clears the pointer. Reading `grad` in between crashes the process.
"""

from __future__ import annotations

import dis
import gc
import itertools
import operator
import sys
import time
from types import CodeType
from typing import Any

_POSITION = operator.attrgetter("f_code", "f_lasti")
_SETTING = (dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"])


def gradient_of(tensor: Any) -> Any:
    """It is read only while no thread is at an instruction that may be replacing one."""
    if not tensor.requires_grad:
        return tensor.grad
    collects, checked = gc.isenabled(), None
    try:
        gc.disable()  # a finalizer could let another thread run
        while True:
            frames = map(dict.values, map(operator.call, (sys._current_frames,)))
            lazily = map(_POSITION, itertools.chain.from_iterable(frames))
            # From here to the read there is no call and no backward jump, so this thread keeps the GIL.
            positions = [*lazily]
            if positions == checked:
                return tensor.grad
            checked = None if any(itertools.starmap(_may_set_gradient, positions)) else positions
            if checked is None:
                time.sleep(0.0001)
    finally:
        if collects:
            gc.enable()


def _may_set_gradient(code: CodeType, at: int) -> bool:
    return "grad" in code.co_names and code.co_code[at] in _SETTING
