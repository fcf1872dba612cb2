"""What a failed task leaves behind, so that no later cell runs on stale values unawares."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from gpucells.analysis.interpreter.world import Notebook
from gpucells.core.cells import Cell
from gpucells.execute.postmortem import PostMortem
from gpucells.model.claims import Claims, Touch

_SWEPT_PER_CALL = 64  # failed runs, on average, while tasks are unfinished


@dataclass(eq=False, slots=True)
class Failure:
    """A root cause. The tasks that are skipped because of it share it."""

    task: str
    what: str  # "failed at line 3 (ValueError: ...)" or "was cancelled"
    seen_at: int | None = None  # cells numbered after this are not affected
    superseded: bool = False  # its cell was run again
    is_cancellation: bool = False
    postmortem: PostMortem | None = None  # while it is among the recent ones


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
    changed_ids: list[Touch] | None = None  # once it has let go of the objects that it changed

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

    def affecting(self, number: int) -> Iterator[FailedRun]:
        for failed in reversed(self._all):
            if failed.number < number and (failed.cleared_at is None or number <= failed.cleared_at):
                yield failed

    def to_survey(self, number: int) -> list[FailedRun]:
        return [failed for failed in self.affecting(number) if failed.changed_ids] if self._all else []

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
            if failed.changed_ids is None and oldest > failed.newest_at_end:
                ids = [Touch(touch.variable, touch.region.ids_only()) for touch in failed.claims.changes]
                failed.changed_ids = failed.claims.changes = ids

    def clear(self) -> None:
        self._all = []

    def survey(self, failed: FailedRun) -> None:
        """Ids and addresses get reused, so trust only those still reachable from the same variable."""
        namespace, inspector = self._notebook.namespace, self._notebook.inspector
        reachable = {
            variable: inspector.survey(value).everything
            for variable, root in failed.roots.items()
            if id(value := namespace.get(variable, failed)) == root
        }
        failed.claims.changes = [
            Touch(touch.variable, touch.region.within(reachable[touch.variable]).ids_only())
            for touch in failed.changed_ids or ()
            if touch.variable in reachable
        ]
