"""Trace a cell: run it in the abstract under its hints, and collect the claims of each statement."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Container, Sequence

from gpucells.analysis import rules, scopes
from gpucells.analysis.interpreter import outside
from gpucells.analysis.interpreter.statements import Statements
from gpucells.analysis.interpreter.values import Live, join, one
from gpucells.analysis.interpreter.world import Trace, Unanalysable, World
from gpucells.model.claims import Claims
from gpucells.model.errors import describe
from gpucells.model.spec import FILE_PREFIX, Hints


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


EVERY_NAME = _Everything()


def trace(
    statements: Sequence[ast.stmt],
    world: World,
    displayed: Container[int],
    hints: Hints,
    from_outside: Container[str] = (),
    private: frozenset[str] = frozenset(),
) -> Trace:
    tracer = _Tracer(world, from_outside)
    tracer.assigned_somewhere = scopes.bound_by_cell(statements)
    if private:
        tracer.private, tracer.own_code = private, {node for each in statements for node in ast.walk(each)}
    steps = [Claims() for _ in statements] or [Claims()]
    try:
        tracer.claims = steps[0]
        tracer.apply_hints(hints)
        for index, statement in enumerate(statements):
            tracer.claims = steps[index]
            tracer.run_top_level(statement, index in displayed)
        tracer.settle_evaluation(steps)
        tracer.exempt(hints.readonly, steps)
    except Exception as error:  # whatever cannot be followed is ordered instead
        reason = str(error) if isinstance(error, Unanalysable) else describe(error)
        tracer.claims = steps[0]
        tracer.looks_up_any_name(f"it could not be analysed ({reason})")
        steps[0].binds |= tracer.assigned_somewhere
    total = Claims()
    for step in steps:
        total.absorb(step)
    for step in steps:
        step.presets = total.presets
    if total.undescribed or total.packages & rules.FIND_CODE_BY_NAME or rules.TORCHSCRIPT in total.states:
        for claims in (total, steps[0]):
            claims.globals |= private
    for name in tracer.reassigned:
        total.imports.pop(name, None)
    seen = tracer.doubtful, tracer.deleted, tracer.unimported, tracer.library_calls
    return Trace(steps, total, tracer.top.names, tracer.stores, *seen)


class _Tracer(Statements):
    def apply_hints(self, hints: Hints) -> None:
        self.use(join(map(self.load, hints.copied)))
        for written, hinted in ((False, hints.reads), (True, hints.writes)):
            for name in hinted:
                if name.startswith(FILE_PREFIX):
                    claim = outside.write if written else outside.read
                    claim(self.claims, one(Live(name.removeprefix(FILE_PREFIX))))
                    continue
                value = self.load_global(name)
                self.use(value)
                if written:
                    self.change(value)
                    self.bind_global(name, value)

    def settle_evaluation(self, steps: list[Claims]) -> None:
        """Readers of a model must not share autocast's casts of it, but gradients depend on that cache."""
        if not self.only_evaluated:
            return
        self.claims = steps[0]
        if not any(step.backward or step.undescribed or step.states for step in steps):
            self.claims.evaluates = True
        elif self.uses_autocast or any(name.endswith(".autocast") for name, _ in self.library_calls):
            self.may_record_anywhere()

    def exempt(self, readonly: Sequence[str], steps: list[Claims]) -> None:
        for atom in join(map(self.outer, readonly)):
            if isinstance(atom, Live):
                region = self.survey(atom).everything
                for step in steps:
                    step.uses += step.changes
                    step.changes = [
                        dataclasses.replace(t, region=t.region.without(region)) for t in step.changes
                    ]

    def run_top_level(self, statement: ast.stmt, displayed: bool) -> None:
        if displayed and isinstance(statement, ast.Expr):
            value = self.evaluate(statement.value)
            with self.gradients(False):
                self.use(value)
        else:
            self.run([statement])
        self.follow_callbacks_again()
        self.seen |= self.claims.sees
