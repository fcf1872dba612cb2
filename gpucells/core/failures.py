"""What a failed task leaves behind, so that no later cell runs on stale values unawares."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass

from gpucells.analysis.interpreter.world import Notebook
from gpucells.core.cells import Cell
from gpucells.model.claims import Claims, Touch

_SWEPT_PER_CALL = 64  # wrecks, on average, while tasks are unfinished


@dataclass(eq=False, slots=True)
class Failure:
    """A root cause. The tasks that are skipped because of it share it."""

    task: str
    what: str  # "failed at line 3 (ValueError: ...)" or "was cancelled"
    seen_at: int | None = None  # cells numbered after this are not affected
    superseded: bool = False  # its cell was run again


@dataclass(eq=False, slots=True)
class FailedRun:
    """The results that a failed, skipped or cancelled task did not finish."""

    number: int
    name: str
    failure: Failure
    claims: Claims
    roots: dict[str, int]  # the id of each variable through which it changed objects
    newest_at_end: int  # the newest cell when it ended
    rerun_at: int | None = None
    ids_only: bool = False

    @property
    def cleared_at(self) -> int | None:
        return min((at for at in (self.failure.seen_at, self.rerun_at) if at is not None), default=None)


class FailedRuns:
    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._all: list[FailedRun] = []
        self._sweeps_asked = 0  # since the last that was made

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, cell: Cell, failure: Failure, newest: int, rerun_at: int | None) -> None:
        theirs, namespace = cell.claims, self._notebook.namespace
        files = theirs.files_written | set(filter(os.path.exists, theirs.files_assumed))
        claims = Claims(binds=theirs.binds, changes=theirs.changes, files_written=files)
        variables = {touch.variable for touch in claims.changes}
        roots = {v: id(cell.inputs[v].value if v in cell.inputs else namespace.get(v)) for v in variables}
        self._all.append(FailedRun(cell.number, cell.name, failure, claims, roots, newest, rerun_at))

    def of(self, number: int) -> FailedRun | None:
        return next((failed for failed in reversed(self._all) if failed.number == number), None)

    def affecting(self, number: int) -> Iterator[tuple[FailedRun, Claims]]:
        for failed in reversed(self._all):
            if failed.number < number and (failed.cleared_at is None or number <= failed.cleared_at):
                yield failed, self._filled(failed) if failed.ids_only else failed.claims

    def may_bind(self, name: str) -> bool:
        return any(name in failed.claims.binds for failed in self._all)

    def sweep(self, oldest: int, more_to_come: bool) -> None:
        """`oldest` is the number of the oldest cell that has yet to finish, or of the next one."""
        self._sweeps_asked += 1
        if more_to_come and len(self._all) > self._sweeps_asked * _SWEPT_PER_CALL:
            return  # or cancelling a long queue would take quadratic time
        self._sweeps_asked = 0
        self._all = [
            failed for failed in self._all if failed.cleared_at is None or oldest <= failed.cleared_at
        ]
        for failed in self._all:
            if not failed.ids_only and oldest > failed.newest_at_end:
                failed.ids_only = True
                failed.claims.changes = [
                    Touch(t.variable, t.region.ids_only()) for t in failed.claims.changes
                ]

    def clear(self) -> None:
        self._all = []

    def _filled(self, failed: FailedRun) -> Claims:
        """Ids and addresses get reused, so trust only those still reachable from the same variable."""
        namespace, inspector = self._notebook.namespace, self._notebook.inspector
        reachable = {
            variable: inspector.survey(namespace[variable]).everything
            for variable, root in failed.roots.items()
            if variable in namespace and id(namespace[variable]) == root
        }
        touches = (touch for touch in failed.claims.changes if touch.variable in reachable)
        changes = [Touch(touch.variable, touch.region.within(reachable[touch.variable])) for touch in touches]
        return dataclasses.replace(failed.claims, changes=changes)
