"""The runtime as the magics and the Python calls see it."""

from __future__ import annotations

import ast
import difflib
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gpucells.analysis import outlines, scopes
from gpucells.analysis.interpreter.world import Notebook
from gpucells.analysis.objects.survey import LiveInspector
from gpucells.analysis.program import Program
from gpucells.autoreload.edits import Edits
from gpucells.cache.rules import refuse_side_effects
from gpucells.core import gpu, reasons
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.dependencies import NEAREST
from gpucells.core.endings import cancellation
from gpucells.core.failures import Failure
from gpucells.core.lifecycle import Life
from gpucells.core.monitor import Monitor
from gpucells.core.reruns import Reruns
from gpucells.core.state import Shared
from gpucells.core.task import Body, Task
from gpucells.cuda import accumulators
from gpucells.cuda.memory import own_statistics
from gpucells.execute.compiler import Compiler
from gpucells.execute.namespace import ABSENT
from gpucells.gil import openmp
from gpucells.isolation import compiled, forking, loaders
from gpucells.isolation.thread_settings import ThreadSettings, tied_to_this_thread
from gpucells.isolation.threads import follow_tasks_into_threads
from gpucells.model.claims import Cause, Conflict
from gpucells.model.context import CellOutput, TaskContext, current_task
from gpucells.model.errors import BadRequest, TaskFailed
from gpucells.model.faults import survive
from gpucells.model.overview import Overview
from gpucells.model.snapshots import State, TaskInfo
from gpucells.model.spec import CPU, PROCESS, RAY, Resources, TaskSpec
from gpucells.patching.patches import Patches, loaded
from gpucells.rng.feature import Randomness
from gpucells.scheduler.messages import Limited, Submitted
from gpucells.status import explain
from gpucells.status.overview import OverviewBuilder

T = TypeVar("T")
HISTORY = 10_000  # finished runs that are remembered


class Runtime:
    def __init__(self, namespace: dict[str, Any], to_python: Callable[[str], str], patches: Patches) -> None:
        notebook = Notebook(namespace, LiveInspector(namespace), to_python)
        self.shared = Shared(notebook, patches, self._live)
        self.edits = Edits(self.shared)
        self.randomness = Randomness(self.shared, patches)
        self._history: dict[int, Task] = {}
        self._by_name: dict[str, Task] = {}
        self._reruns = Reruns(self.shared.dependencies.failed_runs)
        self._unreported: dict[int, Task] = {}  # for `wait`: those that may yet turn out to have failed
        self.overviews = OverviewBuilder(self.shared, self._history)
        self.requesting_cell: Callable[[], str | None] = lambda: None  # its id, where the client gives one
        self._patches = patches
        self._is_adapted = False
        compiled.allow_threads(patches)
        forking.guard(patches)
        self.shared.children.guard(patches)
        self.shared.signals.guard(patches)
        patches.when_imported("torch", lambda torch: loaders.guard(patches, torch))
        follow_tasks_into_threads(patches, self.randomness.redirection)
        self.shared.monitor = Monitor(self.shared).start

    @property
    def busy(self) -> bool:
        """Whether a plain cell has anything to look out for."""
        shared = self.shared
        return bool(
            shared.unfinished
            or shared.dependencies.failed_runs
            or shared.budget.replicas
            or shared.remote.directory
        )

    @property
    def tasks_run(self) -> bool:
        return bool(self.shared.live)

    def prepare_plain_cell(self) -> None:
        """After its wait, if it had one."""
        shared = self.shared
        if not shared.unfinished:
            shared.cuda.current.use_default()
        self._free_caches()

    def _free_caches(self) -> None:
        shared = self.shared
        with shared.lock:  # which keeps a task from starting meanwhile
            if shared.budget.workspaces_left and all(task.cell.exited for task in shared.live.values()):
                shared.budget.release_workspaces()
        gpu.trim_idle_gpus(shared)

    def _adapt_to_gpu(self) -> None:
        """Once, when the first task is about to use one."""
        torch, shared, patches = loaded("torch"), self.shared, self._patches
        self._is_adapted = True
        shared.cuda.captures.guard(
            patches, lambda: self.tasks_run, self.randomness.redirection.own_cuda_state
        )
        shared.budget.meters.start()
        own_statistics.divide(torch, patches, shared.budget.meters, self.shielded)
        accumulators.silence_warning(torch, patches)

    def limit(self, most_parallel: int | None) -> None:
        with self.shared.lock:
            self.shared.tell(Limited(most_parallel))

    # Submitting

    def submit(
        self, spec: TaskSpec, program: Program, output: CellOutput, announce: Callable[[Task], None]
    ) -> Task:
        """`announce` is called before the task can print. A foreground task then needs `run_here`."""
        shared = self.shared
        item_program = outlines.item(program, spec) if spec.fans_out else None
        program = outlines.whole(program, spec) if spec.fans_out else program
        compiler = Compiler(program)
        with shared.lock:
            after = tuple(self._runs_named(spec.after))
            cell, reloads = self._new_cell(spec, program), self.edits.reloads
            if not spec.fans_out:
                compiler.warm_up(cell.shared)
        default_gpu, why_foreground = self._find_default_gpu(spec, cell)
        if default_gpu is not None:
            shared.budget.cupy_guard.renew()
            if not self._is_adapted:
                self._adapt_to_gpu()
        demand = shared.placement.demand(spec, default_gpu, why_foreground)
        context = TaskContext(cell.number, output, foreground=bool(why_foreground))
        body = Body(program, compiler, context, ThreadSettings(), after, shared.cuda.fence(), item_program)
        task = Task(spec, cell, body, demand, default_gpu, context.foreground, self.requesting_cell())
        if why_foreground:
            instead = " and not in a worker" if spec.backend == PROCESS else ""
            task.note(
                f"It ran in the foreground{instead}, after all earlier tasks, because {why_foreground}."
            )
        else:
            openmp.dismiss_team()
            if default_gpu is not None:
                shared.cuda.current.use_common()
        announce(task)
        with shared.lock:
            if reloads != self.edits.reloads:
                cell.needs = None
            self._enqueue(task, why_foreground)
        return task

    def _enqueue(self, task: Task, why_foreground: str | None) -> None:
        shared, cell, body = self.shared, task.cell, task.body
        assert body is not None
        try:
            self._replace(task)
            self._catch_up(cell, body.program)
        except BaseException:
            task.state = State.FAILED  # or its status line would stay
            raise
        survive("record a task's inputs for the graph", lambda: shared.lineage.connect(task, body.after))
        shared.dependencies.add(cell)
        shared.unfinished[cell.number] = shared.live[cell.number] = task
        try:
            self._remember(task)
            if not task.foreground:
                self.randomness.assign(task, task.spec.exact_random)
            submitted = self._admission(task, why_foreground)
        except Exception as error:
            shared.abandon(task, error)
        else:
            shared.tell(submitted)

    def _find_default_gpu(self, spec: TaskSpec, cell: Cell) -> tuple[int | None, str | None]:
        """The notebook's GPU, and why the task must run in the foreground."""
        cuda, wanted = self.shared.cuda, spec.resources
        why_foreground = cell.claims.alone or cell.claims.foreground or tied_to_this_thread()
        # A foreground task may be the one that sets CUDA_VISIBLE_DEVICES.
        may_start = not why_foreground or wanted != Resources(required=wanted.required)
        on_gpu = cuda.start() if may_start or cuda.in_use else cuda.started
        if (
            may_start
            and not on_gpu
            and wanted.required
            and wanted.gpus
            and wanted.device != CPU
            and spec.backend != RAY
        ):
            raise BadRequest(
                "GPUCells.require_gpu is set, and torch sees no GPU. Run `gpucells doctor` to learn why."
            )
        if not why_foreground:
            self.randomness.redirection.begin()
            on_this_device = cell.claims.foreground_on_gpu if on_gpu else None
            why_foreground = self.randomness.redirection.unsupported or on_this_device
        if why_foreground and (option := spec.needs_background):
            raise BadRequest(
                f"{option} cannot be used on this cell, which must run in the foreground because "
                f"{why_foreground}. Move that part to a plain cell."
            )
        return cuda.current_index() if on_gpu else None, why_foreground

    def _new_cell(self, spec: TaskSpec, program: Program) -> Cell:
        dependencies = self.shared.dependencies
        cell = Cell(dependencies.next_number(), spec.name, program.statements, program.displayed, spec.hints)
        cell.real_globals, cell.in_worker = program.real_globals, spec.backend in (PROCESS, RAY)
        if spec.collect or spec.fans_out:
            cell.exported = frozenset(spec.collect)
        if program.displayed and not spec.fans_out:
            cell.extra_binds = frozenset({f"_{spec.count}"})
        dependencies.sketch(cell)
        if spec.cache and cell.needs and not (cell.bases or cell.sketched):  # else once its inputs exist
            refuse_side_effects(cell.needs.total)
        for name in spec.collect:
            if name not in program.bound and name not in cell.claims.globals and name not in spec.scatter:
                close = difflib.get_close_matches(name, program.bound, 1)
                raise BadRequest(
                    f"--collect names `{name}`, which this cell never sets."
                    + (f" Did you mean `{close[0]}`?" if close else "")
                )
        return cell

    def _catch_up(self, cell: Cell, program: Program) -> None:
        """Fix the values that the task will see, whatever later cells do to the names."""
        dependencies = self.shared.dependencies
        cell.inputs = {
            name: dependencies.version(cell, name) for name in program.names | {*cell.hints.copied}
        }
        dependencies.sketch(cell)

    def _replace(self, task: Task) -> None:
        for run in reversed(self.unfinished()) if task.spec.replace else ():
            if run.spec.identity == task.spec.identity:
                self.shared.stop(run, cancellation(run, task.number - 1))

    def _remember(self, task: Task) -> None:
        self._history[task.number] = self._unreported[task.number] = task
        self._by_name[task.spec.name] = task
        self._reruns.add(task)
        if len(self._history) - len(self.shared.unfinished) > HISTORY * 1.1:
            finished = [old for old in self._history.values() if old.state.finished]
            for old in finished[:-HISTORY]:
                del self._history[old.number]
                if old.failure is None:
                    self._unreported.pop(old.number, None)
                if self._by_name.get(old.spec.name) is old:
                    del self._by_name[old.spec.name]
                if self._reruns.forget(old):
                    self.shared.placement.forget(old.spec.identity)

    def _admission(self, task: Task, why_foreground: str | None) -> Submitted:
        """A task that would only block at its first statement is not given a thread until then."""
        cell, dependencies = task.cell, self.shared.dependencies
        assert task.body is not None and cell.needs is not None
        causes = {other.cell: Conflict(Cause.AFTER) for other in task.body.after if not other.state.finished}
        if why_foreground:
            causes = dict.fromkeys(dependencies.earlier(cell), Conflict(Cause.ALONE, why_foreground)) | causes
        after_device = frozenset(other.number for other in causes)
        for name in sorted(cell.needs.steps[0].reads):
            for other in itertools.islice(dependencies.binders(cell, name), NEAREST):
                causes.setdefault(other, Conflict(Cause.SETS, name))
                if other.footprint and other.footprint.certainly_binds(name):
                    break
        if causes:
            other = max(causes, key=lambda each: each.number)
            line = cell.statements[0].lineno if causes[other].cause is Cause.SETS else None
            task.begin_wait(reasons.waiting_for(causes[other], other.name), reasons.hint(causes[other]), line)
        reserves = any(slot.memory or slot.sms for slot in task.demand.slots)
        may_block = reserves and (
            cell.sketched
            or self.randomness.may_wait(task)
            or any(
                not other.exited and other not in causes
                for other, _ in dependencies.obstacles(cell, cell.claims, cell.shared, private=True)
            )
        )
        demand, expects = (None, task.demand.slots) if task.chooses_later else (task.demand, ())
        after_body = frozenset(other.number for other in causes)
        return Submitted(cell.number, demand, after_body, after_device, may_block, expects=expects)

    def run_here(self, task: Task) -> None:
        """Run a foreground task on this thread, once it may start."""
        if (body := task.body) is None:
            return
        body.go.acquire()
        with self.shared.lock:
            discarded = task.body is None
        if not discarded:
            self._live(task)

    def _live(self, task: Task) -> None:
        Life(self.shared, self.randomness, self.edits, task).run()

    # Asking

    def find(self, name: str) -> Task:
        task = self._by_name.get(name) or self._by_name.get(f"[{name}]")
        if task is not None:
            return task
        names = self.names()
        if close := difflib.get_close_matches(str(name), names, 1):
            raise BadRequest(f"There is no task named '{name}'. Did you mean '{close[0]}'?")
        known = f"The latest are: {', '.join(names[-10:])}." if names else "None has been submitted."
        raise BadRequest(f"There is no task named '{name}'. {known}")

    def _runs_named(self, names: Iterable[str]) -> list[Task]:
        """The newest of each, and those of other cells with the same name."""
        return [run for newest in map(self.find, names) for run in (*self._reruns.beside(newest), newest)]

    def names(self) -> list[str]:
        return list(self._by_name)

    def snapshot(self, task: Task, with_why: bool = True) -> TaskInfo:
        with self.shared.lock:
            return explain.snapshot(task, with_why)

    def snapshots(self) -> tuple[TaskInfo, ...]:
        with self.shared.lock:
            return tuple(map(explain.snapshot, self._history.values()))

    def overview(self) -> Overview:
        """Safe on any thread that does not hold the lock."""
        return self.overviews.overview()

    def peek(self, variable: str, name: str | None) -> Any:
        shared = self.shared
        with shared.lock:
            tasks = [self.find(name)] if name is not None else list(reversed(shared.unfinished.values()))
            binding = (task for task in tasks if variable in task.cell.claims.binds or name is not None)
            newest = next(binding, None) or next((t for t in tasks if _changes(t, variable)), None)
            peeks = [each.body.peek for each in _with_items(newest) if each.body] if newest else []
        for peek in filter(None, peeks):
            if (value := peek(variable)) is not ABSENT:
                return value
        return self._peek_here(variable, name)

    def _peek_here(self, variable: str, name: str | None) -> Any:
        shared = self.shared
        with shared.lock:
            tasks = [self.find(name)] if name is not None else reversed(shared.unfinished.values())
            for task in (each for whole in tasks for each in _with_items(whole)):
                if task.body and task.body.namespace is not None:
                    if name is None and shared.dependencies.is_superseded(task.cell, variable):
                        continue
                    value = task.body.namespace.written().get(variable, ABSENT)
                    if value is ABSENT and name is not None and variable not in task.body.namespace.shared:
                        value = shared.dependencies.version(task.cell, variable).value
                    if value is not ABSENT:
                        return value
            value = shared.dependencies.current(variable).value
        if value is ABSENT:
            where = f"in {reasons.label(name)} or the notebook" if name else "in any task or the notebook"
            raise NameError(f"name {variable!r} is not defined yet, {where}", name=variable)
        return value

    # Waiting and stopping

    def unfinished(self) -> list[Task]:
        with self.shared.lock:
            return list(self.shared.unfinished.values())

    def shielded(self, work: Callable[[], T]) -> T:
        return self.shared.shielded(work)

    def wait(self, names: Iterable[str], timeout: float | None) -> None:
        """Wait for these tasks, or all, then raise their unseen failures."""
        caller, body = current_task(), self.shared.callers_body()
        with self.shared.lock:
            tasks = self._runs_named(names)
            order = self.shared.live[caller.number].cell.order if caller else None
            if order and any(task.number >= order for task in tasks):
                raise BadRequest("A task can wait only for tasks that were submitted before it.")
            tasks = tasks or [t for t in self._unreported.values() if not order or t.number < order]
        openmp.dismiss_team()
        deadline = None if timeout is None else time.monotonic() + timeout
        for task in reversed(tasks):
            label = reasons.label(task.spec.name)
            if deadline is not None:
                if not task.finished.wait(max(0, deadline - time.monotonic())):
                    raise TimeoutError(f"T{label[1:]} is still {task.state} after {timeout:g} s. It goes on.")
            elif body and body.waits:
                with self.shared.lock:
                    while not body.ending and body.waits.block_on(
                        [Obstacle(task.cell, Conflict(Cause.WAIT))]
                    ):
                        pass
                if body.ending:
                    return
                task.finished.wait()
            elif not task.finished.is_set():
                self.shared.notice(task.finished, label, "")
        if not caller:
            self._free_caches()
        self._raise_unseen(tasks, in_foreground=not caller or caller.foreground)

    def _raise_unseen(self, tasks: list[Task], in_foreground: bool) -> None:
        with self.shared.lock:
            failures = dict.fromkeys(task.failure for task in tasks if task.failure)
            unseen = [failure for failure in failures if failure.seen_at is None and not failure.superseded]
            if in_foreground:
                for task in tasks:
                    self._unreported.pop(task.number, None)
                for failure in unseen:
                    self.mark_seen(failure)
        if unseen:
            sentences = (f"{reasons.called(failure.task)} {failure.what}." for failure in unseen)
            raise TaskFailed("\n".join(sentence[0].upper() + sentence[1:] for sentence in sentences))

    def note_cell(self, statements: list[ast.stmt]) -> None:
        """A cell has run. No task is the source of the variables that it set."""
        self.overviews.cells_run += 1
        if self.shared.lineage and (names := scopes.bound_names(statements)):
            with self.shared.lock:
                self.shared.lineage.forget(names)

    def forget_failures(self) -> None:
        """The namespace has been reset, so nothing in it is stale."""
        with self.shared.lock:
            self._unreported = {n: task for n, task in self._unreported.items() if not task.state.finished}
            self.shared.dependencies.failed_runs.clear()

    def mark_seen(self, failure: Failure) -> None:
        with self.shared.lock:
            if failure.seen_at is None:
                failure.seen_at = self.shared.dependencies.newest
            self.shared.sweep()

    def cancel(self, tasks: Iterable[Task]) -> None:
        with self.shared.lock:
            # Newest first, or ending one would start another that is about to be cancelled.
            for task in sorted(tasks, key=lambda task: -task.number):
                self.shared.stop(task, cancellation(task, self.shared.dependencies.newest))

    def cancel_run(self, number: int) -> None:
        """A click on Cancel can arrive twice, or after the run has ended."""
        with self.shared.lock:
            if task := self.shared.unfinished.get(number):
                self.cancel([task])


def _with_items(task: Task) -> list[Task]:
    return [*reversed(task.body.items.values()), task] if task.body else [task]


def _changes(task: Task, variable: str) -> bool:
    return any(touch.variable == variable for touch in task.cell.claims.changes)
