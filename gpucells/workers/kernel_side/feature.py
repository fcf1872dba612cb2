"""How workers attach to a task."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from gpucells.core.hooks import Feature, Proceed
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.gil.turns import TurnTaking
from gpucells.model.claims import Claims
from gpucells.model.devices import MOST_WORKERS, needs_worker
from gpucells.model.faults import survive
from gpucells.model.spec import PROCESS
from gpucells.rng.feature import Randomness
from gpucells.workers.kernel_side import early_imports
from gpucells.workers.kernel_side.backend import WorkerBackend
from gpucells.workers.kernel_side.pool import Site


class InWorkers(Feature):
    def __init__(self, core: Core, randomness: Randomness, turns: TurnTaking) -> None:
        self._core = core
        self._randomness = randomness
        self._turns = turns
        self.most_parallel: int | None = None
        self._backend = core.backend = WorkerBackend(core)
        core.patches.on_undo(self._backend.close)

    def queued(self, task: Task) -> None:
        """Start its worker, if it is certain where it will need one."""
        spec, slots = task.spec, task.demand.slots
        if task.foreground or task.cell.parent or spec.cache or len(slots) > 1 or sys.platform == "win32":
            return
        if spec.backend == PROCESS or (spec.backend is None and needs_worker(task.device)):
            survive("start a worker early", lambda: self._start_worker(task))

    def _start_worker(self, task: Task) -> None:
        assert task.body is not None and task.cell.needs is not None
        core, workers, site = self._core, self._backend.workers, Site(PROCESS, task.device)
        reads = task.cell.needs.steps[0].reads
        before = [each for name in reads for each in core.dependencies.binders(task.cell, name)]
        before += [each.cell for each in task.body.after if not each.cell.exited]
        if any(each.wants_worker and core.live[each.number].device == site.device for each in before):
            return  # that task's worker will be free by then
        fitting = int(1 / task.demand.share) if task.demand.share else MOST_WORKERS
        most = min(fitting, self.most_parallel or fitting)
        workers.promise(site, task.number, early_imports.of(core, task), most)
        task.body.on_finish.append(lambda: workers.withdraw(task.number))

    def may_wait(self, task: Task) -> bool:
        return self._backend.log_versions.may_wait(task)

    def attempt(self, task: Task, proceed: Proceed) -> None:
        if not task.in_worker:
            return proceed()
        from gpucells.workers.kernel_side.attempt import RemoteAttempt  # which imports cloudpickle

        return RemoteAttempt(self._core, self._backend, self._randomness, task).run(self._turns)

    def before_statement(self, task: Task | None, steps: Sequence[Claims]) -> None:
        """Fetch what a cell in the kernel needs from workers."""
        if directory := self._backend.directory:
            for step in steps:
                directory.prepare(step, task.add_transfer if task else None)
