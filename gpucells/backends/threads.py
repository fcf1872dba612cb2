"""Threads for tasks. They are reused, because cuBLAS and cuDNN keep handles and plans per thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue

from gpucells.model.context import on_behalf_of

_MOST_IDLE = 128
_Inbox = SimpleQueue[Callable[[], object] | None]


class ThreadPool:
    """Grows on demand. Its threads are daemons, so a task cannot keep the kernel from exiting."""

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []
        self._lock = threading.Lock()
        self._closed = False

    def run(self, job: Callable[[], object]) -> None:
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            with on_behalf_of(None):
                threading.Thread(target=self._serve, args=(inbox,), name="gpucells", daemon=True).start()
        inbox.put(job)

    def _serve(self, inbox: _Inbox) -> None:
        while job := inbox.get():
            job()
            del job  # or the task would live as long as the thread is idle
            with self._lock:
                if self._closed or len(self._idle) >= _MOST_IDLE:
                    return
                self._idle.append(inbox)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
        for inbox in idle:
            inbox.put(None)
