"""The thread that feeds the dashboards, for as long as one is open."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from gpucells.jupyter.features import FullRuntime
from gpucells.jupyter.status_lines import StatusLines
from gpucells.model import forks
from gpucells.model.context import on_behalf_of
from gpucells.model.overview import Overview
from gpucells.model.throttle import Throttle

Listener = Callable[[Overview], None]

_INTERVAL, _GAP = 1.0, 0.1  # seconds between samples: when nothing changes, and at least
_SHARE, _SAVINGS = 0.012, 0.1  # of a core, and seconds, while tasks run; the listeners' time counts
_log = logging.getLogger(__name__)


class Sampler:
    def __init__(self, runtime: FullRuntime, status_lines: StatusLines) -> None:
        self._runtime = runtime
        self._status_lines = status_lines
        self._lock = forks.lock()
        self._listeners: dict[object, Listener] = {}
        self._running = self._closed = False
        self._changed = threading.Event()
        self._urgent = threading.Event()  # a view has opened, or the last has closed
        self._throttle = Throttle(_SHARE, _SAVINGS)
        self._failures: set[type] = set()
        runtime.core.observers.append(self.wake)

    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Return how to unsubscribe. A call that is already under way may still reach the listener."""
        key = object()
        with self._lock:
            if not self._closed:
                self._listeners[key] = listener
                self._hurry()
                if not self._running:
                    with on_behalf_of(None):
                        threading.Thread(target=self._run, name="gpucells sampler", daemon=True).start()
                    self._running = True

        def unsubscribe() -> None:
            with self._lock:
                if self._listeners.pop(key, None) is not None and not self._listeners:
                    self._hurry()

        return unsubscribe

    def wake(self) -> None:
        """Something has changed that is worth a sample soon."""
        if not self._changed.is_set():
            self._changed.set()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._listeners.clear()
            self._hurry()

    def _hurry(self) -> None:
        self._urgent.set()
        self._changed.set()

    def _run(self) -> None:
        variable_memory = self._runtime.overviews.variable_memory  # which keeps a pace of its own
        while True:
            with self._lock:
                if not self._listeners:
                    self._running = False
                    return
                listeners, opening = dict(self._listeners), self._urgent.is_set()
                self._urgent.clear()
                self._changed.clear()
            began = time.thread_time() - variable_memory.seconds
            self._sample(listeners)
            del listeners
            if not opening:  # imports make a view's first sample dear, and it must not freeze for that
                self._throttle.spend(time.thread_time() - variable_memory.seconds - began)
            self._rest()

    def _sample(self, listeners: dict[object, Listener]) -> None:
        try:
            overview = self._runtime.overview()
            self._status_lines.clear_finished()  # whoever saves on seeing "done" must save no status line
        except Exception as error:
            return self._report(error)
        for key, listener in listeners.items():
            try:
                if key in self._listeners:
                    listener(overview)
            except Exception as error:  # the other views go on
                self._report(error)
        return None

    def _report(self, error: Exception) -> None:
        if type(error) not in self._failures:  # once, as it may come every second
            self._failures.add(type(error))
            # As text: a handler that kept the traceback would keep all that its frames hold.
            _log.warning("A gpucells dashboard could not be updated: %s", repr(error))

    def _rest(self) -> None:
        due = time.monotonic() + _INTERVAL
        while not self._urgent.wait(_GAP) and self._throttle.credit(self._runtime.tasks_run) < 0:
            pass
        self._changed.wait(max(0, due - time.monotonic()))
