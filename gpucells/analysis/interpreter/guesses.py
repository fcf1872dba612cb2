"""Whether a trace that guessed at its inputs is as good as a new one, now that they exist.

Only numbers and tuples of them qualify. Anything that can change has to be claimed by its identity or
address, which no guess has, and a string may be a path.
"""

from __future__ import annotations

from collections.abc import Iterable

from gpucells.analysis.interpreter.values import (
    NUMBER,
    UNKNOWN,
    Fresh,
    Live,
    Text,
    Value,
    matching,
    reachable,
)
from gpucells.analysis.interpreter.world import Trace

_SCALARS = (int, float, bool, complex, type(None))
_LONGEST = 32  # items of a tuple
_DEEPEST = 4


def held(trace: Trace, inputs: Iterable[tuple[Value, object]]) -> bool:
    """Each input is the guess, and what came."""
    return not _may_differ(trace) and all(_fits(guess, thing, _DEEPEST) for guess, thing in inputs)


def _may_differ(trace: Trace) -> bool:
    """Knowing a number can tell which item is used, or which file is meant."""
    claims = trace.total
    files = claims.files_read or claims.files_written or claims.files_assumed or claims.folders
    orders = claims.alone or claims.foreground or claims.foreground_on_gpu or claims.exclusive
    touches = claims.uses or claims.changes or trace.stores
    if touches or files or orders or claims.undescribed or claims.states or claims.settings:
        return True
    return any(isinstance(atom, Text) for value in trace.outputs.values() for atom in reachable(value))


def _fits(guess: Value, thing: object, depth: int) -> bool:
    is_anything = UNKNOWN <= guess
    if type(thing) in _SCALARS:
        known = (atom.thing for atom in guess if isinstance(atom, Live))
        is_number = thing is not None and NUMBER <= guess
        return is_anything or is_number or any(type(each) is type(thing) and each == thing for each in known)
    if type(thing) is not tuple or len(thing) > _LONGEST or not depth:
        return False
    tables = [atom.fields for atom in guess if isinstance(atom, Fresh) and atom.role == "container"]
    return bool(is_anything or tables) and all(
        _fits(UNKNOWN if is_anything else matching(tables, at), item, depth - 1)
        for at, item in enumerate(thing)
    )
