"""Tell whether tracing some code again could show anything new.

Each round of a loop makes new objects, so values never repeat. Their shapes do: there are only so many.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Hashable

from gpucells.analysis.interpreter.values import Atom, Bound, Fresh, Function, Live, Part, Text, Value, join

_DEEPEST = 3  # what lies further in counts as being at this depth
Shape = tuple[int, Hashable]


def shapes(value: Value, older_than: int = 0) -> set[Shape]:
    """What a value holds, at which depth. Objects made before `older_than` keep their identity."""
    found: set[Shape] = set()
    pending = [(0, atom) for atom in value]
    seen = set(pending)
    while pending:
        depth, atom = pending.pop()
        outside, inside = _opened(atom, older_than)
        found.add((depth, outside))
        more = {(min(depth + 1, _DEEPEST), each) for each in inside} - seen
        seen |= more
        pending += more
    return found


def _opened(atom: Atom, older_than: int) -> tuple[Hashable, Value]:
    if isinstance(atom, Fresh) and atom.serial >= older_than:
        classes = frozenset(each for each in atom.classes if not isinstance(each, Fresh))
        return (atom.role, atom.sorts, classes), join(atom.fields.values())
    if isinstance(atom, Part) and isinstance(atom.whole, Fresh):
        return (Part, atom.attribute), frozenset([atom.whole])
    if isinstance(atom, Function):
        return (atom.node, atom.closure if atom.closure and atom.closure.is_live else None), held_by(atom)
    if isinstance(atom, Bound):
        return Bound, atom.callee | atom.arguments.all()
    if type(atom) is Live and type(atom.thing) in (int, float, bool):
        return (Live, atom.thing), frozenset()  # negating makes a new object each time
    return Text if isinstance(atom, Text) else atom, frozenset()


def held_by(function: Function) -> Value:
    held, scope = list(function.defaults.values()), function.closure
    while scope and not (scope.module or scope.is_live):
        held += [scope.names[name] for name in _mentioned(function.node) if name in scope.names]
        scope = scope.parent
    return join(held)


@functools.lru_cache(maxsize=1024)
def _mentioned(node: ast.AST) -> frozenset[str]:
    return frozenset(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
