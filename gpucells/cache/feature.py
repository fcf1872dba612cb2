"""How `--cache` attaches to a task."""

from __future__ import annotations

from gpucells.cache.rules import refuse_side_effects
from gpucells.core import gpu
from gpucells.core.cells import Cell
from gpucells.core.hooks import Feature, Proceed
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.model.spec import TaskSpec
from gpucells.rng.feature import Randomness


class Cache(Feature):
    def __init__(self, core: Core, randomness: Randomness) -> None:
        self._core = core
        self._randomness = randomness

    def check(self, spec: TaskSpec, cell: Cell, in_foreground: bool) -> None:
        if (
            spec.cache and cell.needs and not (cell.basis.revisions or cell.invalidations)
        ):  # else once its inputs exist
            refuse_side_effects(cell.needs.total)

    def run(self, task: Task, proceed: Proceed) -> None:
        if not task.spec.cache:
            return proceed()
        from gpucells.cache.run import CachedRun  # which imports cloudpickle

        assert task.body is not None
        cached = CachedRun(self._core, self._randomness, task)
        if cached.restore():
            return None
        try:
            proceed()
            gpu.record_end(self._core, task)
            if not task.body.ending:  # a device error may have spoilt the results
                gpu.await_end(self._core, task)
            return None if task.body.ending else cached.keep()
        finally:
            task.body.context.output.recorded()
