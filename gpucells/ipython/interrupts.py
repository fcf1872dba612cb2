"""The Stop button, outside the user's code."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

from gpucells.ipython.status import StatusBoard
from gpucells.model.patches import Patches
from gpucells.runtime.core import Runtime

SECOND_STOP_WITHIN = 5.0  # seconds


def cancel_on_second_stop(shell: Any, runtime: Runtime, board: StatusBoard, patches: Patches) -> None:
    """Between cells ipykernel ignores Stop: it puts back `saved_sigint_handler` after each request."""
    kernel = getattr(shell, "kernel", None)
    if not hasattr(kernel, "saved_sigint_handler"):
        return
    offered_until = 0.0

    def on_stop(number: int, frame: object) -> None:
        nonlocal offered_until
        if time.monotonic() < offered_until:
            offered_until = 0.0
            board.offer("", 0)
            # On another thread, since this one may have been interrupted while it held a lock.
            threading.Thread(target=lambda: runtime.cancel(runtime.unfinished()), daemon=True).start()
        elif runtime.shared.unfinished:
            offered_until = time.monotonic() + SECOND_STOP_WITHIN
            board.offer("Press Stop again to cancel all tasks.", SECOND_STOP_WITHIN)

    patches.set(kernel, "saved_sigint_handler", on_stop)


@contextlib.contextmanager
def stop_deferred() -> Iterator[None]:
    """Hold Stop back, so that it cannot leave the bookkeeping half done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if pressed:
        signal.raise_signal(signal.SIGINT)
