"""What autograd graphs keep alive.

A backward pass frees a node's saved tensors without the GIL, and reading one meanwhile would crash the
process. So they are read only while no thread is in one.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from gpucells.model import other_threads

_MOST_NODES = 50_000
_TRIES = 5
_DATA, _GLOBALS = operator.attrgetter("data"), operator.attrgetter("f_globals")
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
    autograd = vars(sys.modules["torch.autograd"])  # which has `backward` and `grad`
    for _ in range(_TRIES):
        scopes = map(_GLOBALS, other_threads.stacks(other_threads.innermost_frames()))
        passes, count = map(operator.is_, scopes, itertools.repeat(autograd)), len(found)
        try:
            # The None shows that it was let through.
            other_threads.read_into(found, other_threads.unless(passes, itertools.chain(lazily, [None])))
        except RuntimeError:
            return False
        if len(found) > count:
            found.pop()
            return True
    raise BackwardPassRuns
