"""Stop a thread at its next Python instruction, but never while it is in gpucells' own bookkeeping."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import TypeVar

from gpucells.model import forks
from gpucells.model.errors import Interruption

T = TypeVar("T")


class Interrupter:
    def __init__(self) -> None:
        self.wake: Callable[[], object] | None = None  # gets the thread out of an event loop's sleep
        self.relay: Callable[[], object] | None = None  # passes a request on to where the code runs
        self._lock = forks.lock()
        self._thread: int | None = None  # set only while it runs the user's code
        self._owed: type[BaseException] | None = None

    def request(self) -> None:
        try:
            if relay := self.relay:
                relay()
        finally:
            self._send(Interruption)

    def throw(self, error: BaseException) -> None:
        """Raise this in the user's code instead. Python takes only a class, which it calls there."""
        self._send(type("Thrown", (BaseException,), {"__new__": lambda *_: error}))

    def _send(self, kind: type[BaseException]) -> None:
        with self._lock:
            thread = self._thread
            if thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(kind))
                if self.wake:
                    self.wake()
            elif self._owed is not Interruption:
                self._owed = kind

    def exposed(self, work: Callable[[], T]) -> T:
        """Run the user's code. An interruption is raised from here or not at all."""
        try:
            self._expose()
            return work()
        finally:
            self._thread = None  # first, and not through a call, at which an interruption could land
            self._settle()

    def shielded(self, work: Callable[[], T]) -> T:
        """Run our own code when the user's calls it."""
        if not self.is_exposed_here():
            return work()
        try:
            self._thread = None
            self._settle()
            return work()
        finally:
            self._expose()

    def withdraw(self) -> None:
        """Drop a request that has not landed."""
        with self._lock:
            self._owed = None

    def is_exposed_here(self) -> bool:
        return self._thread == threading.get_ident()

    def _expose(self) -> None:
        with self._lock:
            self._thread = threading.get_ident()
            owed, self._owed = self._owed, None
        if owed:
            raise owed

    def _settle(self) -> None:
        with self._lock:  # a request that saw the thread exposed has now been sent
            pass
        _let_it_land()


def _let_it_land() -> None:
    """Python checks for an exception from another thread whenever it enters a function."""
