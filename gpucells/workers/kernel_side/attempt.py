"""One attempt at a task's body, in a worker. The waits are the kernel's, statement by statement."""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import Any, NoReturn

from gpucells.core import gpu
from gpucells.core.postmortems import FROM_WORKER
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.core.waits import TaskWaiter
from gpucells.execute.frames import Scope
from gpucells.execute.namespace import ABSENT
from gpucells.gil.turns import TurnTaking
from gpucells.isolation import environment
from gpucells.isolation.accelerate_state import State
from gpucells.isolation.library_settings import Settings
from gpucells.model.context import on_behalf_of
from gpucells.model.errors import Interruption, WorkerDied
from gpucells.model.spec import PROCESS, RAY
from gpucells.rng.feature import Randomness
from gpucells.workers import messages
from gpucells.workers.kernel_side import early_imports
from gpucells.workers.kernel_side.backend import WorkerBackend
from gpucells.workers.kernel_side.backups import back_up
from gpucells.workers.kernel_side.exchange import KernelExchange
from gpucells.workers.kernel_side.files import Files
from gpucells.workers.kernel_side.inputs import WorkerInputs
from gpucells.workers.kernel_side.modules import Modules, own_modules
from gpucells.workers.kernel_side.pool import Site, Worker, in_notebook, rebuilt
from gpucells.workers.kernel_side.requests import RequestHandler
from gpucells.workers.kernel_side.results import fetch_results
from gpucells.workers.kernel_side.stopping import Stopper, describe_death
from gpucells.workers.messages import Failed

_WORTH_TELLING = 0.05  # seconds


class RemoteAttempt:
    _worker: Worker
    _modules: Modules

    def __init__(self, core: Core, backend: WorkerBackend, randomness: Randomness, task: Task) -> None:
        assert task.body is not None
        self._core = core
        self._randomness = randomness
        self._task = task
        self._body = task.body
        self._backend = backend
        self._waits = TaskWaiter.of(task)
        self._site = Site(task.spec.backend or PROCESS, task.device)
        self._exchange = KernelExchange(core, backend.directory, task, self._site)
        self._inputs = WorkerInputs(core, task)
        self._accelerate: State = {}  # as the worker was last told

    def run(self, turns: TurnTaking) -> None:
        body, exchange, workers = self._body, self._exchange, self._backend.workers
        backend, task = self._backend, self._task
        self._waits.before_statement(0)
        self._modules = Modules(self._core, self._task, self._inputs, exchange)
        private, first = (
            exchange.pack(self._inputs.copies(), private=True),
            exchange.pack(self._inputs.at_start()),
        )
        imports = self._core.atomically(lambda: early_imports.of(self._core, task))
        worker = self._worker = workers.lease(self._site, exchange.holdings(), task.cell.order, imports)
        files = None if worker.link.local else Files(self._task, worker, self._backend.copied_files)
        handler = RequestHandler(
            self._core,
            self._randomness,
            self._task,
            worker,
            self._supply,
            self._modules,
            files,
            backend.log_versions,
        )
        stopper = Stopper(worker, lambda: back_up(backend, task, worker, set()))
        self._task.usage.timeline_row = f"worker {worker.number}"
        body.interrupter.relay, body.peek = stopper.stop, self._peek
        leave = (
            turns.join_from(lambda busy: worker.tell(messages.BusyCores(busy))) if worker.link.local else bool
        )
        try:
            back_up(backend, task, worker, exchange.inputs)
            if worker.link.local:
                self._await_worker(imports)
            self._begin()
            try:
                if private.batch.names:
                    exchange.deliver(worker, private, private=True)
                exchange.deliver(worker, first)
                del private, first
                self._run_statements(handler, files)
            finally:
                body.clock.stop()
                stopper.code_has_ended = True
                if not worker.death:
                    fetch_results(self._core, backend, self._task, exchange, handler, self._accelerate)
                    if files:
                        files.fetch()
        except WorkerDied:
            self._raise_death()
        finally:
            leave()
            stopper.dismiss()
            body.interrupter.relay = body.peek = None
            if worker.death:
                self._backend.directory.drop_changed(self._task.cell.claims)
            workers.release(worker)

    def _await_worker(self, imports: list[str]) -> None:
        worker, needed = self._worker, time.monotonic()
        if self._body.ending:
            raise Interruption
        worker.prepare(imports)
        steps, worker.preparations = worker.preparations, []
        if not steps:
            return
        packages = ", ".join(early_imports.packages([name for step in steps for name in step.modules]))
        doing = " and ".join(["start"] * steps[0].starts + [f"import {packages}"] * bool(packages))
        if not steps[-1].done.is_set():
            with self._waits.showing(f"{self._site} to {doing}"):
                steps[-1].done.wait()
        if worker.death:
            raise WorkerDied
        took = early = ended = 0.0
        for step in steps:
            began, ended = max(step.began, ended), step.ended
            took, early = took + ended - began, early + max(0, min(ended, needed) - began)
        if steps[0].starts or took >= _WORTH_TELLING:
            ahead = f", {early:.2f} s of that before the task needed it" if early >= _WORTH_TELLING else ""
            self._task.note(f"Its worker took {took:.2f} s to {doing}{ahead}.")

    def _settings(self) -> Settings:
        place = self._core.place()
        with on_behalf_of(None):  # it is not the task that reads them all
            variables = environment.seen_from(place)
        if self._site.sees_our_gpus:  # or the device in it would be another
            self._accelerate = self._backend.accelerators.seen_from(place)
        return Settings(self._worker.link.local, variables, self._accelerate)

    def _begin(self) -> None:
        task, body, worker, site = self._task, self._body, self._worker, self._site
        if body.ending:
            raise Interruption
        every = 0.025 if task.spec.resources.memory_limit else 0.1
        source = self._exchange.code_dependencies.source([body.program.filename])
        settings = self._settings()
        thread_settings = body.thread_settings.for_worker()
        with contextlib.nullcontext() if worker.started else self._waits.showing(f"{site} to start"):
            where = site.gpu, site.backend != RAY, site.sees_our_gpus
            logs_access = body.context.access_log is not None
            modules = self._modules.mentions, own_modules()
            files = frozenset(self._backend.copied_files.copy())
            worker.request(
                messages.Begin(
                    body.program,
                    source,
                    *where,
                    settings,
                    thread_settings,
                    every,
                    logs_access,
                    *modules,
                    files,
                    in_notebook(),
                )
            )

    def _run_statements(self, handler: RequestHandler, files: Files | None) -> None:
        task, body = self._task, self._body
        assert body.namespace is not None
        self._catch_up(handler, again=self._modules.may_have_changed())
        body.clock.start()
        began = time.perf_counter()
        for index in range(len(body.program.statements)):
            if index:
                self._waits.before_statement(index)
            self._send(self._inputs.for_statement(index))
            if self._modules.may_have_changed():
                self._catch_up(handler, again=True)
            if body.ending:  # the worker has not heard of it, if that came before the task's beginning
                raise Interruption
            libraries = needs.steps[index].libraries if (needs := task.cell.needs) else set()
            if files and needs:
                files.send(needs.steps[: index + 1])
            shared = body.namespace.shared | self._task.cell.private  # the worker's globals are its own
            run = messages.Run(index, shared, libraries, set(self._waits.waited_for))
            if failed := handler.ask(run):
                raise self._error(failed)
            if error := gpu.over_limit(self._core, task):
                raise error
        if body.program.timed:
            print(f"Wall time: {time.perf_counter() - began:.3g} s")

    def _catch_up(self, handler: RequestHandler, again: bool) -> None:
        if failed := handler.ask(messages.CatchUp(self._settings() if again else None)):
            raise Interruption if self._body.ending else self._error(failed)

    def _send(self, values: dict[str, Any] | None) -> None:
        if values:
            self._exchange.deliver(self._worker, self._exchange.pack(values))

    def _supply(self, name: str) -> bool:
        self._send(values := self._inputs.on_demand(name))
        return values is not None

    def _peek(self, name: str, scope: Scope) -> Any:
        with contextlib.suppress(WorkerDied):
            data = self._worker.request(messages.Peek(name, scope))
            if data is not None and self._body.peek == self._peek:  # or the answer may be the next task's
                return pickle.loads(data)
        return ABSENT

    def _error(self, failed: Failed) -> BaseException:
        error = rebuilt(failed)
        vars(error)[FROM_WORKER] = failed.postmortem
        if failed.sticky:
            self._worker.end("could no longer use CUDA, and was ended")
            error.args = (f"{failed.text.strip()}\n\n{describe_death(self._backend, self._worker)}",)
        return error

    def _raise_death(self) -> NoReturn:
        text = describe_death(self._backend, self._worker)
        if ending := self._body.ending:
            if self._worker.started:
                ending.error.args = (f"{ending.error} {text}",)
            raise Interruption from None
        raise WorkerDied(text) from None
