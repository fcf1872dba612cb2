"""Gathers what the views show: snapshots of tasks, and the dashboards' overview."""

from __future__ import annotations

import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable

from gpucells.core.runtime import Runtime
from gpucells.core.task import Task, Wait
from gpucells.model import forks
from gpucells.model.faults import survive
from gpucells.model.overview import (
    MOST_PAUSES,
    MOST_UNFINISHED,
    Need,
    Overview,
    Pause,
    RunView,
)
from gpucells.model.snapshots import State, TaskInfo
from gpucells.model.spec import CPU
from gpucells.status import explain
from gpucells.status.occupancy import Occupancy, OccupancyReader
from gpucells.status.queued import Queued

_FRESH_FOR = 0.5  # seconds: the holders of memory, in status lines


class OverviewBuilder:
    def __init__(self, runtime: Runtime) -> None:
        self._occupancy = OccupancyReader(runtime)
        self.variable_memory = self._occupancy.variable_memory
        self._core = runtime.core
        self._lock = forks.lock()
        self._finished: dict[int, RunView] = {}
        self._queued = Queued(runtime.core)
        self._looked_at = 0.0

    def overview(self) -> Overview:
        with self._lock:
            devices, variables, _ = self._look_at_memory(at_once=_is_asked_by_a_cell())
            at, runs, known = self._core.atomically(
                lambda: (time.time(), self._runs(), len(self._core.history.runs))
            )
            return Overview(at, devices, runs, max(0, known - len(runs)), variables)

    def snapshots(self, tasks: Callable[[], Iterable[Task]], with_why: bool) -> tuple[TaskInfo, ...]:
        """`tasks` is called under the core's lock."""
        core = self._core
        if core.scheduler.may_queue_for_memory and not core.is_locked_here():
            at_once = with_why and _is_asked_by_a_cell()
            with self._lock:
                if at_once or time.monotonic() > self._looked_at + _FRESH_FOR:
                    survive("find who holds memory", lambda: self._look_at_memory(at_once))
        return core.atomically(
            lambda: tuple(explain.snapshot(each, self._queued, with_why) for each in tasks())
        )

    def _look_at_memory(self, at_once: bool) -> Occupancy:
        self._looked_at = time.monotonic()
        found = self._occupancy.read(at_once)
        self._core.atomically(lambda: self._queued.note_memory(found.holders))
        return found

    def _runs(self) -> tuple[RunView, ...]:
        unfinished, known = self._core.unfinished.values(), self._finished
        run = functools.partial(_run, queued=self._queued)

        def finished(task: Task) -> RunView:
            """It still gains transfers, when what was moved for it comes back."""
            view = known.get(task.number)
            return view if view and len(view.task.transfers) == len(task.transfers) else run(task)

        self._finished = {task.number: finished(task) for task in self._core.finished}
        begun = (task for task in unfinished if task.state is not State.QUEUED)
        queued = (task for task in unfinished if task.state is State.QUEUED)
        shown = map(run, itertools.islice(itertools.chain(begun, queued), MOST_UNFINISHED))
        return tuple(sorted([*self._finished.values(), *shown], key=lambda run: run.number))


def _is_asked_by_a_cell() -> bool:
    """That prints the figures once, so they cannot be left to catch up."""
    return threading.current_thread() is threading.main_thread()


def _run(task: Task, queued: Queued) -> RunView:
    parts = [each for each in (task, *(task.body.items.values() if task.body else ())) if each.slot]
    meters = [each.body.meter for each in parts if each.body and each.body.meter and each.device != CPU]
    return RunView(
        number=task.number,
        task=explain.snapshot(task, queued),
        cell_id=task.cell_id,
        stream=task.usage.timeline_row,
        current_bytes=sum(meter.current for meter in meters) if meters else None,
        reserved_bytes=sum(each.slot.memory for each in parts if each.slot),
        pauses=tuple(map(_pause, task.waits[-MOST_PAUSES:])),
        needs=tuple(Need(run, tuple(subjects)) for run, subjects in sorted(task.upstream.items())),
    )


def _pause(wait: Wait) -> Pause:
    return Pause(wait.at, None if wait.ended is None else wait.at + wait.ended - wait.began, wait.what)
