"""Trace a cell: run it in the abstract under its hints, and collect the claims of each statement."""

from __future__ import annotations

import ast
import dataclasses
import math
from collections.abc import Container, Sequence, Set

from gpucells.analysis import observations, rules, scopes
from gpucells.analysis.interpreter import on_gpu, outside, reads, reuse, templates
from gpucells.analysis.interpreter.base import OutOfSteps
from gpucells.analysis.interpreter.definitions import Definitions
from gpucells.analysis.interpreter.values import Live, join, one
from gpucells.analysis.interpreter.world import Trace, Unanalysable, World
from gpucells.model.claims import Claims
from gpucells.model.errors import describe
from gpucells.model.spec import FILE_PREFIX, Hints


class _Everything:
    def __contains__(self, name: object) -> bool:
        return True


EVERY_NAME = _Everything()
LONG = 100  # steps, about 10 ms. A longer trace is recorded, so that it can be used again


def trace(
    statements: Sequence[ast.stmt],
    world: World,
    displayed: Container[int],
    hints: Hints,
    from_outside: Set[str] | _Everything = frozenset(),
    private: frozenset[str] = frozenset(),
) -> Trace:
    asked = statements, displayed, hints, from_outside, private
    if reuse.may_have(statements, world) and (known := reuse.find(_outline(*asked), world)):
        return known
    try:
        return _trace(_Tracer(world, from_outside), statements, displayed, hints, private, LONG)
    except OutOfSteps:
        cell = _outline(*asked)
    log = observations.Log(*cell.given(world))
    with log.open():
        tracer = _Tracer(world, from_outside)
        tracer.symbols = dict(zip((*cell.names, *cell.constants), log.symbols, strict=True))
        made = _trace(tracer, statements, displayed, hints, private, math.inf)
    reuse.keep(cell, world, log, made, tracer.identity)
    templates.settle(made)
    return made


def _outline(
    statements: Sequence[ast.stmt],
    displayed: Container[int],
    hints: Hints,
    from_outside: Set[str] | _Everything,
    private: frozenset[str],
) -> reuse.Outline:
    missed = None if isinstance(from_outside, _Everything) else frozenset(from_outside)
    options = tuple(index in displayed for index in range(len(statements))), hints, missed, private
    named = (*hints.reads, *hints.writes, *hints.readonly, *hints.copied, *(missed or ()), *private)
    return reuse.Outline(statements, options, named)


def _trace(
    tracer: _Tracer,
    statements: Sequence[ast.stmt],
    displayed: Container[int],
    hints: Hints,
    private: frozenset[str],
    most_steps: float,
) -> Trace:
    tracer.most_steps = most_steps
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
        if hints.readonly:
            tracer.exempt(hints.readonly, steps)
    except OutOfSteps:
        raise
    except Exception as error:  # whatever cannot be followed is ordered instead
        observations.spoil()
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
    on_gpu.mark_graphs(tracer.library_calls, tracer.top.names, tracer.stores)
    seen = tracer.doubtful, tracer.deleted, tracer.unimported, tracer.library_calls
    return Trace(steps, total, tracer.top.names, tracer.stores, *seen)


class _Tracer(Definitions):
    def apply_hints(self, hints: Hints) -> None:
        if hints.copied:
            self.use(join(map(self.load, hints.copied)))
        for written, hinted in ((False, hints.reads), (True, hints.writes)):
            for name in hinted:
                if name.startswith(FILE_PREFIX):
                    claim = outside.write if written else outside.read
                    claim(self.claims, one(Live(name.removeprefix(FILE_PREFIX))))
                    continue
                value = self.load_global(name)
                self.use(value)
                self.has_hinted_reads |= not written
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
                        dataclasses.replace(t, region=reads.without(t.region, region)) for t in step.changes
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
