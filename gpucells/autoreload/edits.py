"""Modules that were edited while tasks use them. Their reload takes its place in the order of cells.

Earlier tasks keep the old code. The first later cell to reach the module waits for them, and reloads it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpucells.core import reasons
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.state import Shared
from gpucells.core.task import Task
from gpucells.model import forks, paths
from gpucells.model.claims import Cause, Claims, Conflict, Touch
from gpucells.model.errors import Interruption

Reload = Callable[[set[str]], object]


class _Edit(NamedTuple):
    after: int  # the newest cell when it was noticed
    modules: frozenset[str]  # itself, and the other edited ones that it may import from
    reload: Reload


class Edits:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._dependencies = shared.dependencies
        self._pending: dict[str, _Edit] = {}
        self.reloads = 0  # a trace from before the latest may have followed old code
        self.reloading = forks.rlock()  # taken before the runtime's lock
        shared.dependencies.widen = self._widen

    def __bool__(self) -> bool:
        return bool(self._pending)

    def notice(self, edited: Mapping[str, frozenset[str]], reload: Reload) -> None:
        """Before a cell: reload what no task uses. Each module comes with those that it must not precede."""
        with self._shared.lock:
            for name, modules in edited.items():
                self._pending.setdefault(name, _Edit(self._dependencies.newest, modules | {name}, reload))
            free = {name for name, edit in self._pending.items() if not self._users(name, edit)}
        self._reload(free)

    def due(self, cell: Cell) -> set[str]:
        """The modules that must be reloaded before this cell runs."""
        with self._shared.lock:
            return self._due(cell, cell.claims)

    def catch_up_plain(self, due: set[str]) -> None:
        shared = self._shared
        while True:
            with shared.lock:
                if not (obstacles := self._obstacles(due)):
                    break
                woken = shared.watch([obstacles[0].cell])
            other, conflict = obstacles[0]
            shared.notice(woken, reasons.waiting_for(conflict, other.name), reasons.hint(conflict))
        self._reload(due)

    def catch_up_task(self, task: Task) -> None:
        """On its thread, before it starts."""
        cell, body = task.cell, task.body
        assert body is not None and body.waits is not None
        while self._pending and cell.parent is None:
            with self._shared.lock:
                if body.ending:
                    raise Interruption
                self._dependencies.refresh(cell)
                due = self._due(cell, cell.claims)
                if body.waits.block_on(self._obstacles(due) or self._undecided(cell)):
                    continue
            if not due:
                return
            self._reload(due)

    def catch_up_idle(self) -> None:
        """The last task may have ended since the cell was announced."""
        if self._pending and not self._shared.unfinished:
            self._reload(set(self._pending))

    def _due(self, cell: Cell, claims: Claims) -> set[str]:
        earlier = {name for name, edit in self._pending.items() if edit.after < cell.order}
        return earlier if claims.any_name or claims.alone else earlier & claims.modules

    def _obstacles(self, names: set[str]) -> list[Obstacle]:
        edits = [(name, self._pending[name]) for name in sorted(names & self._pending.keys())]
        return [obstacle for name, edit in edits for obstacle in self._users(name, edit)]

    def _users(self, name: str, edit: _Edit) -> list[Obstacle]:
        """Newest first. A foreground task is either over or the one that asks."""
        tasks = [task for task in self._shared.unfinished.values() if task.number <= edit.after]
        cells = [task.cell for task in tasks if not (task.cell.exited or task.foreground)]
        if cells:
            self._dependencies.refresh(cells[-1])
        conflict = Conflict(Cause.EDITED, name)
        return [Obstacle(cell, conflict) for cell in reversed(cells) if cell.claims.modules & edit.modules]

    def _undecided(self, cell: Cell) -> list[Obstacle]:
        """An input that is still being made, by code of an edited module, may turn out to hold more of it."""
        earlier = {name for name, edit in self._pending.items() if edit.after < cell.order}
        bases, seen = [*cell.bases], set()
        while bases:
            if (base := bases.pop()) not in seen and not base.exited:
                if names := earlier & base.claims.modules:
                    return [Obstacle(base, Conflict(Cause.EDITED, min(names)))]
                seen.add(base)
                bases += base.bases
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
                self._note_reloaded(modules)

    def _note_reloaded(self, modules: set[str]) -> None:
        shared = self._shared
        with shared.lock:
            self.reloads += 1
            for name in modules:
                del self._pending[name]
            for task in list(shared.unfinished.values()):
                if not task.cell.started and task.cell.claims.modules & modules:
                    task.cell.sketched = True  # so it is traced again
                    shared.nudge(task.number)

    def _widen(self, cell: Cell, claims: Claims) -> None:
        """Until a task's new code can be read, later cells must expect it to change whatever it is given."""
        if self._pending and cell.name and not cell.started and self._due(cell, claims):
            survey = self._shared.notebook.inspector.survey
            for name in sorted(claims.reads):
                claims.changes.append(
                    Touch(name, survey(self._dependencies.version(cell, name).value).everything)
                )
            claims.files_written.add(paths.WILDCARD)
