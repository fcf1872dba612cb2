"""The core with every feature attached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpucells.autoreload.edits import Edits
from gpucells.cache.feature import Cache
from gpucells.checkpoint.feature import Checkpoints
from gpucells.core.runtime import Runtime
from gpucells.core.task import Task
from gpucells.fanout.feature import Fanout
from gpucells.gil.turns import TurnTaking
from gpucells.model.overview import Overview
from gpucells.model.snapshots import TaskInfo
from gpucells.patching.patches import Patches
from gpucells.rng.feature import Randomness
from gpucells.spill.feature import Spill
from gpucells.status.overview import OverviewBuilder
from gpucells.workers.kernel_side.feature import InWorkers


class FullRuntime(Runtime):
    def __init__(self, namespace: dict[str, Any], to_python: Callable[[str], str], patches: Patches) -> None:
        super().__init__(namespace, to_python, patches)
        core = self.core
        self.randomness, self.edits, self.turns = Randomness(core), Edits(core), TurnTaking(core)
        self.spill = Spill(core)
        # Outermost first: a cached map is stored whole, and a task in a worker takes no turns at this GIL.
        core.features += [
            self.randomness,
            self.edits,
            Checkpoints(core),
            Cache(core, self.randomness),
            Fanout(core, self.randomness),
            self.spill,
            InWorkers(core, self.randomness, self.turns),
            self.turns,
        ]
        self.overviews = OverviewBuilder(self)

    @property
    def busy(self) -> bool:
        return super().busy or self.spill.is_active

    def snapshot(self, task: Task, with_why: bool = True) -> TaskInfo:
        return self.overviews.snapshots(lambda: [task], with_why)[0]

    def snapshots(self) -> tuple[TaskInfo, ...]:
        return self.overviews.snapshots(self.core.history.runs.values, with_why=True)

    def overview(self) -> Overview:
        """Safe on any thread that does not hold the core's lock."""
        return self.overviews.overview()
