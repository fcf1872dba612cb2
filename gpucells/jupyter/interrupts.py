"""The Stop button, outside the user's code."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.core.runtime import Runtime
from gpucells.core.task import Task
from gpucells.jupyter.status_lines import StatusLines
from gpucells.model.errors import GPUCellsError
from gpucells.model.faults import start_thread
from gpucells.patching import table
from gpucells.patching.patches import Patches

SECOND_STOP_WITHIN = 5.0  # seconds


def cancel_on_second_stop(shell: Any, runtime: Runtime, status_lines: StatusLines, patches: Patches) -> None:
    """Between cells ipykernel ignores Stop: it puts back `saved_sigint_handler` after each request."""
    if not table.IDLE_STOP.holds(shell=shell):
        return
    offered_until = 0.0

    def on_stop(number: int, frame: object) -> None:
        nonlocal offered_until
        if time.monotonic() < offered_until:
            offered_until = 0.0
            status_lines.offer("", 0)
            _cancel_from_handler(runtime, runtime.unfinished)
        elif runtime.core.unfinished:
            offered_until = time.monotonic() + SECOND_STOP_WITHIN
            status_lines.offer("Press Stop again to cancel all tasks.", SECOND_STOP_WITHIN)

    patches.set(shell.kernel, "saved_sigint_handler", on_stop)


@contextlib.contextmanager
def _handled_by(handler: Callable[[], object]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, lambda number, frame: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextlib.contextmanager
def stop_deferred() -> Iterator[None]:
    """Hold Stop back, so that it cannot leave the bookkeeping half done."""
    pressed: list[bool] = []
    with _handled_by(lambda: pressed.append(True)):
        yield
    if pressed:
        signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def stop_cancels(runtime: Runtime) -> Iterator[Callable[[Task], None]]:
    """While a magic submits a task or waits for it, Stop cancels it. Yields how to name the task."""
    aimed: list[Task] = []
    presses = 0

    def on_stop() -> None:
        nonlocal presses
        presses += 1
        for task in aimed:
            body = task.body
            if body and body.interrupter.is_exposed_here() if task.foreground else presses > 1:
                raise KeyboardInterrupt  # in the user's code, or to give up waiting for it to unwind
            _cancel_from_handler(runtime, lambda: aimed)

    def aim(task: Task) -> None:
        nonlocal presses
        presses = min(presses, 1)
        aimed.append(task)
        if presses:
            runtime.cancel(aimed)

    with _handled_by(on_stop):
        yield aim


def _cancel_from_handler(runtime: Runtime, tasks: Callable[[], list[Task]]) -> None:
    """On another thread, since this one may have been interrupted while it held a lock."""
    try:
        start_thread("gpucells cancel", lambda: runtime.cancel(tasks()))
    except GPUCellsError:  # Stop must work when threads have run out
        if not runtime.core.is_locked_here():
            runtime.cancel(tasks())
