"""The kernel's workers. Each runs one task at a time, and lives on with the results that it holds."""

from __future__ import annotations

import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython

from gpucells.model import errors, forks
from gpucells.model.context import on_behalf_of
from gpucells.model.devices import MOST_WORKERS, gpu_index
from gpucells.model.errors import WorkerDied
from gpucells.model.spec import CPU, RAY

if TYPE_CHECKING:  # they are many, and slow to import while the extension loads
    from gpucells.workers.messages import Call, Died, Failed, Link, Receiver, Reply

Inbox = SimpleQueue["Call | Reply | Died"]


@dataclass(frozen=True, slots=True)
class Site:
    """Where a worker runs."""

    backend: str
    device: str

    @property
    def sees_our_gpus(self) -> bool:
        """Otherwise it sees only its own, as cuda:0."""
        return self.backend != RAY and (self.device == CPU or gpu_index(self.device) is not None)

    @property
    def gpu(self) -> int | None:
        """In the worker's numbering."""
        return gpu_index(self.device) if self.sees_our_gpus else None if self.device.endswith(CPU) else 0

    def __str__(self) -> str:
        return f"a worker on {'the CPU' if self.device == CPU else self.device}"


def in_notebook() -> bool:
    return hasattr(get_ipython(), "kernel")


class Preparation:
    """A worker's start, or its importing some libraries."""

    def __init__(self, modules: list[str], starts: bool) -> None:
        self.modules = modules
        self.starts = starts
        self.began = self.ended = time.monotonic()
        self.done = threading.Event()

    def put(self, answer: Call | Reply | Died) -> None:
        self.ended = time.monotonic()
        self.done.set()


class Worker:
    def __init__(self, number: int, site: Site, connect: Callable[[Site, Receiver], Link]) -> None:
        self.number = number
        self.site = site
        self.holds_backups = False  # it only holds backups, and runs no task
        self.is_spent = False  # it must run no more tasks
        self.shared_folders: dict[tuple[str, str], bool] = {}  # by the kernel's working folder, and theirs
        self.started = False  # it has answered
        self.death: str | None = None  # completes "The worker ..."
        self.inbox: Inbox | None = None  # of the task that has it
        self.promised_to: int | None = None  # the task that it is preparing for
        self.imported: set[str] = set()  # or being imported
        self.preparations: list[Preparation] = []  # that no task has accounted for
        self.gone = threading.Event()
        self._lock = forks.lock()
        self._is_prepared = False
        self._tickets = itertools.count()
        self._waiting: dict[int, Inbox | Preparation] = {}
        self.link = connect(site, self._receive)

    def tell(self, request: object) -> None:
        from gpucells.workers.messages import Call

        self.link.send(Call(request))

    def prepare(self, modules: list[str]) -> None:
        """Without waiting."""
        from gpucells.workers.messages import Prepare

        new, starts = [name for name in modules if name not in self.imported], not self._is_prepared
        if new or starts:
            self._is_prepared = True
            self.imported.update(new)
            self.preparations.append(preparation := Preparation(new, starts))
            with on_behalf_of(None):  # it is not the task that reads the environment
                here = list(sys.path), dict(os.environ), in_notebook(), bool(logging.root.handlers)
            self.call(Prepare(new, *here), preparation)

    def call(self, request: object, inbox: Inbox | Preparation) -> None:
        """Its reply, or the worker's death, is put in the inbox."""
        from gpucells.workers.messages import Call, Died

        with self._lock:
            if self.gone.is_set():
                return inbox.put(Died(self.death or ""))
            self._waiting[ticket := next(self._tickets)] = inbox
        return self.link.send(Call(request, ticket))

    def request(self, request: object) -> Any:
        from gpucells.workers.messages import Call, Died, Failed

        self.call(request, inbox := Inbox())
        answer = inbox.get()
        assert not isinstance(answer, Call)
        if isinstance(answer, Died):
            raise WorkerDied(f"The worker {self.death}.")
        if isinstance(answer.value, Failed):
            raise rebuilt(answer.value)
        return answer.value

    def end(self, why: str) -> None:
        self.death = self.death or why
        self.link.end()

    def _receive(self, message: Call | Reply | Died) -> None:
        from gpucells.workers.messages import Died, Reply

        inbox: Inbox | Preparation | None
        if isinstance(message, Reply):
            self.started = True
            if inbox := self._waiting.pop(message.ticket, None):
                inbox.put(message)
        elif isinstance(message, Died):
            with self._lock:
                self.death = self.death or message.how
                self.gone.set()
                waiting, self._waiting = self._waiting, {}
            for inbox in waiting.values():
                inbox.put(message)
        elif inbox := self.inbox:
            inbox.put(message)
        elif message.ticket is not None:  # from a thread that a task left behind
            self.link.send(Reply(message.ticket, None))


def rebuilt(failed: Failed) -> BaseException:
    """An error with the name, text and traceback of the worker's."""
    ours = getattr(errors, failed.name, None)
    if isinstance(ours, type) and issubclass(ours, errors.GPUCellsError):
        return ours(failed.text)

    def render(error: BaseException) -> list[str]:
        added = str(error).removeprefix(failed.text).strip()
        return [*failed.traceback, *filter(None, [added]), *getattr(error, "__notes__", ())]

    members = {
        "__str__": lambda error: error.args[0],
        "_render_traceback_": render,
        "_cell_line": failed.line,
    }
    error: BaseException = failed.base.__new__(type(failed.name, (failed.base,), members))
    error.args = (failed.text,)
    return error


class Workers:
    def __init__(
        self, connect: Callable[[Site, Receiver], Link], is_needed: Callable[[Worker], bool]
    ) -> None:
        """`is_needed` tells whether a worker has the only copy of something."""
        self._connect = connect
        self._is_needed = is_needed
        self._lock = forks.lock()
        self._numbers = itertools.count(1)
        self._all: list[Worker] = []

    def promise(self, site: Site, task: int, modules: list[str], most: int) -> None:
        """Have a worker prepare for a task, unless all are taken and there are `most` already."""
        with self._lock:
            free = (each for each in self._idle(site) if each.promised_to is None)
            worker = max(free, key=lambda each: len(each.imported.intersection(modules)), default=None)
            if worker is None and len(self._usable(site)) < most:
                self._all.append(worker := Worker(next(self._numbers), site, self._connect))
            if worker is not None:
                worker.promised_to = task
                worker.prepare(modules)

    def withdraw(self, task: int) -> None:
        with self._lock:
            for worker in self._all:
                if worker.promised_to == task:
                    worker.promised_to = None

    def lease(self, site: Site, holdings: Mapping[Worker, int], task: int, modules: list[str]) -> Worker:
        """The idle worker there that holds the most of the task's inputs, or is readiest, or a new one."""

        def merit(each: Worker) -> tuple[int, ...]:
            imported = len(each.imported.intersection(modules))
            return holdings.get(each, 0), imported, each.promised_to == task, each.promised_to is None

        with self._lock:
            self._all = [each for each in self._all if not each.gone.is_set()]
            worker = max(self._idle(site), key=merit, default=None)
            if worker is None:
                self._all.append(worker := Worker(next(self._numbers), site, self._connect))
            for other in self._all:
                if other.promised_to == task:  # the two change places
                    other.promised_to = worker.promised_to
            worker.inbox, worker.promised_to = Inbox(), None
            return worker

    def backup_worker(self, site: Site) -> Worker:
        with self._lock:
            backup_workers = (
                each for each in self._all if each.site == site and each.holds_backups and not each.death
            )
            if (worker := next(backup_workers, None)) is None:
                self._all.append(worker := Worker(next(self._numbers), site, self._connect))
                worker.holds_backups = True
            return worker

    def release(self, worker: Worker) -> None:
        with self._lock:
            worker.inbox = None
            is_spare = worker.is_spent or len(self._idle(worker.site)) > MOST_WORKERS
            if is_spare and not self._is_needed(worker):
                worker.end("was no longer needed")

    def count(self, device: str) -> int:
        with self._lock:
            return sum(each.site.device == device and not each.death for each in self._all)

    def _usable(self, site: Site) -> list[Worker]:
        there = (each for each in self._all if each.site == site)
        return [each for each in there if not (each.holds_backups or each.is_spent or each.death)]

    def _idle(self, site: Site) -> list[Worker]:
        return [each for each in self._usable(site) if not each.inbox]

    def end(self, why: str, backend: str | None = None) -> None:
        """All of them, or those of one backend."""
        with self._lock:
            workers = [each for each in self._all if backend in (None, each.site.backend)]
        for worker in workers:
            worker.end(why)
