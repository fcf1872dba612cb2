"""How `gpucells.checkpoint` attaches to a task."""

from __future__ import annotations

from contextlib import ExitStack

from gpucells.core.hooks import Feature
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.model.context import Progress


class Checkpoints(Feature):
    def __init__(self, core: Core) -> None:
        self._core = core

    def start(self, task: Task, cleanup: ExitStack) -> None:
        def checkpoint() -> Progress:
            from gpucells.checkpoint import runs  # which imports cloudpickle

            return runs.in_kernel(self._core, task)

        assert task.body is not None
        task.body.context.checkpoint = checkpoint
