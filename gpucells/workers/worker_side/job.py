"""One task in a worker."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

from gpucells.cache import lookups, versions
from gpucells.checkpoint.contents import Checkpoint
from gpucells.execute import file_access, frames, postmortem
from gpucells.execute.compiler import Compiler
from gpucells.execute.interrupter import Interrupter
from gpucells.execute.namespace import ABSENT, RESULT, Namespace
from gpucells.execute.runner import Runner
from gpucells.isolation import lightning_loggers, run_folders
from gpucells.model.context import AccessLog, TaskContext
from gpucells.model.devices import gpu_label
from gpucells.model.errors import CannotPlace, Interruption, describe
from gpucells.patching.patches import Patches, loaded
from gpucells.serialize.pickler import TravelError
from gpucells.workers import messages
from gpucells.workers.messages import Begin, Failed
from gpucells.workers.worker_side.checkpoints import KernelStorage
from gpucells.workers.worker_side.console import Console
from gpucells.workers.worker_side.exchange import WorkerExchange
from gpucells.workers.worker_side.files import Files
from gpucells.workers.worker_side.imports import Imports
from gpucells.workers.worker_side.memory import MemoryReporter, give_back_memory
from gpucells.workers.worker_side.modules import Modules
from gpucells.workers.worker_side.overlay import Overlay
from gpucells.workers.worker_side.seeds import Seeds


class Job:
    def __init__(
        self,
        begin: Begin,
        console: Console,
        seeds: Seeds,
        imports: Imports,
        files: Files,
        kept: dict[str, Any],
        ask: Callable[[object], Any],
        tell: Callable[[object], None],
        wake: Callable[[], object] | None,
    ) -> None:
        self.interrupter = Interrupter()
        self._begin = begin
        self._console = console
        self._seeds = seeds
        self._ask = ask
        self._tell = tell
        self._wake = wake
        self._real = console.namespace
        self._imports = imports
        self._files = files
        self._patches = Patches()
        self._overlay = Overlay(begin.mentions)
        self._modules = Modules(begin, self._overlay, self._patches, ask, self._quietly)
        self._exchange = WorkerExchange(self._real, kept, self._overlay)
        self._namespace = Namespace(self._real, self._fetch)
        self._runner = Runner(begin.program, Compiler(begin.program), self._real, self._namespace)
        self._cleanup = contextlib.ExitStack()
        self._thread_settings = begin.thread_settings
        self._reporter: MemoryReporter | None = None
        self._results: dict[str, Any] = {}
        self._processor = 0.0
        self._thread = 0  # that runs the statements
        self._access_log: AccessLog | None = None

    def handle(self, request: Any) -> Any:
        match request:
            case Begin():
                self._start()
            case messages.Deliver():
                self._receive(request)
            case messages.CatchUp():
                with self._modules.asking():
                    if request.settings:
                        self._begin.settings.catch_up(request.settings)
                    self._modules.catch_up(again=bool(request.settings))
            case messages.Run():
                with self._modules.asking():
                    return self._run(request)
            case messages.Finish():
                return self._finish(request)
            case messages.Stop():
                self.interrupter.request()
                if self._wake:
                    self._wake()
            case messages.Peek():
                value = self._peek(request.name, request.scope)
                return None if value is ABSENT else cloudpickle.dumps(value)
        return None

    def _start(self) -> None:
        begin, patches = self._begin, self._patches
        self._thread = threading.get_ident()
        self._console.reset()
        if begin.in_notebook:
            self._console.pass_for_notebook()
        self._console.learn(begin.source)
        self._real["__getattr__"] = self._look_up_for_pickle
        self._cleanup.callback(patches.undo)
        self._cleanup.callback(self._imports.end)
        self._cleanup.callback(self._overlay.remove)
        begin.settings.apply(patches)
        run_folders.keep_apart(patches)
        if not begin.settings.is_same_machine:
            self._files.begin(begin.settings.folder, begin.copied_files, self._need_file)
            self._cleanup.callback(self._files.end)
        lightning_loggers.watch(
            patches,
            lambda folder: self._ask(messages.NeedLogVersion(folder)),
            lambda: self._tell(messages.TrainerSetUp()),
        )
        self._imports.begin(self._modules.importing)
        self._modules.await_imports({name.partition(".")[0] for name in begin.mentions.named})
        gpu = begin.gpu
        if gpu is not None:
            cuda = importlib.import_module("torch").cuda
            if cuda.is_available():
                cuda.set_device(gpu)
                if begin.sees_kernels_gpus:
                    cuda.device_count()  # which torch remembers, and would else work out from the variable
                    begin.settings.show_own_variables()
                self._reporter = MemoryReporter(gpu, begin.sample_every, self._tell)
                self._cleanup.callback(self._reporter.close)
            elif begin.needs_gpu:
                raise CannotPlace("torch sees no GPU in the worker. Run `gpucells doctor` to learn why.")
            else:
                gpu = None
        self._exchange.has_gpu = gpu is not None or begin.needs_gpu or begin.gpu is None
        context = TaskContext(0, None, foreground=False, device=gpu_label(gpu))  # type: ignore[arg-type]
        checkpoint = Checkpoint(KernelStorage(self._ask), self._real, self._variable)
        context.checkpoint = lambda: checkpoint
        context.access_log = self._access_log = file_access.start() if begin.logs_access else None
        if begin.logs_access:
            self._cleanup.enter_context(lookups.watched())
        self._cleanup.callback(context.end)
        self._cleanup.enter_context(context.entered())

    def _need_file(self, path: str, to_change: bool) -> None:
        if self._modules.can_ask:
            self._ask(messages.NeedFile(path, to_change))

    @contextlib.contextmanager
    def _quietly(self, aside: bool) -> Iterator[None]:
        with self._console.muted(), self._seeds.set_aside() if aside else contextlib.nullcontext():
            yield

    def _receive(self, delivery: messages.Deliver) -> None:
        self._console.learn(delivery.source)
        try:
            with self._reporter.not_counting() if self._reporter else contextlib.nullcontext():
                self._exchange.receive(delivery)
        except TravelError as error:
            raise CannotPlace(
                f"`{error.name}` could not be rebuilt in the worker ({describe(error.__cause__ or error)}). "
                "Make it inside this cell, or run the cell with `--backend thread`."
            ) from None

    def _fetch(self, name: str) -> Any:
        if name not in self._exchange.inputs and name in self._begin.program.names:
            if not self._ask(messages.NeedVariable(name)):
                return ABSENT
            self._modules.catch_up()
        return self._exchange.inputs[name]

    def _look_up_for_pickle(self, name: str) -> Any:
        """Pickle finds a class or a function in `__main__` by its name, which the cell need not mention."""
        may_ask = self.interrupter.is_exposed_here() and not name.startswith("__")
        if may_ask and self._ask(messages.NeedVariable(name)) and name in self._real:
            return self._real[name]
        raise AttributeError(f"module '__main__' has no attribute {name!r}")

    def _run(self, run: messages.Run) -> Failed | None:
        failed, began = None, time.thread_time()
        try:
            self._prepare(run)
            value = self._runner.run(run.index, self.interrupter, run.ready)
            if value is not None:
                self._results[RESULT] = value
                self.interrupter.exposed(lambda: self._console.show_result(value))
        except BaseException as error:
            if self._reporter:  # while the traceback still holds what the task had when it failed
                self._reporter.report()
                self._reporter.close()
            failed = self._failure(error)
        self._processor += time.thread_time() - began
        if failed or run.index == len(self._begin.program.statements) - 1:
            failed = self._conclude(failed)
        self._console.flush()
        if self._reporter:
            self._reporter.report()
        return failed

    def _failure(self, error: BaseException) -> Failed:
        filename, taken = self._begin.program.filename, None
        with contextlib.suppress(Exception):  # the error matters more
            visible = self._exchange.inputs | self._variables()
            if taken := postmortem.take(error, filename, visible, postmortem.Keep.NOTHING):
                taken.in_worker = True
        return dataclasses.replace(self._console.failure(error, filename), postmortem=taken)

    def _prepare(self, run: messages.Run) -> None:
        if "torch" in run.libraries:  # a thread can opt in to its redirection only once it is there
            importlib.import_module("torch")
        if self._thread_settings and (torch := loaded("torch")):
            thread_settings, self._thread_settings = self._thread_settings, None
            pickle.loads(thread_settings).apply(torch, self._cleanup)
        self._seeds.begin()
        self._modules.catch_up()
        if names := run.shared - self._namespace.shared:
            self._namespace.move_to_globals(names)

    def _conclude(self, failed: Failed | None) -> Failed | None:
        try:
            with contextlib.suppress(Interruption):
                self.interrupter.exposed(self._console.show_figures)
        except Exception as error:
            failed = failed or self._console.failure(error, self._begin.program.filename)
        try:
            _drain()
        except RuntimeError as error:
            return dataclasses.replace(failed or self._console.failure(error, ""), sticky=True)
        return failed

    def _peek(self, name: str, scope: frames.Scope) -> Any:
        if scope is frames.Scope.CELL:
            return self._variable(name)
        return frames.find(self._thread, self._begin.program.filename, name, scope)

    def _variable(self, name: str) -> Any:
        return self._variables().get(name, self._exchange.inputs.get(name, ABSENT))

    def _variables(self) -> dict[str, Any]:
        """What the task has bound, with ABSENT for what it has deleted."""
        before, real = self._console.pristine | self._exchange.lent, self._real.copy()
        names = (name for name in {**before, **real} if not name.startswith("__"))
        shared = {n: real.get(n, ABSENT) for n in names if real.get(n, ABSENT) is not before.get(n, ABSENT)}
        return shared | self._namespace.written()

    def _finish(self, finish: messages.Finish) -> messages.Finished:
        self._runner.close()
        self.interrupter.withdraw()
        self._console.show_figures()
        _drain()
        values, private = self._variables(), self._namespace.written().keys()
        if finish.exported is not None:
            values = {n: value for n, value in values.items() if n in finish.exported or n not in private}
            values |= {name: value for name, value in self._namespace.items() if name in finish.exported}
        generators = self._seeds.states()
        try:
            finished = self._exchange.send_back(
                values | (self._results if finish.wants_result else {}), finish
            )
        except TravelError as error:
            raise CannotPlace(
                f"`{error.name}` could not leave the worker ({describe(error.__cause__ or error)}), so the "
                "task's results are lost. Delete it at the end of the cell, or use `--backend thread`."
            ) from None
        self._console.flush()
        if self._access_log:
            self._access_log.packages = versions.loaded_packages()
        return dataclasses.replace(
            finished,
            generators=generators,
            processor=self._processor,
            access_log=self._access_log,
            is_spent=self._overlay.is_permanent,
            environment=self._begin.settings.changed_variables(self._begin.mentions.words),
            torch_flags=self._begin.settings.changed_flags(),
            accelerate=self._begin.settings.changed_accelerate(),
        )

    def close(self) -> None:
        """Before the kernel hears of the end: its memory must not be mapped here when it frees that."""
        self._cleanup.close()
        self._seeds.end()
        collect = self._exchange.holds_much
        self._namespace.forget()
        self._console.reset()
        vars(self).clear()
        self.interrupter = Interrupter()
        if collect:
            gc.collect()
        give_back_memory()


def _drain() -> None:
    if (torch := loaded("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
