"""The kernel's answers to what a worker says and asks while it runs a task."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from gpucells.checkpoint import runs
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.model.devices import gpu_index
from gpucells.model.errors import BadRequest, Interruption, WorkerDied
from gpucells.rng.feature import Randomness
from gpucells.store.entry import Part
from gpucells.workers import messages
from gpucells.workers.kernel_side.files import Files
from gpucells.workers.kernel_side.log_versions import LogVersions
from gpucells.workers.kernel_side.modules import Modules
from gpucells.workers.kernel_side.pool import Worker
from gpucells.workers.messages import Call, Died, Reply


class RequestHandler:
    def __init__(
        self,
        core: Core,
        randomness: Randomness,
        task: Task,
        worker: Worker,
        supply: Callable[[str], bool],
        modules: Modules,
        files: Files | None,
        log_versions: LogVersions,
    ) -> None:
        """`supply` delivers a variable to the worker, if it exists."""
        assert task.body is not None
        self.worker = worker
        self._core = core
        self._randomness = randomness
        self._task = task
        self._body = task.body
        self._supply = supply
        self._modules = modules
        self._files = files
        self._log_versions = log_versions
        self._widgets: dict[str, Any] = {}
        self._problem: Exception | None = None  # in serving the worker, which was told to stop

    def ask(self, request: object) -> Any:
        """Serve the worker until it has answered."""
        inbox = self.worker.inbox
        assert inbox is not None
        self.worker.call(request, inbox)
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
                self.worker.link.send(Reply(message.ticket, answer))
        if isinstance(message, Died):
            raise WorkerDied
        if (problem := self._problem) is not None and isinstance(request, messages.Run | messages.CatchUp):
            self._problem = None
            raise problem
        return message.value

    def _serve(self, request: object) -> object:
        body = self._body
        match request:
            case messages.Output() | messages.Logged() | messages.WidgetMessage():
                self._show(request)
            case messages.NeedLogVersion():
                self._log_versions.await_turn(request.folder)
            case messages.TrainerSetUp():
                self._log_versions.note_trainer()
            case messages.Memory() if body.meter:
                body.meter.report(request.current, request.peak, gpu_index(self._task.device))
            case messages.NeedVariable():
                return self._supply(request.name)
            case messages.NeedModules():
                return self._modules.supply(self.worker, request)
            case messages.NeedFile() if self._files:
                self._files.supply(request.path, request.to_change)
            case messages.NeedSeed():
                return self._randomness.origin_for_worker(self._task, self._family(request.family))
            case messages.Seeded():
                self._randomness.seeded_in_worker(self._task, self._family(request.family), request.digest)
            case messages.SaveCheckpoint() | messages.LoadCheckpoint():
                return self._checkpoint(request)
        return None

    def _show(self, message: messages.Output | messages.Logged | messages.WidgetMessage) -> None:
        if isinstance(message, messages.Output):
            self._body.context.output.relay(message.kind, message.content)
        elif isinstance(message, messages.Logged):
            _log(message)
        elif message.kind == "open":
            from gpucells.workers.kernel_side.widgets import Mirror  # which imports ipywidgets

            self._widgets[message.widget] = Mirror(message)
        elif widget := self._widgets.get(message.widget):
            widget.follow(message)

    def keep_widgets(self) -> None:
        """As they are now, though the worker is about to close its own."""
        self._widgets.clear()

    def _checkpoint(self, request: object) -> object:
        try:
            storage = runs.storage_of(self._core, self._task)
        except BadRequest as error:
            return str(error)
        if isinstance(request, messages.SaveCheckpoint):
            storage.put(list(map(Part.of, request.parts)))
            return None
        return storage.get(list)

    def hand_on_generators(self, finished: messages.Finished) -> None:
        for name, (digest, state) in finished.generators.items():
            self._randomness.ended_in_worker(self._task, self._family(name), digest, state)

    def _family(self, name: str) -> str:
        """A worker that sees only its own GPU draws there as the notebook's GPU would."""
        is_renumbered = name.startswith("torch.cuda") and not self.worker.site.sees_our_gpus
        return f"torch.cuda:{self._task.default_gpu or 0}" if is_renumbered else name


def _log(logged: messages.Logged) -> None:
    record = logging.makeLogRecord(logged.record)
    logger = logging.getLogger(record.name)
    if logger.hasHandlers() or not logged.handled:
        logger.handle(record)
