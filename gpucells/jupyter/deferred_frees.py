"""Free what tasks let go of while the notebook's thread has nothing to do.

Free-threaded Python leaves the last release of an object to the thread that made it, at its next instruction.
A plain cell's tensor that a task was the last to hold would keep its memory until the next cell.
"""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable
from typing import Any

from gpucells.core.hooks import Feature
from gpucells.core.task import Task
from gpucells.model.free_threading import FREE_THREADED

_INTERVAL = 0.02  # seconds


def wait_awake(event: threading.Event, seconds: float) -> bool:
    """For the notebook's thread: `event.wait`, in steps that let it free things."""
    deadline = time.monotonic() + seconds
    while not event.wait(_INTERVAL if FREE_THREADED else seconds):
        if time.monotonic() >= deadline or not FREE_THREADED:
            return False
    return True


class DeferredFrees(Feature):
    """It keeps waking the kernel's event loop, until just after the last task."""

    def __init__(self, kernel: Any, tasks_run: Callable[[], bool]) -> None:
        self._kernel = kernel  # it has no loop yet if the extension is loaded at its start
        self._tasks_run = tasks_run
        self._is_waking = False  # on the loop's thread

    def queued(self, task: Task) -> None:
        if task.cell.parent is None and (loop := getattr(self._kernel, "io_loop", None)):
            contextvars.Context().run(loop.add_callback, self._begin)

    def _begin(self) -> None:
        if not self._is_waking:
            self._wake(True)

    def _wake(self, again: bool) -> None:
        self._is_waking = again or self._tasks_run()
        if self._is_waking:
            self._kernel.io_loop.call_later(_INTERVAL, self._wake, self._tasks_run())
