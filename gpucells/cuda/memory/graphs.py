"""What autograd graphs keep alive.

A backward pass frees a node's saved tensors without the GIL, and reading one meanwhile would crash the
process. So they are read only while no thread is in one.
"""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

_MOST_NODES = 50_000
_TRIES = 5
_DATA = operator.attrgetter("data")
_IS_TUPLE = tuple.__instancecheck__


class BackwardPassRuns(Exception):
    """The saved tensors cannot be read now."""


def kept_by(roots: Iterable[Any], seen: set[Any]) -> list[object]:
    """The leaves and saved tensors behind these nodes. Those in `seen` are left out, and the rest added."""
    pending, kept, saved = list(roots), [], []
    names_of: Any = functools.cache(lambda cls: [name for name in dir(cls) if name.startswith("_raw_saved_")])
    while pending and len(seen) < _MOST_NODES:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            saved += [(node, name) for name in names_of(type(node))]
            # A custom function's node is its `ctx`, on which it may have put anything.
            kept.append(vars(node) if hasattr(node, "__dict__") else getattr(node, "variable", None))
    return kept + _read(saved) if saved else kept


def _read(saved: list[tuple[Any, str]]) -> list[object]:
    """Each attribute is one saved tensor or a tuple of them. `data` runs none of the user's hooks."""
    found: list[object] = []
    raw = itertools.starmap(getattr, saved)
    single = map(getattr, raw, itertools.repeat("data"), itertools.repeat(None))
    while not _take_between_passes(single, found):
        pass
    raw = itertools.starmap(getattr, saved)
    # A chain gives up at an error, so each try needs its own.
    while not _take_between_passes(map(_DATA, itertools.chain.from_iterable(filter(_IS_TUPLE, raw))), found):
        pass
    return found


def _take_between_passes(lazily: Iterator[object], found: list[object]) -> bool:
    """The iterator must run no Python. Return False if it stopped at a tuple that has been freed."""
    collects, checked = gc.isenabled(), None
    try:
        gc.disable()  # a finalizer could let another thread run
        for _ in range(_TRIES):
            frames = itertools.chain.from_iterable(
                map(dict.values, map(operator.call, (sys._current_frames,)))
            )
            # From here to the read there is no call and no backward jump, so this thread keeps the GIL.
            innermost = [*frames]
            if innermost == checked:
                found += lazily
                return True
            checked = None if any(map(_is_in_a_pass, innermost)) else innermost
    except RuntimeError:
        return False
    finally:
        innermost, checked = [], None  # one of them is this frame
        if collects:
            gc.enable()
    raise BackwardPassRuns


def _is_in_a_pass(frame: FrameType | None) -> bool:
    autograd = vars(sys.modules["torch.autograd"])  # which has `backward` and `grad`
    while frame is not None and frame.f_globals is not autograd:
        frame = frame.f_back
    return frame is not None
