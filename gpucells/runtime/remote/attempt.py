"""One attempt at a task's body, in a worker. The waits are the kernel's, statement by statement."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import pickle
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from gpucells.adapters.settings import Settings
from gpucells.analysis.outlines import ITEM
from gpucells.backends import messages
from gpucells.backends.messages import Call, Died, Failed, Reply
from gpucells.backends.mirror import EDITS, RESULT, Mirror, TravelError
from gpucells.execution.namespace import ABSENT, store
from gpucells.model.claims import Cause, Claims, Touch
from gpucells.model.context import on_behalf_of
from gpucells.model.devices import gpu_index
from gpucells.model.errors import CannotPlace, Interruption, WorkerDied, describe
from gpucells.model.spec import PROCESS, RAY
from gpucells.runtime import berth
from gpucells.runtime.randomness import Randomness
from gpucells.runtime.remote.courier import Courier, refusal, shown
from gpucells.runtime.remote.workers import Site, Worker, rebuilt
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task
from gpucells.runtime.turns import Turns

GRACE = 5.0  # seconds that a task has to stop before its worker is ended


class RemoteAttempt:
    _worker: Worker

    def __init__(self, shared: Shared, randomness: Randomness, task: Task, turns: Turns) -> None:
        assert task.body is not None
        self._shared = shared
        self._randomness = randomness
        self._task = task
        self._body = task.body
        self._turns = turns
        self._site = Site(task.spec.backend or PROCESS, task.device)
        self._courier = Courier(shared, task, self._site)
        self._sent: set[str] = set()
        self._running = False
        self._problem: Exception | None = None  # in serving the worker, which was told to stop

    def run(self) -> None:
        body, courier, workers = self._body, self._courier, self._shared.remote.workers
        self._turns.clear_way(0)
        copies = self._values({*self._task.spec.copy, *body.from_host}, whole_turn=True)
        private, first = courier.pack(copies, private=True), courier.pack(self._values(self._available()))
        worker = self._worker = workers.lease(self._site, courier.holdings())
        self._task.usage.stream = f"worker {worker.number}"
        body.interrupter.relay, body.peek = self._stop, self._peek
        try:
            self._begin()
            try:
                if copies:
                    courier.deliver(worker, private, private=True)
                courier.deliver(worker, first)
                del copies, private, first
                self._run_statements()
            finally:
                body.clock.stop()
                if not worker.death:
                    self._finish()
        except WorkerDied:
            self._mourn()
        finally:
            body.interrupter.relay = body.peek = None
            if worker.death:
                self._shared.remote.residents.drop_changed(self._task.cell.claims)
            workers.release(worker)

    # Inputs

    def _whole(self, name: str) -> Claims:
        """A variable travels with all that it holds, whichever part of it the cell uses."""
        value = self._shared.ledger.version(self._task.cell, name).value
        reached = self._shared.notebook.inspector.survey(value).everything
        return Claims(reads={name}, uses=[Touch(name, reached)])

    def _available(self) -> set[str]:
        """The inputs that need no wait. The others are checked now, so that nothing runs in vain."""
        cell, ledger, found = self._task.cell, self._shared.ledger, set()
        with self._shared.lock:
            ledger.refresh(cell)
            for name in self._reads(None) - self._sent:
                claims = self._whole(name)
                causes = {
                    o.conflict.cause for o in ledger.obstacles(cell, claims, set(), True) if not o.cell.exited
                }
                if not causes and not ledger.wreck_in_the_way(cell, claims):
                    found.add(name)
                elif Cause.SETS not in causes:
                    self._check(name, ledger.version(cell, name).value)
        return found | self._reads(0)

    def _check(self, name: str, value: object) -> None:
        try:
            Mirror(self._shared.ledger.namespace).pack({} if value is ABSENT else {name: value})
        except TravelError as error:
            if isinstance(error.__cause__, TypeError | pickle.PicklingError):  # and not its being changed
                raise refusal(self._task, error, value) from None

    def _reads(self, last: int | None) -> set[str]:
        """Up to this statement, or all."""
        cell = self._task.cell
        with self._shared.lock:
            self._shared.ledger.refresh(cell)
            assert cell.needs is not None
            if cell.parent and cell.number not in cell.parent.items:  # its map has waited for everything
                reached = self._body.program.names | cell.parent.claims.globals
                assert cell.parent.needs is not None
                return (cell.parent.needs.total.reads | {ITEM, *self._task.spec.hints.reads}) & reached
            steps = cell.needs.steps[: None if last is None else last + 1]
            return set().union(*(step.reads for step in steps), cell.needs.doubtful & self._body.published)

    def _values(self, names: set[str], whole_turn: bool = False) -> dict[str, Any]:
        """Once no earlier task can still change them, on the host or on a GPU."""
        names = names - self._sent
        self._sent |= names
        if whole_turn and names:
            self._turns.await_claims(lambda _: Claims(reads=names))
        if names:
            self._turns.await_claims(lambda _: _joined(map(self._whole, names)))
        if fence := self._shared.cuda.fence():
            self._shared.cuda.wait_for(fence)
        values = {name: self._shared.ledger.version(self._task.cell, name).value for name in sorted(names)}
        return {name: value for name, value in values.items() if value is not ABSENT}

    def _send(self, names: set[str]) -> None:
        if values := self._values(names):
            self._courier.deliver(self._worker, self._courier.pack(values))

    # Running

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
            worker.request(
                messages.Begin(body.program, source, site.gpu, site.backend != RAY, settings, ambient, every)
            )
        finally:
            with self._shared.lock:
                task.end_wait()

    def _run_statements(self) -> None:
        task, body = self._task, self._body
        body.clock.start()
        began = time.perf_counter()
        for index in range(len(body.program.statements)):
            if index:
                self._turns.clear_way(index)
            self._send(self._reads(index))
            assert body.namespace is not None
            libraries = needs.steps[index].libraries if (needs := task.cell.needs) else set()
            self._running = True
            try:
                failed = self._converse(messages.Run(index, set(body.namespace.shared), libraries))
            finally:
                self._running = False
            if failed:
                raise self._error(failed)
            if error := berth.over_limit(self._shared, task):
                raise error
        if body.program.timed:
            print(f"Wall time: {time.perf_counter() - began:.3g} s")

    def _error(self, failed: Failed) -> BaseException:
        error = rebuilt(failed)
        if failed.sticky:
            self._worker.end("could no longer use CUDA, and was ended")
            error.args = (f"{failed.text.strip()}\n\n{self._obituary()}",)
        return error

    def _converse(self, request: object) -> Any:
        """Serve the worker until it has answered."""
        inbox = self._worker.inbox
        assert inbox is not None
        self._worker.call(request, inbox)
        while isinstance(message := inbox.get(), Call):
            answer: object = messages.Stop()
            try:
                with contextlib.suppress(Interruption):
                    answer = self._serve(message.request)
            except WorkerDied:
                raise
            except Exception as error:
                self._problem = error
            if message.ticket is not None:
                self._worker.link.send(Reply(message.ticket, answer))
        if isinstance(message, Died):
            raise WorkerDied
        if (problem := self._problem) is not None and isinstance(request, messages.Run):
            self._problem = None
            raise problem
        return message.value

    def _serve(self, request: object) -> object:
        body = self._body
        match request:
            case messages.Output():
                body.surroundings.output.relay(request.kind, request.content)
            case messages.Logged():
                record = logging.makeLogRecord(request.record)
                logging.getLogger(record.name).handle(record)
            case messages.Memory() if body.meter:
                body.meter.report(request.current, request.peak, gpu_index(self._task.device))
            case messages.NeedVariable(name=name):
                if self._turns.fetch(name) is ABSENT:
                    return False
                self._send({name})
                return True
            case messages.NeedSeed():
                return self._randomness.origin_for_worker(self._task, self._family(request.family))
            case messages.Seeded():
                self._randomness.seeded_in_worker(self._task, self._family(request.family), request.digest)
        return None

    def _family(self, name: str) -> str:
        """A worker that sees only its own GPU draws there as the notebook's GPU would."""
        is_renumbered = name.startswith("torch.cuda") and not self._site.sees_our_gpus
        return f"torch.cuda:{self._task.home or 0}" if is_renumbered else name

    def _stop(self) -> None:
        worker = self._worker
        worker.tell(messages.Stop())
        if not worker.started:
            worker.end("was ended while it was starting")
        timer = threading.Timer(GRACE, self._escalate)
        timer.daemon = True
        with on_behalf_of(None):
            timer.start()

    def _escalate(self) -> None:
        if self._running:
            self._worker.end(f"was ended, because its task had not stopped after {GRACE:g} s")

    def _peek(self, name: str) -> Any:
        with contextlib.suppress(WorkerDied):
            if (data := self._worker.request(messages.Peek(name))) is not None:
                return pickle.loads(data)
        return ABSENT

    # Ending

    def _results(self) -> tuple[messages.Finished, dict[str, Any]]:
        cell, courier = self._task.cell, self._courier
        finish = messages.Finish(cell.survivors, not cell.parent, courier.expected(), self._task.home is None)
        while not isinstance(finished := self._converse(finish), Failed):
            try:
                return finished, courier.take_back(self._worker, finished)
            except TravelError as error:
                if error.name == EDITS or error.name in finish.strand:
                    raise CannotPlace(
                        f"What this task did to `{shown(self._task, error.name)}` could not be rebuilt in "
                        f"the kernel ({describe(error.__cause__ or error)}), so its results are lost. Run it "
                        "with `--backend thread`."
                    ) from None
                finish = dataclasses.replace(finish, strand=finish.strand | {error.name})
        raise rebuilt(finished)

    def _finish(self) -> None:
        task, body, courier = self._task, self._body, self._courier
        namespace, real, output = body.namespace, self._shared.ledger.namespace, body.surroundings.output
        assert namespace is not None
        try:
            finished, values = self._results()
        except Exception:
            self._worker.end("was ended, because it may have held changes that the notebook lacks")
            raise
        self._converse(messages.Close())
        values |= dict.fromkeys(finished.deleted, ABSENT)
        task.usage.processor += finished.processor
        courier.companions.import_here(values)
        if RESULT in values:
            output.keep_result(values.pop(RESULT))
        with self._shared.lock:
            for name, value in values.items():
                if name in namespace.shared and name not in finished.replaced:
                    store(real, name, value)
                else:
                    namespace.bind(name, value)
        for name, (digest, state) in finished.generators.items():
            self._randomness.ended_in_worker(task, self._family(name), digest, state)
        for name, kind in finished.stranded.items():
            task.note(
                f"A {kind} in `{shown(task, name)}` could not leave the worker, and raises if it is used."
            )
        for name in finished.replaced:
            print(
                f"gpucells: `{name}` changed in the worker, and an object of its type cannot be changed to "
                "match. It is now a new object, so other references to the old one are stale.",
                file=sys.stderr,
            )

    def _obituary(self) -> str:
        worker = self._worker
        names = sorted({stored.name for stored in self._shared.remote.residents.held_only_by(worker)})
        listed = ", ".join(f"`{name}`" for name in names[:20]) + (" and more" if names[20:] else "")
        lost = f"Lost with it: {listed}." if names else "No earlier result was lost with it."
        return (
            f"This task's worker {worker.death}, and with it went the task's own results. {lost} The kernel "
            "is unharmed, and the next task gets a new worker."
        )

    def _mourn(self) -> None:
        if ending := self._body.ending:
            if self._worker.started:
                ending.error.args = (f"{ending.error} {self._obituary()}",)
            raise Interruption from None
        raise WorkerDied(self._obituary()) from None


def _joined(parts: Iterable[Claims]) -> Claims:
    whole = Claims()
    for part in parts:
        whole.absorb(part)
    return whole
