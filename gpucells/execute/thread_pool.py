"""Threads for tasks. They are reused, because cuBLAS and cuDNN keep handles and plans per thread."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue

from gpucells.model import forks
from gpucells.model.faults import start_thread, survive
from gpucells.model.free_threading import FREE_THREADED

_MOST_IDLE = 128
_Inbox = SimpleQueue[Callable[[], object] | None]


class ThreadPool:
    """Grows on demand. Its threads are daemons, so a task cannot keep the kernel from exiting."""

    def __init__(self, before_sleep: Callable[[], object]) -> None:
        self._before_sleep = before_sleep
        self._idle: list[_Inbox] = []
        self._lock = forks.lock()
        self._closed = False
        self._here = threading.local()

    def run(self, job: Callable[[], object]) -> None:
        with self._lock:
            inbox = self._idle.pop() if self._idle else None
        if inbox is None:
            inbox = SimpleQueue()
            start_thread("gpucells", functools.partial(self._serve, inbox))
        inbox.put(job)

    def offer_this_thread(self) -> None:
        """Its job is about to end, and will not wait again. The next is spared the waking of another."""
        if (inbox := getattr(self._here, "busy", None)) is not None:
            with self._lock:
                if not self._closed and len(self._idle) < _MOST_IDLE:
                    self._idle.append(inbox)
                    self._here.busy = None

    def _serve(self, inbox: _Inbox) -> None:
        while job := inbox.get():
            self._here.busy = inbox
            survive("finish a job", job)  # this thread may have been promised to the next
            del job  # or the task would live as long as the thread is idle
            self.offer_this_thread()
            if self._here.busy is not None:
                return
            if FREE_THREADED and self._withdraw(inbox):
                return
            if inbox.empty():
                survive("prepare a thread to sleep", self._before_sleep)

    def _withdraw(self, inbox: _Inbox) -> bool:
        """On free-threaded Python, what a thread has made would not be freed while it sleeps."""
        with self._lock:
            if is_idle := inbox in self._idle:
                self._idle.remove(inbox)
            return is_idle

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._idle, []
        for inbox in idle:
            inbox.put(None)
