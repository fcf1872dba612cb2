"""Ctrl-C and its kin as a flag, so that they cannot land between two steps of saving."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def caught() -> Iterator[list[signal.Signals]]:
    """Yields the list to which they are added. One that is being ignored, as under nohup, stays so."""
    received: list[signal.Signals] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    before = signal.signal(number, lambda number, _: received.append(signal.Signals(number)))
                    stack.callback(signal.signal, number, before)
        yield received
