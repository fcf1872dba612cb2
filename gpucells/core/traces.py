"""Keeps the cells' claims up to date, as the tasks before them end. Analysis runs outside the core's lock."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager

from gpucells.analysis.interpreter import guesses
from gpucells.analysis.interpreter.values import UNBOUND, UNKNOWN, Value
from gpucells.analysis.interpreter.world import Notebook, Stores, Trace, World
from gpucells.core.cells import Basis, Cell
from gpucells.core.dependencies import NEAREST, Dependencies
from gpucells.core.hooks import Feature
from gpucells.execute.namespace import ABSENT
from gpucells.isolation.figures import Figures
from gpucells.model.claims import Claims, Touch


class _Changes:
    """What the tasks before a cell will change. It grows along a refresh, which would else be quadratic."""

    def __init__(self) -> None:
        self.changers: list[tuple[Cell, int, list[Touch]]] = []  # each with its revision
        self.stores: list[Stores] = []

    def add(self, cells: list[Cell]) -> None:
        """Under the lock. Of many at once, only the nearest will be compared with the trace."""
        self.changers += [(each, each.revision, each.claims.changes) for each in cells[-NEAREST:]]
        footprints = (each.footprint for each in cells if not each.exited)
        self.stores += [each.stores for each in footprints if each and each.stores]


class Traces:
    def __init__(
        self,
        dependencies: Dependencies,
        notebook: Notebook,
        lock: AbstractContextManager[object],
        figures: Figures,
        features: list[Feature],
        nudge: Callable[[int], None],
    ) -> None:
        self._dependencies = dependencies
        self._notebook = notebook
        self._lock = lock
        self._figures = figures
        self._features = features
        self._nudge = nudge

    # Under the lock

    def is_stale(self, cell: Cell) -> bool:
        """Whether it or one before it must be traced again."""
        return any(each.is_stale and not each.exited for each in (cell, *self._dependencies.earlier(cell)))

    def needs_refresh(self, cell: Cell) -> bool:
        return self.is_stale(cell) or bool(self._dependencies.failed_runs.to_survey(cell.order))

    # Without the lock

    def may_wait_roughly(self, cell: Cell) -> bool:
        """In a long queue, a refresh at each wait would be quadratic. But a guess must fail no cell."""
        if len(self._dependencies.open) <= NEAREST:
            return False
        with self._lock:
            return (
                self._dependencies.has_earlier(cell, NEAREST)
                and not any(self._dependencies.failed_runs.affecting(cell.order))
                and self.is_stale(cell)
            )

    def refresh(self, cell: Cell) -> None:
        """Bring the claims of this cell and all before it up to date."""
        with self._lock:
            cells, failed_runs = (
                (*self._dependencies.earlier(cell), cell),
                self._dependencies.failed_runs.to_survey(cell.order),
            )
        changes = _Changes()
        for each in cells:
            if each.exited:
                continue
            if each.is_stale and not self._keep_trace(each):
                self._trace(each, changes)
            if each.is_changer:
                with self._lock:
                    changes.add([each])
        for failed in failed_runs:
            self._dependencies.failed_runs.survey(failed)

    def trace_new(self, cell: Cell) -> None:
        """Quickly, for a cell that is sure to be refreshed before it runs."""
        if len(self._dependencies.open) <= NEAREST:
            self.refresh(cell)
        elif cell.needs is None:
            self.trace_roughly(cell)

    def trace_roughly(self, cell: Cell) -> None:
        """Without bringing the earlier cells up to date. That is enough to wait by, but not to go ahead."""
        changes = _Changes()
        with self._lock:
            changes.add(self._dependencies.changers_before(cell))
        self._trace(cell, changes, is_rough=True)

    def _keep_trace(self, cell: Cell) -> bool:
        """Take a stale trace for a new one, if all that it assumed has held."""
        with self._lock:
            basis, footprint = cell.basis, cell.footprint
            if (
                basis.quiet_since != self._dependencies.changers_seen
                or cell.is_invalid
                or not footprint
                or cell.parent
            ):
                return False
            if not basis.has_moved:
                basis.is_rough = False
                return True
            inputs = (
                (guess, self._dependencies.version(cell, name).value) for name, guess in basis.guesses.items()
            )
            if all(base.exited for base in basis.revisions) and guesses.held(footprint, inputs):
                cell.basis = Basis(basis.invalidations, quiet_since=basis.quiet_since)
                return True
        return False

    def _trace(self, cell: Cell, before: _Changes, is_rough: bool = False) -> None:
        from gpucells.analysis.interpreter import tracer  # too slow to import while the extension loads

        with self._lock:
            statements, missed = cell.statements, cell.missed
            basis = Basis(cell.invalidations, is_rough=is_rough)
            basis.quiet_since = None if before.changers else self._dependencies.changers_seen
        world = World(self._notebook, lambda name: self._lookup(cell, name, basis), before.stores)
        needs = footprint = tracer.trace(statements, world, cell.displayed, cell.hints, missed, cell.private)
        if needs.doubtful - missed:
            footprint = tracer.trace(
                statements, world, cell.displayed, cell.hints, tracer.EVERY_NAME, cell.private
            )
        claims = footprint.total
        self._adjust(cell, claims, needs)
        # What it changes without reading, as `results[key] = value` does, has no bearing on its trace.
        for other, revision, changes in before.changers if claims.uses else ():
            for theirs in changes:
                for ours in claims.uses:
                    if ours.region.overlaps(theirs.region):
                        basis.revisions.setdefault(other, revision)
                        basis.changers[ours.variable] = other
        has_shrunk = cell.needs is not None and not claims.covers(cell.claims)
        with self._lock:
            if not cell.exited:  # a cancel does not wait for the trace
                cell.needs, cell.footprint, cell.claims, cell.basis = needs, footprint, claims, basis
                cell.revision += 1
                self._dependencies.note_claims(cell)
                if has_shrunk:
                    self._nudge(cell.number)

    def _adjust(self, cell: Cell, claims: Claims, needs: Trace) -> None:
        """For what the source does not show: how and where the cell runs."""
        if cell.exported is not None:
            claims.binds &= cell.exported | claims.globals | cell.real_globals
        claims.binds |= cell.extra_binds
        claims.globals |= ((cell.real_globals - cell.private) & claims.binds) | cell.extra_binds
        if claims.pyplot and self._figures.need_main_thread():
            claims.foreground = "it uses pyplot with a backend that may open windows"
        claims.pyplot &= not self._figures.are_private()
        if cell.started:  # it may by now have taken things out of its inputs, where they cannot be found
            imports = dict(claims.imports)
            claims.absorb(cell.claims.without_guesses() if cell.has_imported else cell.claims)
            claims.imports = imports
        for feature in self._features:
            feature.traced(cell, claims)
        if cell.wants_worker:
            claims.globals = (claims.globals - cell.private) | (cell.private & claims.reads)
            claims.exclusive = None
            for each in (claims, needs.total, *needs.steps):  # a worker has its own copy of each library
                each.states = {name: why for name, why in each.states.items() if name in claims.modules}
                each.packages &= claims.modules
                each.may_set = ""
        for each in (needs.total, *needs.steps):  # what an earlier statement does on the GPU matters too
            each.exclusive = claims.exclusive

    def _lookup(self, cell: Cell, name: str, basis: Basis) -> tuple[list[object], Value]:
        pending: Value = frozenset()
        with self._lock:
            for other in self._dependencies.binders(cell, name):
                if other.footprint:
                    basis.revisions.setdefault(other, other.revision)
                    basis.setters.add(other)
                    pending |= other.footprint.outputs.get(name, UNKNOWN) - UNBOUND
                    basis.guesses[name] = pending
                    if other.footprint.certainly_binds(name) and not other.stopping:
                        return [], pending
            current = self._dependencies.version(cell, name).value
        return [] if current is ABSENT else [current], pending
