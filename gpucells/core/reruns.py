"""Which run takes the place of which. Several cells may share a task's name, and each keeps its failure.

Every method expects the runtime's lock to be held.
"""

from __future__ import annotations

from gpucells.core.failures import FailedRuns
from gpucells.core.task import Task
from gpucells.model.snapshots import State


class Reruns:
    def __init__(self, failed_runs: FailedRuns) -> None:
        self._failed_runs = failed_runs
        self._runs: dict[str, list[Task]] = {}  # by identity: the newest, and those that may still matter

    def add(self, task: Task) -> None:
        runs = self._runs.setdefault(task.spec.identity, [])
        if runs and runs[-1].spec.count != task.spec.count:  # else one cell is submitting several
            for earlier in runs:
                if self._is_repeated(earlier, task):
                    self._supersede(earlier, task)
            runs[:] = filter(_matters, runs)
        runs.append(task)

    def beside(self, newest: Task) -> list[Task]:
        """Other cells' runs under its name, which have failed unseen or still could."""
        runs = self._runs.get(newest.spec.identity, ())
        return [
            run for run in runs if run.spec.name == newest.spec.name and run is not newest and _matters(run)
        ]

    def forget(self, task: Task) -> bool:
        """Return whether it was the last of its identity."""
        runs = self._runs.get(task.spec.identity, [])
        if task in runs:
            runs.remove(task)
        return not runs and self._runs.pop(task.spec.identity, None) is not None

    def _is_repeated(self, earlier: Task, task: Task) -> bool:
        if earlier.cell_id or task.cell_id:
            return earlier.cell_id == task.cell_id
        # A console does not say which cell it sends. There, the error has been shown and the work is redone.
        failed = self._failed_runs.of(earlier.number)
        return (
            failed is not None and failed.claims.binds - {f"_{earlier.spec.count}"} <= task.cell.claims.binds
        )

    def _supersede(self, earlier: Task, task: Task) -> None:
        earlier.rerun_at = task.number - 1
        ending = earlier.body and earlier.body.ending
        if earlier.failure and (ending.state if ending else earlier.state) is not State.SKIPPED:
            earlier.failure.superseded = True
        if earlier.failure and (failed := self._failed_runs.of(earlier.number)):
            failed.rerun_at = earlier.rerun_at


def _matters(run: Task) -> bool:
    ending = run.body and run.body.ending
    if run.rerun_at is not None or (ending and ending.state is State.CANCELLED):
        return False
    return run.failure.seen_at is None if run.failure else not run.state.finished
