"""The edges of the dependency graph. They are only shown: `Dependencies` decides who waits.

Every method expects the core's lock to be held.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from gpucells.core.cells import Cell
from gpucells.core.dependencies import NEAREST, Dependencies
from gpucells.core.task import Task
from gpucells.model import paths
from gpucells.model.claims import Cause, Conflict, data_conflicts
from gpucells.model.spec import FILE_PREFIX

_REMEMBERED = 10_000  # variables and files
_WORDS = {
    Cause.PYPLOT: "pyplot",
    Cause.ANY_NAME: "any variable",
    Cause.ALONE: "runs alone",
    Cause.AFTER: "--after",
    Cause.WAIT: "gpucells.wait",
    Cause.RANDOM: "random numbers",
}
_MANY_AT_ONCE = (Cause.USES, Cause.READS_FILE)  # readers do not wait for each other


def subject_of(conflict: Conflict) -> str:
    return _WORDS.get(conflict.cause, conflict.subject)


def _mark(value: object) -> tuple[int, int]:
    """Not a weak reference: lists take none, and torch refuses to swap a tensor that has one."""
    return id(value), id(type(value))


class Lineage:
    def __init__(self, dependencies: Dependencies) -> None:
        self._dependencies = dependencies
        self._writers: dict[str, tuple[int, object]] = {}  # the last run to write each, and what it left

    def __bool__(self) -> bool:
        return bool(self._writers)

    def connect(self, task: Task, after: Iterable[Task]) -> None:
        """At submit. For each thing that it needs, only the last writer counts."""
        cell, claims = task.cell, task.cell.claims
        for other in after:
            task.add_need(other.number, _WORDS[Cause.AFTER])
        names = claims.reads | {touch.variable for touch in (*claims.uses, *claims.changes)}
        names -= self._connect_setters(task)
        pending = self._connect_sharers(task)
        for name in sorted(names - pending):
            run, mark = self._writers.get(name, (0, None))
            if run and mark == _mark(self._dependencies.version(cell, name).value):
                task.add_need(run, name)
        for path in sorted(claims.files_read):
            if (writer := self._writers.get(FILE_PREFIX + path)) and paths.shown(path) not in pending:
                task.add_need(writer[0], paths.shown(path))

    def _connect_setters(self, task: Task) -> set[str]:
        """Return the names that an unfinished task is sure to set."""
        settled = set()
        for name in sorted(task.cell.claims.reads):
            for other in itertools.islice(self._dependencies.binders(task.cell, name), NEAREST):
                task.add_need(other.number, name)
                if other.footprint and other.footprint.certainly_binds(name):
                    settled.add(name)
                    break
        return settled

    def _connect_sharers(self, task: Task) -> set[str]:
        """Return the variables and files that an unfinished task changes."""
        written: set[str] = set()
        for other in self._dependencies.nearest():
            for conflict in data_conflicts(task.cell.claims, other.claims):
                if (subject := subject_of(conflict)) not in written:
                    task.add_need(other.number, subject)
                    if conflict.cause not in _MANY_AT_ONCE:
                        written.add(subject)
        return written

    def record(self, cell: Cell, variables: dict[str, object]) -> None:
        """Once the task's variables have been committed."""
        dependencies = self._dependencies
        changed = {
            touch.variable: dependencies.version(cell, touch.variable).value for touch in cell.claims.changes
        }
        for name, value in (changed | variables).items():
            if dependencies.current(name).value is value and not dependencies.is_superseded(cell, name):
                self._note(name, cell.number, _mark(value))
        for path in cell.claims.files_written:
            self._note(FILE_PREFIX + path, cell.number, None)

    def _note(self, key: str, run: int, mark: object) -> None:
        self._writers.pop(key, None)
        self._writers[key] = run, mark
        if len(self._writers) > _REMEMBERED:
            del self._writers[next(iter(self._writers))]

    def forget(self, names: Iterable[str]) -> None:
        """A plain cell sets these. Its values could have the same marks, as equal small numbers do."""
        for name in names:
            self._writers.pop(name, None)
