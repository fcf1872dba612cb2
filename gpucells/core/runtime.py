"""The core as the magics and the Python calls see it: waiting for tasks, stopping them and looking inside."""

from __future__ import annotations

import ast
import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gpucells.analysis import scopes
from gpucells.analysis.interpreter.world import Notebook
from gpucells.analysis.objects.inspector import LiveInspector
from gpucells.core import gpu, lifecycle, reasons, waits
from gpucells.core.cells import Obstacle
from gpucells.core.endings import cancellation
from gpucells.core.failures import Failure
from gpucells.core.monitor import Monitor
from gpucells.core.peek import Peek
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.isolation import (
    compiled,
    compiled_objects,
    environment,
    forking,
    lightning,
    loaders,
    plots,
    run_folders,
)
from gpucells.isolation.boosters import Boosters
from gpucells.isolation.estimators import Estimators
from gpucells.isolation.frame_indexes import separate_hash_tables
from gpucells.isolation.lazy_imports import forward_to_lazy_modules
from gpucells.isolation.model_loading import isolate_loading
from gpucells.isolation.tokenizer_calls import lock_tokenizers
from gpucells.isolation.warning_filters import mend_catch_warnings
from gpucells.model.claims import Cause, Conflict
from gpucells.model.errors import BadRequest, Interruption, TaskFailed
from gpucells.patching.patches import Patches
from gpucells.scheduler.messages import Limited

T = TypeVar("T")


class Runtime:
    def __init__(self, namespace: dict[str, Any], to_python: Callable[[str], str], patches: Patches) -> None:
        notebook = Notebook(namespace, LiveInspector(namespace), to_python)
        self.core = core = Core(notebook, patches, lifecycle.run, lifecycle.discard)
        self.cells_run = 0  # each may have changed the variables
        core.monitor = Monitor(core).start
        self._peek = Peek(core)
        core.features.append(self._peek)
        self._error_shown_at = 0  # the newest cell at that time
        Estimators(patches)
        Boosters(patches)
        lightning.guard(patches, core.place)
        run_folders.keep_apart(patches)
        mend_catch_warnings(patches)
        separate_hash_tables(patches)
        forward_to_lazy_modules(patches)
        isolate_loading(patches, lambda: bool(core.live))
        lock_tokenizers(patches, core.place)
        core.autocast.guard(patches, functools.partial(waits.for_autocast, core))
        compiled.allow_threads(patches)
        compiled_objects.keep_apart(patches)
        forking.guard(patches)
        plots.guard(patches)
        environment.keep_order(patches, core.place)
        core.children.guard(patches)
        core.signals.guard(patches)
        patches.when_imported("torch", lambda torch: loaders.guard(patches, torch))

    @property
    def busy(self) -> bool:
        """Whether a plain cell has anything to look out for."""
        core = self.core
        return bool(
            core.unfinished
            or core.dependencies.failed_runs
            or core.budget.replicas
            or core.backend.holds_results
        )

    @property
    def tasks_run(self) -> bool:
        return bool(self.core.live)

    def prepare_plain_cell(self) -> None:
        """After its wait, if it had one."""
        if not self.core.unfinished:
            self.core.cuda.current.use_default()
        gpu.trim_idle_gpus(self.core)

    def note_cell(self, statements: list[ast.stmt]) -> None:
        """A cell has run. No task is the source of the variables that it set."""
        self.cells_run += 1
        if self.core.lineage and (names := scopes.bound_names(statements)):
            with self.core.lock:
                self.core.lineage.forget(names)

    def limit(self, most_parallel: int | None) -> None:
        with self.core.lock:
            self.core.tell(Limited(most_parallel))

    def shielded(self, work: Callable[[], T]) -> T:
        return self.core.shielded(work)

    # Asking

    def find(self, name: str) -> Task:
        return self.core.history.find(name)

    def names(self) -> list[str]:
        return self.core.history.names()

    def unfinished(self) -> list[Task]:
        return self.core.unfinished_tasks()

    def peek(self, variable: str, name: str | None) -> Any:
        return self._peek.find(variable, name)

    # Debugging

    def note_error_shown(self, is_of_task: bool) -> None:
        """By a cell in the foreground."""
        with self.core.lock:
            self.core.postmortems.choose(self.core.postmortems.reported if is_of_task else None)
            self._error_shown_at = self.core.dependencies.newest

    def failure_to_debug(self) -> Failure | None:
        """None stands for a plain cell's error. With nothing new to open, as in Run All, it waits."""
        postmortems = self.core.postmortems
        for task in reversed(self.unfinished()):
            failure = postmortems.current
            if (failure and not failure.superseded) or task.number <= self._error_shown_at:
                break
            with self.core.autocast.paused():
                self.core.notice(task.finished, f"{reasons.label(task.spec.name)}, in case it fails", "")
        return postmortems.current

    # Waiting and stopping

    def wait(self, names: Iterable[str], timeout: float | None) -> None:
        """Wait for these tasks, or all, then raise their unseen failures."""
        core, caller = self.core, self.core.caller()
        with core.lock:
            tasks, order = core.history.runs_named(names), caller.cell.order if caller else None
            if order and any(task.number >= order for task in tasks):
                raise BadRequest("A task can wait only for tasks that were submitted before it.")
            tasks = tasks or [t for t in core.history.unreported.values() if not order or t.number < order]
        core.idle()
        deadline = None if timeout is None else time.monotonic() + timeout
        with contextlib.suppress(
            *[Interruption] * bool(caller)
        ):  # which lands once it is back in its own code
            for task in reversed(tasks):
                self._wait_for(task, caller, deadline, timeout)
            if not caller:
                gpu.trim_idle_gpus(core)
            self._raise_unseen(tasks, in_foreground=not caller or caller.foreground)

    def _wait_for(
        self, task: Task, caller: Task | None, deadline: float | None, timeout: float | None
    ) -> None:
        label = reasons.label(task.spec.name)
        if deadline is not None:
            with self.core.autocast.paused():
                has_finished = task.finished.wait(max(0, deadline - time.monotonic()))
            if not has_finished:
                raise TimeoutError(f"T{label[1:]} is still {task.state} after {timeout:g} s. It goes on.")
        elif caller:
            waits.here(self.core).wait(lambda: [Obstacle(task.cell, Conflict(Cause.WAIT))])
            task.finished.wait()
        elif not task.finished.is_set():
            with self.core.autocast.paused():
                self.core.notice(task.finished, label, "")

    def _raise_unseen(self, tasks: list[Task], in_foreground: bool) -> None:
        with self.core.lock:
            failures = dict.fromkeys(task.failure for task in tasks if task.failure)
            unseen = [failure for failure in failures if failure.seen_at is None and not failure.superseded]
            if in_foreground:
                for task in tasks:
                    self.core.history.unreported.pop(task.number, None)
                for failure in unseen:
                    self.mark_seen(failure)
                if unseen:
                    self.core.postmortems.reported = self.core.postmortems.latest_of(unseen)
        if unseen:
            sentences = (f"{reasons.called(failure.task)} {failure.what}." for failure in unseen)
            raise TaskFailed("\n".join(sentence[0].upper() + sentence[1:] for sentence in sentences))

    def forget_failures(self) -> None:
        """The namespace has been reset, so nothing in it is stale."""
        history = self.core.history
        with self.core.lock:
            history.unreported = {
                n: task for n, task in history.unreported.items() if not task.state.finished
            }
            self.core.dependencies.failed_runs.clear()
            self.core.postmortems.clear()

    def mark_seen(self, failure: Failure) -> None:
        with self.core.lock:
            self.core.postmortems.reported = failure
            if failure.seen_at is None:
                failure.seen_at = self.core.dependencies.newest
            self.core.sweep()

    def cancel(self, tasks: Iterable[Task]) -> None:
        with self.core.lock:
            # Newest first, or ending one would start another that is about to be cancelled.
            for task in sorted(tasks, key=lambda task: -task.number):
                self.core.stop(task, cancellation(task, self.core.dependencies.newest))

    def cancel_run(self, number: int) -> None:
        """A click on Cancel can arrive twice, or after the run has ended."""
        if task := self.core.unfinished.get(number):
            self.cancel([task])
