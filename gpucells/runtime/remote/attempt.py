"""One attempt at a task's body, in a worker. The waits are the kernel's, statement by statement."""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import Any, NoReturn

from gpucells.adapters.settings import Settings
from gpucells.backends import messages
from gpucells.backends.messages import Failed
from gpucells.execution.namespace import ABSENT
from gpucells.model.errors import Interruption, WorkerDied
from gpucells.model.spec import PROCESS, RAY
from gpucells.runtime import berth
from gpucells.runtime.randomness import Randomness
from gpucells.runtime.remote.backups import back_up
from gpucells.runtime.remote.courier import Courier
from gpucells.runtime.remote.dialogue import Dialogue
from gpucells.runtime.remote.feed import Feed
from gpucells.runtime.remote.files import Files
from gpucells.runtime.remote.modules import Modules, own_modules
from gpucells.runtime.remote.results import bring_home
from gpucells.runtime.remote.stopping import Stopper, obituary
from gpucells.runtime.remote.workers import Site, Worker, rebuilt
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task
from gpucells.runtime.turns import Turns


class RemoteAttempt:
    _worker: Worker
    _modules: Modules

    def __init__(self, shared: Shared, randomness: Randomness, task: Task, turns: Turns) -> None:
        assert task.body is not None
        self._shared = shared
        self._randomness = randomness
        self._task = task
        self._body = task.body
        self._turns = turns
        self._site = Site(task.spec.backend or PROCESS, task.device)
        self._courier = Courier(shared, task, self._site)
        self._feed = Feed(shared, task, turns)

    def run(self) -> None:
        body, courier, workers = self._body, self._courier, self._shared.remote.workers
        shared, task = self._shared, self._task
        self._turns.clear_way(0)
        self._modules = Modules(self._shared, self._task, self._feed, courier)
        private, first = courier.pack(self._feed.copies(), private=True), courier.pack(self._feed.at_start())
        worker = self._worker = workers.lease(self._site, courier.holdings())
        files = None if worker.link.local else Files(self._task, worker, self._shared.remote.copied_files)
        dialogue = Dialogue(
            self._shared, self._randomness, self._task, worker, self._supply, self._modules, files
        )
        stopper = Stopper(worker, lambda: back_up(shared, task, worker, set()))
        self._task.usage.stream = f"worker {worker.number}"
        body.interrupter.relay, body.peek = stopper.stop, self._peek
        leave = self._shared.slicer.join_from(worker.tell) if worker.link.local else bool
        try:
            back_up(shared, task, worker, courier.inputs)
            self._begin()
            try:
                if private.shipment.names:
                    courier.deliver(worker, private, private=True)
                courier.deliver(worker, first)
                del private, first
                self._run_statements(dialogue, files)
            finally:
                body.clock.stop()
                stopper.code_has_ended = True
                if not worker.death:
                    bring_home(self._shared, self._task, courier, dialogue)
                    if files:
                        files.fetch()
        except WorkerDied:
            self._mourn()
        finally:
            leave()
            stopper.dismiss()
            body.interrupter.relay = body.peek = None
            if worker.death:
                self._shared.remote.residents.drop_changed(self._task.cell.claims)
            workers.release(worker)

    def _begin(self) -> None:
        task, body, worker, site = self._task, self._body, self._worker, self._site
        if body.ending:
            raise Interruption
        if not worker.started:
            with self._shared.lock:
                task.begin_wait(f"{site} to start")
        every = 0.025 if task.spec.resources.memory_limit else 0.1
        source = self._courier.companions.source([body.program.filename])
        settings = Settings(same_machine=worker.link.local)
        ambient = body.ambient.for_worker()
        try:
            where = site.gpu, site.backend != RAY, site.sees_our_gpus
            keeps_trail = body.surroundings.trail is not None
            modules = self._modules.mentions, own_modules()
            files = frozenset(self._shared.remote.copied_files.copy())
            worker.request(
                messages.Begin(
                    body.program, source, *where, settings, ambient, every, keeps_trail, *modules, files
                )
            )
        finally:
            with self._shared.lock:
                task.end_wait()

    def _run_statements(self, dialogue: Dialogue, files: Files | None) -> None:
        task, body = self._task, self._body
        assert body.namespace is not None
        self._catch_up(dialogue, again=self._modules.may_have_changed())
        body.clock.start()
        began = time.perf_counter()
        for index in range(len(body.program.statements)):
            if index:
                self._turns.clear_way(index)
            self._send(self._feed.for_statement(index))
            if self._modules.may_have_changed():
                self._catch_up(dialogue, again=True)
            if body.ending:  # the worker has not heard of it, if that came before the task's beginning
                raise Interruption
            libraries = needs.steps[index].libraries if (needs := task.cell.needs) else set()
            if files and needs:
                files.send(needs.steps[: index + 1])
            run = messages.Run(index, set(body.namespace.shared), libraries, set(self._turns.waited_for))
            if failed := dialogue.ask(run):
                raise self._error(failed)
            if error := berth.over_limit(self._shared, task):
                raise error
        if body.program.timed:
            print(f"Wall time: {time.perf_counter() - began:.3g} s")

    def _catch_up(self, dialogue: Dialogue, again: bool) -> None:
        if failed := dialogue.ask(messages.CatchUp(again)):
            raise Interruption if self._body.ending else self._error(failed)

    def _send(self, values: dict[str, Any] | None) -> None:
        if values:
            self._courier.deliver(self._worker, self._courier.pack(values))

    def _supply(self, name: str) -> bool:
        self._send(values := self._feed.on_demand(name))
        return values is not None

    def _peek(self, name: str) -> Any:
        with contextlib.suppress(WorkerDied):
            data = self._worker.request(messages.Peek(name))
            if data is not None and self._body.peek == self._peek:  # or the answer may be the next task's
                return pickle.loads(data)
        return ABSENT

    def _error(self, failed: Failed) -> BaseException:
        error = rebuilt(failed)
        if failed.sticky:
            self._worker.end("could no longer use CUDA, and was ended")
            error.args = (f"{failed.text.strip()}\n\n{obituary(self._shared, self._worker)}",)
        return error

    def _mourn(self) -> NoReturn:
        text = obituary(self._shared, self._worker)
        if ending := self._body.ending:
            if self._worker.started:
                ending.error.args = (f"{ending.error} {text}",)
            raise Interruption from None
        raise WorkerDied(text) from None
