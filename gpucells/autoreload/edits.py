"""Modules that were edited while tasks use them. Their reload takes its place in the order of cells.

Earlier tasks keep the old code. The first later cell to reach the module waits for them, and reloads it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

from gpucells.core.cells import Cell, Obstacle
from gpucells.core.hooks import Feature
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.core.waits import TaskWaiter, Waiter
from gpucells.model import forks, paths
from gpucells.model.claims import Cause, Claims, Conflict, Touch

Reload = Callable[[set[str]], object]


class _Edit(NamedTuple):
    after: int  # the newest cell when it was noticed
    modules: frozenset[str]  # itself, and the other edited ones that it may import from
    reload: Reload


class Edits(Feature):
    def __init__(self, core: Core) -> None:
        self._core = core
        self._pending: Mapping[str, _Edit] = {}  # replaced whole, so that it can be read without the lock
        self.reloads = 0  # a trace from before the latest may have followed old code
        self.reloading = forks.rlock()  # taken before the core's locks

    def __bool__(self) -> bool:
        return bool(self._pending)

    def notice(self, edited: Mapping[str, frozenset[str]], reload: Reload) -> None:
        """Before a cell: reload what no task uses. Each module comes with those that it must not precede."""
        with self.reloading:
            newest = self._core.dependencies.newest
            new = {name: _Edit(newest, modules | {name}, reload) for name, modules in edited.items()}
            self._pending = pending = {**new, **self._pending}
            if pending:
                free = self._core.atomically(
                    lambda: {n for n in pending if not self._users({n})}, self._newest_task()
                )
                self._reload(free)

    def due(self, cell: Cell, claims: Claims) -> set[str]:
        """The modules that must be reloaded before this cell runs."""
        earlier = self._edited_before(cell)
        return earlier if claims.any_name or claims.alone else earlier & claims.modules

    def catch_up_plain(self, due: set[str]) -> None:
        Waiter(self._core).wait(lambda: self._users(due), self._newest_task())
        self._reload(due)

    def catch_up_idle(self) -> None:
        """The last task may have ended since the cell was announced."""
        if self._pending and not self._core.unfinished:
            self._reload(set(self._pending))

    # Hooks

    def traced(self, cell: Cell, claims: Claims) -> None:
        """Until a task's new code can be read, later cells must expect it to change whatever it is given."""
        if self._pending and cell.name and not cell.started and self.due(cell, claims):
            survey, version = self._core.notebook.inspector.survey, self._core.dependencies.version
            for name in sorted(claims.reads):
                claims.changes.append(Touch(name, survey(version(cell, name).value).everything))
            claims.files_written.add(paths.WILDCARD)

    def start(self, task: Task, cleanup: ExitStack) -> None:
        cell, due = task.cell, set[str]()

        def find() -> list[Obstacle]:
            nonlocal due
            due = self.due(cell, cell.claims)
            return self._users(due) or self._undecided(cell)

        while self._pending and cell.parent is None:
            TaskWaiter.of(task).wait(find, cell)
            if not due:
                return
            self._reload(due)

    def _newest_task(self) -> Cell | None:
        return next((task.cell for task in reversed(self._core.unfinished_tasks())), None)

    def _edited_before(self, cell: Cell) -> set[str]:
        return {name for name, edit in self._pending.items() if edit.after < cell.order}

    def _users(self, names: set[str]) -> list[Obstacle]:
        """Of the old code, newest first. A foreground task is either over or the one that asks."""
        pending, tasks = self._pending, self._core.unfinished_tasks()[::-1]
        return [
            Obstacle(task.cell, Conflict(Cause.EDITED, name))
            for name in sorted(names & pending.keys())
            for task in tasks
            if task.number <= pending[name].after and not (task.cell.exited or task.foreground)
            if task.cell.claims.modules & pending[name].modules
        ]

    def _undecided(self, cell: Cell) -> list[Obstacle]:
        """An input that is still being made, by code of an edited module, may turn out to hold more of it."""
        earlier, bases, seen = self._edited_before(cell), [*cell.basis.revisions], set()
        while bases:
            if (base := bases.pop()) not in seen and not base.exited:
                if names := earlier & base.claims.modules:
                    return [Obstacle(base, Conflict(Cause.EDITED, min(names)))]
                seen.add(base)
                bases += base.basis.revisions
        return []

    def _reload(self, names: set[str]) -> None:
        with self.reloading:
            pending = self._pending
            if not (edits := [pending[name] for name in names & pending.keys()]):
                return
            modules = {
                name
                for edit in edits
                for name in edit.modules & pending.keys()
                if pending[name].after <= edit.after
            }
            try:
                edits[0].reload(modules)
            finally:
                self._core.atomically(lambda: self._note_reloaded(modules))

    def _note_reloaded(self, modules: set[str]) -> None:
        """At one moment, so that no task starts on the claims of the old code."""
        self.reloads += 1
        self._pending = {name: edit for name, edit in self._pending.items() if name not in modules}
        self._core.retrace(lambda cell: not cell.started and cell.claims.modules & modules)
