"""Stopping a task in a worker, by force if need be, and saying what went with a worker."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from gpucells.model import forks
from gpucells.model.context import on_behalf_of
from gpucells.model.errors import WorkerDied
from gpucells.model.faults import start_thread, survive
from gpucells.workers.kernel_side.backend import WorkerBackend
from gpucells.workers.kernel_side.pool import Worker
from gpucells.workers.messages import Free, Stop

GRACE = 5.0  # seconds that a task has to stop before its worker is ended
GRACE_FOR_RESULTS = 60.0  # more seconds, for one that has stopped and is sending back what it made
_BEFORE_RESCUE = 1.0  # seconds
_MOST_NAMED = 20


class Stopper:
    def __init__(self, worker: Worker, rescue: Callable[[], object]) -> None:
        """`rescue` backs up the earlier results that have no backup yet."""
        self.code_has_ended = False
        self._rescue = rescue
        self._worker = worker
        self._lock = forks.lock()
        self._dismissed = threading.Event()

    def stop(self) -> None:
        with self._lock:
            if self._dismissed.is_set():
                return None
            self._worker.tell(Stop())
            if not self._worker.started:
                return self._worker.end("was ended while it was starting")
        with on_behalf_of(None):
            return threading.Thread(target=self._escalate, name="gpucells stop", daemon=True).start()

    def dismiss(self) -> None:
        """From now on the worker may be running another task."""
        with self._lock:
            self._dismissed.set()

    def _escalate(self) -> None:
        if not self._dismissed.wait(
            _BEFORE_RESCUE
        ):  # on a thread of its own, since the worker may never answer
            survive("back up results", lambda: start_thread("gpucells backup", self._rescue))
        self._dismissed.wait((waited := GRACE) - _BEFORE_RESCUE)
        if self.code_has_ended:
            self._dismissed.wait(GRACE_FOR_RESULTS)
            waited += GRACE_FOR_RESULTS
        with self._lock:
            if not self._dismissed.is_set():
                self._worker.end(f"was ended, because its task had not stopped after {waited:g} s")


def describe_death(backend: WorkerBackend, worker: Worker) -> str:
    directory = backend.directory
    for other in {
        each for stored in directory.held_by(worker) for each in stored.alive if each.holds_backups
    }:
        with contextlib.suppress(WorkerDied):  # it may have gone down with the same node, so far unnoticed
            other.request(Free(""))
    names = sorted({stored.name for stored in directory.held_only_by(worker)})
    listed = ", ".join(f"`{name}`" for name in names[:_MOST_NAMED])
    more = " and more" if names[_MOST_NAMED:] else ""
    lost = f"Lost with it: {listed}{more}." if names else "No earlier result was lost with it."
    return (
        f"This task's worker {worker.death}, and with it went the task's own results. {lost} The kernel "
        "is unharmed, and the next task gets a new worker."
    )
