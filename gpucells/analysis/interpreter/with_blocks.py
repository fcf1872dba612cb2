"""A layer of the tracer: `with`, and what its managers do to gradients and errors."""

from __future__ import annotations

import ast

from gpucells.analysis import rules
from gpucells.analysis.interpreter import gradients
from gpucells.analysis.interpreter.statements import Statements

from gpucells.analysis.interpreter.values import (  # isort: skip
    Arguments, Atom, Live, Value,
    join, part_of,
)  # fmt: skip


class WithBlocks(Statements):
    uses_autocast = False

    def _run_With(self, node: ast.With) -> None:
        recording = self.recording
        for item in node.items:
            value = self._evaluate_scoped(item.context_expr)
            self.uses_autocast |= any(map(_is_autocast, value))
            recording &= not self._stops_gradients(value)
            self.use(value)
            for callee in (each for atom in value for each in self.receivers.methods(atom, "__enter__")):
                if any(call.alone for call in callee.calls):
                    self.apply(callee, value, Arguments())
            if item.optional_vars:
                streams = frozenset(atom for atom in value if getattr(atom, "role", "") == "stream")
                self.assign(item.optional_vars, streams | self._entered(value - streams))
        mark = self.mark()
        with self.gradients(recording):
            self.run(node.body)
        if any(_may_swallow_errors(item.context_expr) for item in node.items):
            self.include_assignments_since(mark)

    _run_AsyncWith = _run_With

    def _stops_gradients(self, manager: Value) -> bool:
        live: dict[Atom, str] = {
            atom: gradients.of_manager(atom.thing) for atom in manager if isinstance(atom, Live)
        }
        if "on" in live.values():
            self.may_record_anywhere()
        return all(live.get(atom) == "off" or getattr(atom, "stops_gradients", False) for atom in manager)

    def _entered(self, manager: Value) -> Value:
        own = join(self.own_member(atom, "__enter__") for atom in manager)
        collections = frozenset(filter(self.is_collection, manager))
        return collections | part_of(manager - collections) | (own and self.call(own, Arguments()))

    def _evaluate_scoped(self, node: ast.expr) -> Value:
        self.scoped = isinstance(node, ast.Call)
        return self.evaluate(node)


def _is_autocast(atom: Atom) -> bool:
    sorts = [type(atom.alike).__name__] if isinstance(atom, Live) else getattr(atom, "sorts", ())
    return any(sort.endswith("autocast") for sort in sorts)


def _may_swallow_errors(manager: ast.expr) -> bool:
    named = manager.func if isinstance(manager, ast.Call) else manager
    return (getattr(named, "id", None) or getattr(named, "attr", None)) in rules.SWALLOW_ERRORS
