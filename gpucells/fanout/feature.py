"""How `--map` and `--scatter` attach to a task."""

from __future__ import annotations

from gpucells.core.hooks import Feature, Proceed
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.fanout.run import FanoutRun
from gpucells.rng.feature import Randomness


class Fanout(Feature):
    def __init__(self, core: Core, randomness: Randomness) -> None:
        self._core = core
        self._randomness = randomness

    def run(self, task: Task, proceed: Proceed) -> None:
        if task.spec.fans_out:
            FanoutRun(self._core, self._randomness, task).run()
        else:
            proceed()
