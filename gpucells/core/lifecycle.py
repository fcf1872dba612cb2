"""A task's life, from top to bottom: submit, queue, run, publish, finish.

`submit` runs on the notebook's thread. The scheduler decides when the task starts, and `Core` then gives it a
thread, on which `run` does the rest.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import itertools
import time
import traceback
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from gpucells.analysis import fanout_programs
from gpucells.analysis.program import Program
from gpucells.core import backstop, blockers, deferral, endings, gpu, hooks, reasons
from gpucells.core.cells import Cell
from gpucells.core.dependencies import NEAREST
from gpucells.core.inputs import Inputs, to_be_copied
from gpucells.core.state import Core
from gpucells.core.task import Body, Task
from gpucells.core.usage import Stopwatch, Timed
from gpucells.core.waits import TaskWaiter
from gpucells.cuda.memory import readings
from gpucells.execute.aliases import aliases_for
from gpucells.execute.compiler import Compiler
from gpucells.execute.namespace import Namespace
from gpucells.execute.runner import Runner
from gpucells.isolation.thread_settings import ThreadSettings, tied_to_this_thread
from gpucells.model.claims import Cause, Conflict
from gpucells.model.context import CellOutput, TaskContext
from gpucells.model.errors import BadRequest, CannotPlace, DeviceLost, HiddenChange, Interruption, describe
from gpucells.model.faults import survive
from gpucells.model.snapshots import State
from gpucells.model.spec import PROCESS, TaskSpec
from gpucells.scheduler.entries import Phase
from gpucells.scheduler.messages import BodyExited, Drained, Submitted

# 1. Submit: trace the cell, and decide where it may run.


def submit(
    core: Core,
    spec: TaskSpec,
    source: Program,
    output: CellOutput,
    cell_id: str | None,
    announce: Callable[[Task], None],
) -> Task:
    """`announce` is called before the task can print. A foreground task then needs `run_here`."""
    program = fanout_programs.whole(source, spec) if spec.fans_out else source
    with core.lock:
        after, edits = tuple(core.history.runs_named(spec.after)), core.dependencies.edits
        cell = Cell.of_task(core.dependencies.next_number(), spec, program)
        if not (spec.fans_out or spec.cache):  # those pickle what it defines
            cell.private = core.dependencies.in_use(program.definitions)
    core.trace_new(cell)
    _check_collect(spec, program, cell)
    default_gpu, why_foreground = _choose_thread(core, spec, cell)
    compiler = Compiler(
        program, aliases_for(() if why_foreground else cell.private - cell.shared, cell.number)
    )
    if not spec.fans_out:
        compiler.warm_up(cell.shared)
    demand = core.placement.demand(spec, default_gpu, why_foreground)
    context = TaskContext(cell.number, output, foreground=bool(why_foreground))
    body = Body(source, program, compiler, context, ThreadSettings(), core.cuda.fence(), after)
    task = Task(spec, cell, body, demand, default_gpu, context.foreground, cell_id)
    if why_foreground:
        instead = " and not in a worker" if spec.backend == PROCESS else ""
        task.note(f"It ran in the foreground{instead}, after all earlier tasks, because {why_foreground}.")
    else:
        core.idle()
        if default_gpu is not None:
            core.cuda.current.use_common()
    announce(task)
    try:
        core.trace_new(cell)  # again only if something has changed, as by starting CUDA
    except BaseException:
        task.state = State.FAILED  # or its status line would stay
        raise
    with core.lock:
        if edits != core.dependencies.edits:
            cell.invalidate()
        _enqueue(core, task, body, why_foreground)
    return task


def _check_collect(spec: TaskSpec, program: Program, cell: Cell) -> None:
    for name in spec.collect:
        if name not in program.bound and name not in cell.claims.globals and name not in spec.scatter:
            close = difflib.get_close_matches(name, program.bound, 1)
            raise BadRequest(
                f"--collect names `{name}`, which this cell never sets."
                + (f" Did you mean `{close[0]}`?" if close else "")
            )


def _choose_thread(core: Core, spec: TaskSpec, cell: Cell) -> tuple[int | None, str | None]:
    """The notebook's GPU, and why the task must run in the foreground."""
    why_foreground = cell.claims.alone or cell.claims.foreground or tied_to_this_thread()
    default_gpu = gpu.start(core, spec, in_foreground=bool(why_foreground))
    objections = [feature.check(spec, cell, bool(why_foreground)) for feature in core.features]
    on_this_device = None if default_gpu is None else cell.claims.foreground_on_gpu
    why_foreground = why_foreground or next(filter(None, objections), on_this_device)
    if why_foreground and (option := spec.needs_background):
        raise BadRequest(
            f"{option} cannot be used on this cell, which must run in the foreground because "
            f"{why_foreground}. Move that part to a plain cell."
        )
    return default_gpu, why_foreground


# 2. Queue, under the lock: take a place in the order of cells, and tell the scheduler.


def _enqueue(core: Core, task: Task, body: Body, why_foreground: str | None) -> None:
    cell, dependencies = task.cell, core.dependencies
    for earlier in reversed(core.unfinished_tasks()) if task.spec.replace else ():
        if earlier.spec.identity == task.spec.identity:
            endings.replace(core, earlier, task)
    # The values that it will see, whatever later cells do to the names.
    cell.inputs = {name: dependencies.current(name) for name in body.program.names | {*cell.hints.copied}}
    survive("record a task's inputs for the graph", lambda: core.lineage.connect(task, body.after))
    dependencies.add(cell)
    core.unfinished[cell.number] = core.live[cell.number] = task
    try:
        core.history.add(task, len(core.unfinished))
        for feature in core.features:
            feature.queued(task)
        submitted = _admission(core, task, body, why_foreground)
    except Exception as error:
        core.abandon(task, error)
    else:
        core.tell(submitted)


def _admission(core: Core, task: Task, body: Body, why_foreground: str | None) -> Submitted:
    """A task that would only block at its first statement is not given a thread until then."""
    cell, dependencies = task.cell, core.dependencies
    assert cell.needs is not None
    causes = {other.cell: Conflict(Cause.AFTER) for other in body.after if not other.state.finished}
    if why_foreground:
        causes = dict.fromkeys(dependencies.earlier(cell), Conflict(Cause.ALONE, why_foreground)) | causes
    after_device = frozenset(other.number for other in causes)
    for name in sorted(cell.needs.steps[0].reads):
        for other in itertools.islice(dependencies.binders(cell, name), NEAREST):
            causes.setdefault(other, Conflict(Cause.SETS, name))
            if other.footprint and other.footprint.certainly_binds(name):
                break
    survive("list what is in a task's way", lambda: blockers.at_submit(core, task, causes))
    if causes:
        other = max(causes, key=lambda each: each.number)
        line = cell.statements[0].lineno if causes[other].cause is Cause.SETS else None
        task.begin_wait(reasons.waiting_for(causes[other], other.name), reasons.hint(causes[other]), line)
    may_block = any(slot.memory or slot.sms for slot in task.demand.slots) and (
        cell.is_stale
        or any(feature.may_wait(task) for feature in core.features)
        or any(
            not other.exited and other not in causes
            for other, _ in dependencies.obstacles(cell, cell.claims, cell.shared, private=True)
        )
    )
    demand, expects = (None, task.demand.slots) if task.chooses_later else (task.demand, ())
    after_body = frozenset(other.number for other in causes)
    return Submitted(cell.number, demand, after_body, after_device, may_block, expects=expects)


# 3. Run, on the task's thread.


def run_here(core: Core, task: Task) -> None:
    """Run a foreground task on this thread, once it may start."""
    if (body := task.body) is not None:
        body.go.acquire()
        if core.atomically(lambda: task.body):  # else it was discarded
            _Run(core, task, body).run()


def run(core: Core, task: Task) -> None:
    assert task.body is not None
    body, is_deferred = task.body, []
    survive("see whether a task can start", lambda: is_deferred.append(deferral.defer(core, task, body)))
    if not any(is_deferred):
        body.thread_settings.context.copy().run(_Run(core, task, body).run)


class _Run:
    def __init__(self, core: Core, task: Task, body: Body) -> None:
        self._core = core
        self._task = task
        self._body = body
        self._output = body.context.output
        self._waits = body.waits = TaskWaiter(core, task)

    def run(self) -> None:
        core, task, cleanup = self._core, self._task, contextlib.ExitStack()
        self._guarded(lambda: self._work(cleanup))
        self._guarded(lambda: gpu.record_end(core, task))
        self._guarded(self._check_for_hidden_changes)
        self._guarded(self._report)
        self._guarded(cleanup.close)
        self._publish_and_finish()

    def _guarded(self, step: Callable[[], object]) -> None:
        """Any error fails the task, which must still go on to its end: others are waiting."""
        try:
            step()
        except BaseException as error:
            endings.note_error(self._core, self._task, error)

    def _work(self, cleanup: contextlib.ExitStack) -> None:
        core, task, body, waits = self._core, self._task, self._body, self._waits
        if not task.foreground:
            body.namespace = Namespace(core.namespace, waits.fetch)
            cleanup.enter_context(body.thread_settings.applied())
            cleanup.callback(core.autocast.leave_open_blocks)
        cleanup.enter_context(body.context.entered())
        cleanup.callback(core.children.release, task.number)
        cleanup.callback(core.signals.release, body.context)
        waits.check_after()
        for feature in core.features:
            feature.start(task, cleanup)
        if task.slot is None and not task.spec.fans_out:  # its inputs decide where it runs
            waits.await_claims(to_be_copied)
            waits.request(Inputs(core, task).narrow(task.demand))
        gpu.acquire(core, task, cleanup)
        # Each hook calls the next, and the last calls this method, unless a feature does the work itself.
        hooks.nest([feature.run for feature in core.features], task, self._make_attempts)

    def _make_attempts(self) -> None:
        if self._task.spec.timeout:
            self._core.monitor()
        self._guarded(self._attempt)
        while self._prepare_retry():
            self._guarded(self._attempt)

    def _attempt(self) -> None:
        core, task, inputs = self._core, self._task, None
        if task.spec.copy or (task.spec.is_placed and task.default_gpu is not None):
            self._waits.await_claims(to_be_copied)
            inputs = Inputs(core, task)
            assert task.slot is not None
            inputs.narrow(dataclasses.replace(task.demand, slots=(task.slot,)))
        began = time.thread_time()
        try:
            hooks.nest([feature.attempt for feature in core.features], task, lambda: self._execute(inputs))
        finally:
            task.usage.processor += time.thread_time() - began
            task.usage.python += self._body.clock.seconds

    def _execute(self, inputs: Inputs | None) -> None:
        """In the kernel: wait and run, statement by statement."""
        core, body, program = self._core, self._body, self._body.program
        runner = Runner(program, body.compiler, core.namespace, body.namespace)
        try:
            if inputs:
                self._prepare_statement(len(program.statements) - 1)
                inputs.bring()
            self._waits.before_statement(0)
            self._prepare_statement(0)
            body.clock.start()
            with Timed(core.cuda, program.timed):
                value = self._run_statement(runner, 0)
                for index in range(1, len(program.statements)):
                    self._show(value)
                    self._waits.before_statement(index)
                    self._prepare_statement(index)
                    value = self._run_statement(runner, index)
            self._show(value)
        finally:
            runner.close()
            with contextlib.suppress(Interruption):
                body.interrupter.exposed(core.figures.show)
            body.clock.stop()
        if inputs:
            inputs.check_replicas()

    def _prepare_statement(self, index: int) -> None:
        assert self._task.cell.needs is not None
        steps = self._task.cell.needs.steps[: index + 1]
        for feature in self._core.features:
            feature.before_statement(self._task, steps)

    def _run_statement(self, runner: Runner, index: int) -> object:
        value = runner.run(index, self._body.interrupter, self._waits.waited_for)
        gpu.enforce_limit(self._core, self._task)
        return value

    def _show(self, value: object) -> None:
        if value is not None:
            self._body.interrupter.exposed(lambda: self._output.show_result(value))

    def _prepare_retry(self) -> bool:
        core, task, body, ending = self._core, self._task, self._body, self._body.ending
        if ending is None or ending.state is not State.FAILED or isinstance(ending.error, CannotPlace):
            return False
        if body.final or not 0 < task.attempts <= task.spec.retries:
            return False
        try:
            if fence := core.cuda.fence():
                core.cuda.wait_for(fence)
        except DeviceLost:
            return False
        alone = bool(body.meter) and readings.is_out_of_memory(ending.error)
        traceback.clear_frames(ending.error.__traceback__)
        note = f"Attempt {task.attempts} failed ({describe(ending.error)})." + " The next ran alone." * alone
        with core.lock:
            if body.final:
                return False
            task.notes.append(note)
            body.ending, body.clock, task.state = None, Stopwatch(), State.QUEUED
            body.interrupter.withdraw()
            self._waits.rewind()
        del ending
        body.held.clear()
        if body.namespace is not None:
            body.namespace.forget()
            body.namespace = Namespace(core.namespace, self._waits.fetch)
        gpu.restart_meter(core, task)
        assert task.slot is not None
        share = Fraction(1) if alone else task.demand.share
        task.demand = dataclasses.replace(task.demand, slots=(task.slot,), share=share)
        self._waits.request(task.demand)
        for stream in body.streams if alone else ():
            core.budget.give_back(stream.index)
        return True

    def _check_for_hidden_changes(self) -> None:
        failure, note = backstop.check(self._core, self._task.cell, has_items=self._task.spec.fans_out)
        if note:
            self._task.note(note)
        if failure:
            raise HiddenChange(failure)

    def _report(self) -> None:
        with self._core.lock:
            self._body.concluded = True
            self._core.postmortems.add(self._task)
        if self._body.ending:
            self._output.show_error(self._body.ending.error)
        self._output.flush()

    def _publish_and_finish(self) -> None:
        core, task, body = self._core, self._task, self._body
        with contextlib.ExitStack() as locks:
            variables = (
                endings.run_or_fail(core, task, lambda: locks.enter_context(self._waits.variables())) or {}
            )
            locks.enter_context(core.lock)
            if is_drained := task.cell.fence is None and body.meter is None:
                core.pool.offer_this_thread()
            _publish(core, task, body, variables)
            variables.clear()
            if is_drained:
                return _finish(core, task, body)
        ended_well = body.ending is None
        self._guarded(lambda: gpu.drain(core, task))
        if failed_late := ended_well and body.ending is not None:
            self._guarded(self._report)
        with core.lock:
            if failed_late:
                endings.record_failure(core, task)
            core.pool.offer_this_thread()  # and with it, its stream
            return _finish(core, task, body)


# 4. Publish, under the lock: its Python has ended, so later cells can have its variables.


def _publish(core: Core, task: Task, body: Body, variables: dict[str, Any]) -> None:
    cell = task.cell
    if cell.parent is None:
        endings.run_or_fail(core, task, lambda: core.dependencies.commit(cell, variables))
        if cell.started:
            survive("record a task's outputs for the graph", lambda: core.lineage.record(cell, variables))
    cell.exited = True
    cell.revision += 1
    if body.ending:
        endings.record_failure(core, task)
    for action in body.on_exit:
        endings.run_or_fail(core, task, action)
    for watcher in body.watchers:
        watcher.set()
    if core.scheduler.phase(task.number) is Phase.RUNNING:
        core.tell(BodyExited(task.number))


# 5. Finish, under the lock: it has left the device, so its inputs can go.


def _finish(core: Core, task: Task, body: Body) -> None:
    gpu.release(task)
    if body.namespace is not None:
        body.namespace.forget()
    task.end_wait()
    task.state = body.ending.state if body.ending else State.DONE
    task.ended_at = time.time()
    del core.live[task.number]
    core.placed.pop(task.number, None)
    if task.cell.parent is None:
        del core.unfinished[task.number]
        survive("forget a task", lambda: core.dependencies.remove(task.cell))
        core.finished.append(task)
        core.thread_rows.discard(task.usage.timeline_row or "")
        survive("remember a task's peak", lambda: core.placement.remember(task))
        survive("forget old failures", core.sweep)
    for action in body.on_finish:
        survive("clean up after a task", action)
    if isinstance(body.waits, TaskWaiter):
        body.waits.overwritten.clear()
    task.let_go()
    core.tell(Drained(task.number))
    task.finished.set()


def discard(core: Core, task: Task) -> None:
    """Under the lock: end a task that never started."""
    body = task.body
    assert body is not None and body.ending is not None
    endings.show_error(body)
    body.go.release()
    _publish(core, task, body, {})
    _finish(core, task, body)
