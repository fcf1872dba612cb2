"""How workers attach to a task."""

from __future__ import annotations

from collections.abc import Sequence

from gpucells.core.hooks import Feature, Proceed
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.gil.turns import TurnTaking
from gpucells.model.claims import Claims
from gpucells.rng.feature import Randomness
from gpucells.workers.kernel_side.backend import WorkerBackend


class InWorkers(Feature):
    def __init__(self, core: Core, randomness: Randomness, turns: TurnTaking) -> None:
        self._core = core
        self._randomness = randomness
        self._turns = turns
        self._backend = core.backend = WorkerBackend(core)
        core.patches.on_undo(self._backend.close)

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
