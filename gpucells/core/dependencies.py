"""Who may touch what, which version of a variable each cell sees, and so who waits for whom.

The methods under "Traces" take the core's lock only between analyses. The others expect it to be held.
"""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from gpucells.analysis.interpreter import tracer
from gpucells.analysis.interpreter.values import UNBOUND, UNKNOWN, Value
from gpucells.analysis.interpreter.world import Notebook, Trace, World
from gpucells.core.cells import Cell, Obstacle, Version
from gpucells.core.failures import FailedRun, FailedRuns
from gpucells.core.hooks import Feature
from gpucells.cuda.context import Cuda
from gpucells.execute.namespace import ABSENT, store
from gpucells.isolation.figures import Figures
from gpucells.model.claims import Cause, Claims, Conflict, data_conflicts

NEAREST = 32  # tasks that a new one is compared with at submit. The rest come in when its turn is near
_number = operator.attrgetter("number")


class Dependencies:
    def __init__(
        self,
        notebook: Notebook,
        lock: AbstractContextManager[object],
        figures: Figures,
        cuda: Cuda,
        features: list[Feature],
    ) -> None:
        self.namespace = notebook.namespace
        self.open: dict[int, Cell] = {}  # tasks that have not left the device, in order
        self.failed_runs = FailedRuns(notebook)
        self.newest = 0
        self.aside: dict[str, Any] = {}  # taken out of the namespace while a plain cell may bind them
        self.edits = 0  # how often the code that cells reach has changed
        self._lock = lock
        self._features = features
        self._notebook = notebook
        self._figures = figures
        self._cuda = cuda
        self._setters: dict[str, int] = {}
        self._binders: dict[str, list[Cell]] = {}  # by name: the open tasks that may bind it, in order
        self._listed: dict[Cell, frozenset[str]] = {}  # the names under which each is there
        self._readers: dict[str, dict[Cell, None]] = {}  # by name: the open tasks that have it as an input
        self._storing: set[Cell] = set()  # the open tasks that will put something into a live object

    def add(self, cell: Cell) -> None:
        self.open[cell.number] = cell
        for name in cell.inputs:
            self._readers.setdefault(name, {})[cell] = None
        self._list(cell, cell.claims.binds)
        self._note_stores(cell)

    def _note_stores(self, cell: Cell) -> None:
        if cell in self._listed and cell.footprint and cell.footprint.stores:
            self._storing.add(cell)

    def remove(self, cell: Cell) -> None:
        self._storing.discard(cell)
        self._list(cell, set())
        for name in cell.inputs:
            del self._readers[name][cell]
            if not self._readers[name]:
                del self._readers[name]
        del self.open[cell.number], self._listed[cell]

    def _list(self, cell: Cell, names: set[str]) -> None:
        before, self._listed[cell] = self._listed.get(cell, frozenset()), frozenset(names)
        for name in names - before:
            bisect.insort(self._binders.setdefault(name, []), cell, key=_number)
        for name in before - names:
            cells = self._binders[name]
            del cells[bisect.bisect_left(cells, cell.number, key=_number)]
            if not cells:
                del self._binders[name]

    def binders(self, cell: Cell, name: str) -> Iterator[Cell]:
        """The earlier cells that may yet give this one its value of a name, newest first."""
        setter, cells = self.version(cell, name).setter, self._binders.get(name, ())
        before = map(cells.__getitem__, reversed(range(bisect.bisect_left(cells, cell.order, key=_number))))
        items = reversed(cell.parent.items.values()) if cell.parent else ()
        siblings = (each for each in items if each.number < cell.number and name in each.claims.binds)
        for other in itertools.chain(siblings, before) if cell.parent else before:
            if other.number < setter:
                return
            if not other.exited:
                yield other

    def in_use(self, names: frozenset[str]) -> frozenset[str]:
        """Those that an unfinished task binds, or reads from the real namespace."""
        read = (names & each.claims.globals for each in self.open.values() if names and not each.exited)
        return names.intersection(self._binders).union(*read)

    def may_bind(self, names: Iterable[str]) -> bool:
        return any(name in self._binders or self.failed_runs.may_bind(name) for name in names)

    def nearest(self) -> list[Cell]:
        """The latest tasks that are still to end, newest first."""
        return [each for each in itertools.islice(reversed(self.open.values()), NEAREST) if not each.exited]

    def next_number(self) -> int:
        self.newest += 1
        return self.newest

    def earlier(self, cell: Cell) -> list[Cell]:
        found = []
        for cells, limit in (
            (self.open, cell.order),
            (cell.parent.items if cell.parent else {}, cell.number),
        ):
            for other in cells.values():
                if other.number >= limit:
                    break
                found.append(other)
        return found

    # Variables

    def version(self, cell: Cell, name: str) -> Version:
        return cell.inputs.get(name) or self.current(name)

    def current(self, name: str) -> Version:
        value = self.namespace.get(name, ABSENT)
        return Version(self._setters.get(name, 0), self.aside.get(name, ABSENT) if value is ABSENT else value)

    def mark_set(self, name: str, number: int) -> None:
        self._setters[name] = number

    def is_superseded(self, cell: Cell, name: str) -> bool:
        return self._setters.get(name, 0) > cell.number

    def commit(self, cell: Cell, values: dict[str, Any]) -> None:
        """Hand a task's variables to the tasks after it, and to the notebook unless it has newer ones."""
        number = cell.number
        for name, value in values.items():
            if not self.is_superseded(cell, name):
                self._setters[name] = cell.number
                if name in self.aside:
                    self.aside[name] = value
                else:
                    store(self.namespace, name, value)
            version = Version(number, value)
            for later in self._readers.get(name, ()):
                if later.number > number > later.inputs[name][0]:
                    later.inputs[name] = version

    def is_stale(self, cell: Cell) -> bool:
        """Whether it or one before it must be traced again."""
        return any(not each.exited and each.is_stale for each in (cell, *self.earlier(cell)))

    def needs_refresh(self, cell: Cell) -> bool:
        return self.is_stale(cell) or bool(self.failed_runs.to_survey(cell.order))

    # Traces

    def refresh(self, cell: Cell) -> None:
        """Bring the claims of this cell and all before it up to date."""
        with self._lock:
            cells, failed_runs = (*self.earlier(cell), cell), self.failed_runs.to_survey(cell.order)
        changing: list[Cell] = []
        for each in cells:
            if each.exited:
                continue
            if each.is_stale:
                self._trace(each, changing, changing)
            if each.claims.changes or ((footprint := each.footprint) and footprint.stores):
                changing.append(each)
        for failed in failed_runs:
            self.failed_runs.survey(failed)

    def trace_new(self, cell: Cell) -> None:
        """Quickly, for a cell that is sure to be refreshed before it runs."""
        if len(self.open) <= NEAREST:
            self.refresh(cell)
        elif cell.needs is None:
            with self._lock:
                nearest = self.nearest()[::-1]
                storing = sorted((each for each in self._storing if not each.exited), key=_number)
            self._trace(cell, nearest, storing)
            cell.invalidate()

    def _trace(self, cell: Cell, earlier: list[Cell], storing: list[Cell]) -> None:
        with self._lock:
            traced_for, statements, missed = cell.invalidations, cell.statements, cell.missed
            changers = [(other, other.revision, other.claims) for other in earlier if other.claims.changes]
            stores = [
                other.footprint.stores for other in storing if other.footprint and other.footprint.stores
            ]
        bases: dict[Cell, int] = {}
        world = World(self._notebook, lambda name: self._lookup(cell, name, bases), stores)
        needs = footprint = tracer.trace(statements, world, cell.displayed, cell.hints, missed, cell.private)
        if needs.doubtful - missed:
            footprint = tracer.trace(
                statements, world, cell.displayed, cell.hints, tracer.EVERY_NAME, cell.private
            )
        claims = footprint.total
        self._adjust(cell, claims, needs)
        for other, revision, theirs in changers:
            if other not in bases and any(
                each.cause is Cause.CHANGES for each in data_conflicts(claims, theirs)
            ):
                bases[other] = revision
        with self._lock:
            if not cell.exited:  # a cancel does not wait for the trace
                cell.needs, cell.footprint, cell.claims = needs, footprint, claims
                cell.bases, cell.traced_for = bases, traced_for
                cell.revision += 1
                self._note_stores(cell)
                if self._listed.get(cell, claims.binds) != claims.binds:
                    self._list(cell, claims.binds)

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
        for each in (needs.total, *needs.steps):  # what an earlier statement does on the GPU matters too
            each.exclusive = claims.exclusive

    def _lookup(self, cell: Cell, name: str, bases: dict[Cell, int]) -> tuple[list[object], Value]:
        pending: Value = frozenset()
        with self._lock:
            for other in self.binders(cell, name) if name in self._binders or cell.parent else ():
                if other.footprint:
                    bases.setdefault(other, other.revision)
                    pending |= other.footprint.outputs.get(name, UNKNOWN) - UNBOUND
                    if other.footprint.certainly_binds(name) and not other.stopping:
                        return [], pending
            current = self.version(cell, name).value
        return [] if current is ABSENT else [current], pending

    # Conflicts

    def obstacles(self, cell: Cell, wanted: Claims, publishing: set[str], private: bool) -> list[Obstacle]:
        """The earlier tasks that stand in the way of these claims, newest first.

        `publishing` are names that the cell is about to bind in the real namespace. A `private` cell
        is a task, whose writes there cannot be told from an earlier task's unless it comes second.
        """
        found = []
        for other in reversed(self.earlier(cell)):
            if conflict := next(self.between(cell, wanted, publishing, other, private), None):
                found.append(Obstacle(other, conflict))
        return found

    def between(
        self, cell: Cell, wanted: Claims, publishing: set[str], other: Cell, private: bool
    ) -> Iterator[Conflict]:
        """Every conflict with one earlier task."""
        yield from self._needed(cell, wanted, other.number, other.claims)
        yield from self._in_the_way(cell, publishing, other, private)
        if conflict := self._over_the_gpu(cell, wanted, other):
            yield conflict

    def conflicts(self, cell: Cell, earlier: Cell) -> bool:
        """Whether a plain cell needs something of this task, or would disturb it."""
        assert cell.needs is not None
        return any(self._needed(cell, cell.needs.total, earlier.number, earlier.claims)) or bool(
            cell.claims.binds & earlier.claims.globals or self._over_the_gpu(cell, cell.claims, earlier)
        )

    def _over_the_gpu(self, cell: Cell, wanted: Claims, other: Cell) -> Conflict | None:
        reason = wanted.exclusive or (wanted.may_use_gpu and other.claims.exclusive)
        if reason and not (cell.wants_worker or other.wants_worker) and self._cuda.started:
            return Conflict(Cause.EXCLUSIVE, reason)
        return None

    def failure_in_the_way(self, cell: Cell, wanted: Claims) -> tuple[FailedRun, Conflict] | None:
        for failed in self.failed_runs.affecting(cell.order):
            for conflict in self._needed(cell, wanted, failed.number, failed.claims):
                if conflict.needs_result:
                    return failed, conflict
        return None

    def _needed(self, cell: Cell, wanted: Claims, number: int, theirs: Claims) -> Iterator[Conflict]:
        for name in sorted(wanted.reads & theirs.binds):
            if number >= self.version(cell, name).setter:
                yield Conflict(Cause.SETS, name)
        yield from data_conflicts(wanted, theirs)

    def _in_the_way(self, cell: Cell, publishing: set[str], other: Cell, private: bool) -> Iterator[Conflict]:
        theirs = other.claims
        for name in sorted(publishing) if not other.exited else ():
            imported = cell.claims.imports.get(name)
            if imported and imported == theirs.imports.get(name):
                continue  # both bind it to the same module
            if name in theirs.binds and (private or name in theirs.globals):
                yield Conflict(Cause.BOTH_SET, name)
            elif name in theirs.globals:
                yield Conflict(Cause.GLOBAL, name)

    def sweep(self, running_plain: int | None) -> None:
        if self.failed_runs:
            oldest = next(iter(self.open), self.newest + 1)
            self.failed_runs.sweep(min(oldest, running_plain or oldest), more_to_come=bool(self.open))
        if not self.open and not self.failed_runs:
            self._setters.clear()
