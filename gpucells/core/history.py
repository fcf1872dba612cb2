"""The runs that are remembered, by name, and which takes the place of which.

Several cells may share a task's name, and each keeps its failure. Only the lock's holder changes this.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable

from gpucells.core.failures import FailedRuns
from gpucells.core.task import Task
from gpucells.model.errors import BadRequest
from gpucells.model.snapshots import State

MOST_FINISHED = 10_000  # runs


class History:
    def __init__(self, failed_runs: FailedRuns, forgotten: Callable[[str], object]) -> None:
        """`forgotten` is told each identity of which no run is left."""
        self.runs: dict[int, Task] = {}
        self.unreported: dict[int, Task] = {}  # for `wait`: those that may yet turn out to have failed
        self._failed_runs = failed_runs
        self._forgotten = forgotten
        self._by_name: dict[str, Task] = {}
        self._by_identity: dict[str, list[Task]] = {}  # the newest, and those that may still matter

    def names(self) -> list[str]:
        return list(self._by_name)

    def find(self, name: str) -> Task:
        task = self._by_name.get(name) or self._by_name.get(f"[{name}]")
        if task is not None:
            return task
        names = self.names()
        if close := difflib.get_close_matches(str(name), names, 1):
            raise BadRequest(f"There is no task named '{name}'. Did you mean '{close[0]}'?")
        known = f"The latest are: {', '.join(names[-10:])}." if names else "None has been submitted."
        raise BadRequest(f"There is no task named '{name}'. {known}")

    def runs_named(self, names: Iterable[str]) -> list[Task]:
        """The newest of each, and other cells' runs of that name which have failed unseen or still could."""
        found = []
        for newest in map(self.find, names):
            others = (run for run in self._by_identity.get(newest.spec.identity, ()) if run is not newest)
            found += [*(run for run in others if run.spec.name == newest.spec.name and _matters(run)), newest]
        return found

    def add(self, task: Task, unfinished: int) -> None:
        self.runs[task.number] = self.unreported[task.number] = self._by_name[task.spec.name] = task
        runs = self._by_identity.setdefault(task.spec.identity, [])
        if runs and runs[-1].spec.count != task.spec.count:  # else one cell is submitting several
            for earlier in runs:
                if self._is_repeated(earlier, task):
                    self._supersede(earlier, task)
            runs[:] = filter(_matters, runs)
        runs.append(task)
        if len(self.runs) - unfinished > MOST_FINISHED * 1.1:
            for old in [run for run in self.runs.values() if run.state.finished][:-MOST_FINISHED]:
                self._forget(old)

    def _forget(self, task: Task) -> None:
        del self.runs[task.number]
        if task.failure is None:
            self.unreported.pop(task.number, None)
        if self._by_name.get(task.spec.name) is task:
            del self._by_name[task.spec.name]
        runs = self._by_identity.get(task.spec.identity, [])
        if task in runs:
            runs.remove(task)
        if not runs and self._by_identity.pop(task.spec.identity, None) is not None:
            self._forgotten(task.spec.identity)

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
