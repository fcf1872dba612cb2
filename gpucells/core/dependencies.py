"""Who may touch what, which version of a variable each cell sees, and so who waits for whom.

Every method expects the core's lock to be held.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import ModuleType, NoneType
from typing import Any

from gpucells.analysis.interpreter.world import Notebook
from gpucells.core.cells import Cell, Obstacle, Version
from gpucells.core.failures import FailedRun, FailedRuns
from gpucells.cuda.context import Cuda
from gpucells.execute.namespace import ABSENT, store
from gpucells.model.claims import Cause, Claims, Conflict, data_conflicts

NEAREST = 32  # tasks that a new one is compared with at submit. The rest come in when its turn is near
_HOLD_NO_MEMORY = (NoneType, bool, int, float, str, ModuleType)
_number = operator.attrgetter("number")


def _before(cells: list[Cell], number: int) -> list[Cell]:
    return cells[: bisect.bisect_left(cells, number, key=_number)]


def _discard(cells: list[Cell], cell: Cell) -> None:
    at = bisect.bisect_left(cells, cell.number, key=_number)
    if cells[at : at + 1] == [cell]:
        del cells[at]


class Dependencies:
    def __init__(self, notebook: Notebook, cuda: Cuda) -> None:
        self.namespace = notebook.namespace
        self.open: dict[int, Cell] = {}  # tasks that have not left the device, in order
        self.failed_runs = FailedRuns(notebook)
        self.newest = 0
        self.aside: dict[str, Any] = {}  # taken out of the namespace while a plain cell may bind them
        self.edits = 0  # how often the code that cells reach has changed
        self._cuda = cuda
        self._setters: dict[str, int] = {}
        self._binders: dict[str, list[Cell]] = {}  # by name: the open tasks that may bind it, in order
        self._listed: dict[Cell, frozenset[str]] = {}  # the names under which each is there
        self._readers: dict[str, dict[Cell, None]] = {}  # by name: the open tasks that have it as an input
        self._in_order: list[Cell] = []  # the open tasks
        self._changing: list[Cell] = []  # those of them that may change a live object, in order
        self.changers_seen = 0  # goes up whenever a task is found to be one

    def add(self, cell: Cell) -> None:
        self.open[cell.number] = cell
        bisect.insort(self._in_order, cell, key=_number)
        for name in cell.inputs:
            self._readers.setdefault(name, {})[cell] = None
        self._listed[cell] = frozenset()
        self.note_claims(cell)

    def note_claims(self, cell: Cell) -> None:
        """After each trace."""
        if cell not in self._listed:
            return
        if cell.is_changer:
            self.changers_seen += 1
            _discard(self._changing, cell)
            bisect.insort(self._changing, cell, key=_number)
        if new := cell.claims.binds - self._listed[cell]:  # later traces have taken the present values
            for later in self._in_order[bisect.bisect_right(self._in_order, cell.number, key=_number) :]:
                if not new.isdisjoint(later.claims.reads):
                    later.invalidate()
        self._list(cell, cell.claims.binds)

    def remove(self, cell: Cell) -> None:
        _discard(self._in_order, cell)
        _discard(self._changing, cell)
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
            _discard(self._binders[name], cell)
            if not self._binders[name]:
                del self._binders[name]

    def binders(self, cell: Cell, name: str) -> Iterator[Cell]:
        """The earlier cells that may yet give this one its value of a name, newest first."""
        if not (cells := self._binders.get(name, [])) and not cell.parent:
            return
        setter = self.version(cell, name).setter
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
        found = _before(self._in_order, cell.order)
        if cell.parent:
            found += itertools.takewhile(lambda item: item.number < cell.number, cell.parent.items.values())
        return found

    def has_earlier(self, cell: Cell, more_than: int = 0) -> bool:
        return len(self._in_order) > more_than and self._in_order[more_than].number < cell.order

    def changers_before(self, cell: Cell) -> list[Cell]:
        return _before(self._changing, cell.order)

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

    # Conflicts

    def obstacles(
        self, cell: Cell, wanted: Claims, publishing: set[str], private: bool
    ) -> Iterator[Obstacle]:
        """The earlier tasks that stand in the way of these claims, newest first.

        `publishing` are names that the cell is about to bind in the real namespace. A `private` cell
        is a task, whose writes there cannot be told from an earlier task's unless it comes second.
        """
        for other in reversed(self.earlier(cell)):
            if conflict := next(self.between(cell, wanted, publishing, other, private), None):
                yield Obstacle(other, conflict)

    def between(
        self, cell: Cell, wanted: Claims, publishing: set[str], other: Cell, private: bool
    ) -> Iterator[Conflict]:
        """Every conflict with one earlier task."""
        yield from self._needed(cell, wanted, other.number, other.claims)
        if publishing:
            yield from self._in_the_way(cell, publishing, other, private)
        yield from self._over_the_gpu(cell, wanted, publishing, other)

    def conflicts(self, cell: Cell, earlier: Cell) -> bool:
        """Whether a plain cell needs something of this task, or would disturb it."""
        assert cell.needs is not None
        return any(self._needed(cell, cell.needs.total, earlier.number, earlier.claims)) or bool(
            cell.claims.binds & earlier.claims.globals
            or any(self._over_the_gpu(cell, cell.claims, cell.claims.binds, earlier))
        )

    def _over_the_gpu(
        self, cell: Cell, wanted: Claims, publishing: set[str], other: Cell
    ) -> Iterator[Conflict]:
        theirs = other.claims
        reason = wanted.exclusive or (wanted.may_use_gpu and theirs.exclusive)
        if reason and not (cell.wants_worker or other.wants_worker) and self._cuda.started:
            yield Conflict(Cause.EXCLUSIVE, reason)
        if theirs.replays and not other.wants_worker and self._cuda.started:
            for name in sorted(publishing):
                if self._may_hold_memory(name, other):
                    yield Conflict(Cause.REPLAYS, name)
            for touch in wanted.changes:  # as by taking a tensor out of it
                yield Conflict(Cause.REPLAYS, touch.variable)
        # Plain cells, which have no name, share one memory pool for the graphs of all compiled code.
        if wanted.compiled_graphs and not cell.name and theirs.may_use_gpu and self._cuda.started:
            yield Conflict(Cause.COMPILED_OUTPUT)

    def _may_hold_memory(self, name: str, task: Cell) -> bool:
        """By the time that this task runs."""
        value, binders = self.current(name).value, self._binders.get(name, [])
        if any(name not in each.claims.imports for each in _before(binders, task.order)):
            return True
        return value is not ABSENT and type(value) not in _HOLD_NO_MEMORY

    def failure_in_the_way(self, cell: Cell, wanted: Claims) -> tuple[FailedRun, Conflict] | None:
        for failed in self.failed_runs.affecting(cell.order):
            # Cancelling one run of a sweep must not keep the others from storing beside it.
            needed = dataclasses.replace(wanted, changes=[]) if failed.failure.is_cancellation else wanted
            for conflict in self._needed(cell, needed, failed.number, failed.claims):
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
