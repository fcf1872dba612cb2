"""A worker's main loop. Statements run on the thread that serves; all else on the one that receives."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from gpucells.gil.openmp import SpinLimit
from gpucells.isolation.library_settings import adopt_environment
from gpucells.model.errors import Interruption
from gpucells.model.free_threading import FREE_THREADED
from gpucells.tensors.blocks import LARGE
from gpucells.workers import messages
from gpucells.workers.messages import Call, Reply
from gpucells.workers.transports.payloads import Carrier, DeviceHandle, Inline, Payload
from gpucells.workers.worker_side.console import Console
from gpucells.workers.worker_side.files import Files
from gpucells.workers.worker_side.imports import Imports
from gpucells.workers.worker_side.job import Job
from gpucells.workers.worker_side.memory import give_back_memory, has_space_to_spare
from gpucells.workers.worker_side.modules import not_asking
from gpucells.workers.worker_side.seeds import Seeds

_IN_ORDER = (
    messages.Prepare,
    messages.Begin,
    messages.CatchUp,
    messages.Run,
    messages.Finish,
    messages.Close,
)


class _Freed(NamedTuple):
    on_gpu: bool


class Server:
    def __init__(
        self, send: Callable[[Call | Reply], None], pack: Carrier, wake: Callable[[], object] | None = None
    ) -> None:
        """`send` must be safe on any thread. `wake` gets the serving thread out of a sleep."""
        self._send = send
        self._pack = pack
        self._wake = wake
        self._pid = os.getpid()
        self._inbox: SimpleQueue[Call] = SimpleQueue()
        self._tickets = itertools.count()
        self._asking: dict[int, SimpleQueue[Any]] = {}
        self._kept: dict[str, Any] = {}  # blocks, and what payloads depend on
        self._importer: int | None = None  # the ticket of the thread that is waiting for modules
        self._job: Job | None = None
        self._imports = Imports()
        self._files = Files()
        self._spin_limit = SpinLimit()
        self._console = Console(self._tell)
        self._seeds = Seeds(self._ask, self._tell, self._console.namespace)

    def receive(self, message: Call | Reply) -> None:
        if isinstance(message, Reply):
            self._asking.pop(message.ticket).put(message.value)
        elif isinstance(message.request, _IN_ORDER):
            if isinstance(message.request, messages.Begin):
                parts = self._console, self._seeds, self._imports, self._files, self._kept
                self._job = Job(message.request, *parts, self._ask, self._tell, self._wake)
            self._inbox.put(message)
        elif isinstance(message.request, messages.Deliver) and self._importer in self._asking:
            self._asking[self._importer].put(message)  # it holds import locks, which unpickling may need
        else:
            with self._seeds.set_aside(), not_asking():  # this thread could not receive the answer
                self._answer(message)

    def serve(self) -> None:
        while True:
            self._answer(self._inbox.get())

    def _answer(self, call: Call) -> None:
        job = self._job
        try:
            value = self._handle(call.request, job)
        except BaseException as error:
            value = self._console.failure(error, "")
        if job and isinstance(call.request, messages.Close):
            self._job = None
            job.close()
        if call.ticket is not None:
            self._send(Reply(call.ticket, value))

    def _handle(self, request: Any, job: Job | None) -> Any:
        match request:
            case messages.Prepare():
                self._prepare(request)
            case messages.Free():
                self._free(request.key, job)
            case _Freed(on_gpu):
                if on_gpu and job is None:
                    give_back_memory()
            case messages.BusyCores():
                self._spin_limit.expect(request.others)
            case messages.Export():
                return self._export(request)
            case messages.OnDisk():
                return getattr(self._files.disk, request.method)(*request.arguments)
            case messages.MustLeaveGPU():
                block = self._kept[request.key]
                return block.gpu is not None and DeviceHandle.of(block) is None
            case messages.Keep():
                return self._keep(request.block_info)
            case _ if job is not None:
                return job.handle(request)
        return None

    def _prepare(self, request: messages.Prepare) -> None:
        sys.path[:] = request.path
        adopt_environment(request.environment)
        self._console.reset()  # libraries keep the streams that they find
        if request.in_notebook:
            self._console.pass_for_notebook()
        with self._console.muted(), self._console.logging_as(request.has_log_handlers):
            for name, _, attribute in (each.partition(":") for each in request.modules):
                with contextlib.suppress(Exception):
                    importlib.__import__(name, fromlist=[attribute] if attribute else [])

    def _free(self, key: str, job: Job | None) -> None:
        on_gpu = getattr(self._kept.pop(key, None), "gpu", None) is not None
        if FREE_THREADED:  # what the serving thread has made is freed only when it next runs
            self._inbox.put(Call(_Freed(on_gpu)))
        else:
            self._handle(_Freed(on_gpu), job)

    def _keep(self, info: messages.BlockInfo) -> bool:
        assert info.payload is not None and info.key is not None
        if info.gpu is not None and not has_space_to_spare(info.gpu, info.nbytes):
            return False
        self._kept[info.key] = info.payload.open(info.gpu, info.for_torch)
        return True

    def _export(self, request: messages.Export) -> Payload:
        block = self._kept[request.key]
        payload: Payload | None = DeviceHandle.of(block) if request.by_ipc else None
        if payload is not None:
            self._kept[request.receipt] = block
        elif block.nbytes < LARGE:
            payload = Inline.of(block)
        else:
            payload, self._kept[request.receipt] = self._pack(block)
        return payload

    def _tell(self, request: object) -> None:
        if os.getpid() == self._pid:  # a loader's forked worker must keep off the link
            self._shielded(lambda: self._send(Call(request)))

    def _ask(self, request: object) -> Any:
        def ask() -> Any:
            answers = self._asking[ticket := next(self._tickets)] = SimpleQueue()
            if isinstance(request, messages.NeedModules):
                self._importer = ticket
            self._send(Call(request, ticket))
            while isinstance(answer := answers.get(), Call):
                with self._seeds.set_aside():
                    self._answer(answer)
            return answer

        answer = self._shielded(ask) if os.getpid() == self._pid and self._job else None
        if isinstance(answer, messages.Stop):
            raise Interruption
        return answer

    def _shielded(self, work: Callable[[], Any]) -> Any:
        return job.interrupter.shielded(work) if (job := self._job) else work()
