"""The thread that samples memory and enforces `--timeout` and `--mem-limit`, while there is need."""

from __future__ import annotations

import contextlib
import functools
import time
from collections import defaultdict

from gpucells.core import gpu
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.cuda import native
from gpucells.model.errors import GPUCellsError, TaskTimeout
from gpucells.model.faults import internal_error, start_thread, survive

_INTERVAL, _WITH_A_LIMIT = 0.1, 0.025  # seconds
_REST = 50  # times as long as a round took


class Monitor:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._running = False

    def start(self) -> None:
        with self._core.lock:
            if not self._running:
                start_thread("gpucells monitor", self._run)
                self._running = True

    def _run(self) -> None:
        core, pause = self._core, _WITH_A_LIMIT
        while True:
            time.sleep(pause)
            with core.lock:
                if not core.live:
                    self._running = False
                    return
                tasks = list(core.placed.values())
            began = time.thread_time()
            survive("sample memory", functools.partial(self._look, tasks))
            self._enforce(tasks)
            limited = any(task.spec.resources.memory_limit for task in tasks)
            pause = max(_WITH_A_LIMIT if limited else _INTERVAL, min(1, (time.thread_time() - began) * _REST))
            if any(task.spec.timeout for task in tasks):
                pause = min(pause, _INTERVAL)
            del tasks

    def _look(self, tasks: list[Task]) -> None:
        core = self._core
        # A foreground task may be capturing a CUDA graph, which calls from other threads would break.
        may_call_cuda = core.cuda.started and not any(task.foreground for task in tasks)
        with contextlib.suppress(RuntimeError):  # a sticky error, which the tasks report
            if core.cuda.started:
                core.budget.meters.sample()
            if may_call_cuda:
                with native.ignoring_captures():
                    self._poll_streams(tasks)
        with core.lock:
            if may_call_cuda and core.scheduler.wants_memory:  # a plain cell may have freed some
                core.remeasure()
                for feature in core.features:
                    feature.short_of_memory()

    def _enforce(self, tasks: list[Task]) -> None:
        with self._core.lock:
            for task in tasks:
                if task.body and task.body.clock.running and not task.body.ending:
                    survive("stop a task at its limit", functools.partial(self._check, task))

    def _check(self, task: Task) -> None:
        try:
            error = _timed_out(task) or gpu.over_limit(self._core, task)
        except Exception as fault:  # it must not run on without the limit that was asked for
            error = internal_error("watch this task's limits", fault)
        if error:
            self._core.stop(task, task.failing(error), final=False)

    def _poll_streams(self, tasks: list[Task]) -> None:
        in_use: set[int] = set()
        busy: defaultdict[str, list[Task]] = defaultdict(list)
        for task in tasks:
            if (body := task.body) and body.streams and body.clock.running and not task.in_worker:
                in_use.update(stream.index for stream in body.streams)
                task.usage.polls += 1
                if not all(stream.torch_stream.query() for stream in body.streams):
                    busy[task.device].append(task)
        for together in busy.values():
            for task in together:
                task.usage.busy_polls += 1
                task.usage.shared_polls += len(together) > 1
        for index in in_use:
            self._core.budget.tidy(index)


def _timed_out(task: Task) -> GPUCellsError | None:
    limit = task.spec.timeout
    if limit and task.body and task.body.clock.seconds > limit:
        return TaskTimeout(f"This task ran for longer than its --timeout of {limit:g} s, and was stopped.")
    return None
