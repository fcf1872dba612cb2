"""Use a long trace again for a cell that is alike, as those of a sweep are.

Two cells are alike if they differ only in their variables' names and in constants, and if all that the first
one's trace observed holds for the second, which may have other objects. See `analysis/observations.py`.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from gpucells.analysis import observations, rules, scopes
from gpucells.analysis.interpreter import templates
from gpucells.analysis.interpreter.world import Trace, World
from gpucells.analysis.libraries.catalog import catalog

_MOST = 16  # traces that are kept
_LATER = (scopes.FunctionNode, ast.ClassDef, ast.GeneratorExp)  # their names end up inside values


class Outline:
    """A cell, apart from what may differ in one that is alike."""

    def __init__(self, statements: Sequence[ast.stmt], options: Hashable, named: Iterable[str]) -> None:
        """`named` are the variables that the `options` speak of."""
        self.nodes = [node for statement in statements for node in ast.walk(statement)]
        self.sketch = _sketch(statements)
        self.names: dict[str, int] = {}
        self.constants: list[ast.Constant] = []
        self.fixed = set(named)  # names that are not only those of top-level variables
        self._as_written: set[ast.AST] = set()
        shape = [part for node in self.nodes for part in self._shape(node)]
        self.key = options, catalog.revision, frozenset(catalog.caught), shape

    def _shape(self, node: ast.AST) -> Iterable[object]:
        yield type(node)
        if isinstance(node, ast.Name):
            yield self.names.setdefault(node.id, len(self.names))
        elif isinstance(node, ast.Constant):
            is_free = type(node.value) in (int, float, str) and node not in self._as_written
            self.constants += [node] * is_free
            yield type(node.value) if is_free else repr(node.value)
            return
        elif isinstance(node, _LATER):
            self.fixed.update(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
        yield from self._read_unevaluated(node)
        for field, value in ast.iter_fields(node):
            items = value if type(value) is list else [value]
            yield len(items)
            for each in items if field != "id" else ():
                yield True if isinstance(each, ast.AST) else (each,)
                if type(each) is str and not isinstance(node, ast.Attribute | ast.keyword):
                    self.fixed.add(each.partition(".")[0])

    def _read_unevaluated(self, node: ast.AST) -> Iterable[object]:
        """The tracer looks at some constants in the tree itself."""
        match node:
            case ast.Compare(comparators=given) | ast.Call(ast.Attribute(attr="run_cell_magic"), given):
                self._as_written.update(given)
            case ast.Call(ast.Name(), [ast.Constant(value=count)]) if node.func.id == "range":  # type: ignore[attr-defined]
                yield bool(count)

    def given(self, world: World) -> tuple[list[object], list[object]]:
        """The objects and the values that a trace starts from."""
        objects: list[object] = [world, world.notebook.namespace, *self.nodes]
        return objects, [*self.names, *(node.value for node in self.constants)]


class Kept(NamedTuple):
    sketch: list[object]
    key: object
    names: list[str]
    fixed: frozenset[str]
    record: observations.Record
    template: templates.Template

    def allows(self, outline: Outline) -> bool:
        renamed = (pair for pair in zip(self.names, outline.names, strict=True) if pair[0] != pair[1])
        return not any(
            name in self.fixed or name in outline.fixed or _is_special(name)
            for pair in renamed
            for name in pair
        )


def _is_special(name: str) -> bool:
    return name in vars(builtins) or name in sys.modules or name in rules.SPECIAL_NAMES


def _sketch(statements: Sequence[ast.stmt]) -> list[object]:
    return [(type(each), type(getattr(each, "value", None))) for each in statements]


def may_have(statements: Sequence[ast.stmt], world: World) -> bool:
    """At a glance, which spares most cells an outline."""
    kept = world.notebook.traces
    return bool(kept) and _sketch(statements) in (each.sketch for each in kept)


def find(outline: Outline, world: World) -> Trace | None:
    notebook = world.notebook
    for kept in notebook.traces:
        if kept.key == outline.key and kept.allows(outline):
            with contextlib.suppress(Exception):  # a read that fails will do so again in the trace
                things = observations.replay(kept.record, *outline.given(world))
                if things and catalog.revision == outline.key[1]:
                    notebook.traces = (kept, *(each for each in notebook.traces if each is not kept))
                    return templates.fill(kept.template, things)
    return None


def keep(outline: Outline, world: World, log: observations.Log, trace: Trace, maker: object) -> None:
    names = dict(zip(outline.names, log.symbols, strict=False))
    if log.is_spoilt or not (template := templates.make(trace, log, names, maker)):
        return
    fixed = frozenset(outline.fixed | trace.total.globals | templates.words_in_reasons(trace))
    kept = Kept(outline.sketch, outline.key, list(outline.names), fixed, log.record(), template)
    others = (each for each in world.notebook.traces if not each.record.is_outdated)
    world.notebook.traces = (kept, *others)[:_MOST]
