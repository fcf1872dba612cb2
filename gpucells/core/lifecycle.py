"""A task's life on its thread: find its place, make its attempts, publish, and leave the device."""

from __future__ import annotations

import contextlib
import dataclasses
import time
import traceback
from collections.abc import Callable
from fractions import Fraction

from gpucells.autoreload.edits import Edits
from gpucells.core import backstop, endings, gpu
from gpucells.core.attempt import Attempt
from gpucells.core.inputs import Inputs, to_be_copied
from gpucells.core.state import Shared
from gpucells.core.task import Task
from gpucells.core.usage import Stopwatch
from gpucells.core.waits import Waits
from gpucells.cuda.memory import readings
from gpucells.execute.namespace import Namespace, store
from gpucells.fanout.feature import Fanout
from gpucells.model.context import Progress
from gpucells.model.errors import CannotPlace, DeviceLost, HiddenChange, describe
from gpucells.model.faults import survive
from gpucells.model.snapshots import State
from gpucells.rng.feature import Randomness
from gpucells.tensors import buffers


class Life:
    def __init__(self, shared: Shared, randomness: Randomness, edits: Edits, task: Task) -> None:
        assert task.body is not None
        self._shared = shared
        self._randomness = randomness
        self._edits = edits
        self._cuda = shared.cuda
        self._task = task
        self._cell = task.cell
        self._body = task.body
        self._output = task.body.context.output
        self._waits = task.body.waits = Waits(shared, task)

    def run(self) -> None:
        if self._task.foreground:
            self._run()
        else:
            self._body.thread_settings.context.copy().run(self._run)

    def _run(self) -> None:
        entered = contextlib.ExitStack()
        self._guarded(lambda: self._work(entered))
        for step in (
            self._record_end_of_device_work,
            self._report_hidden_changes,
            lambda: self._randomness.check(self._task),
            self._report,
            entered.close,
        ):
            self._guarded(step)
        self._publish_and_leave()

    def _guarded(self, step: Callable[[], object]) -> None:
        """Any error fails the task, which must still go on to its end: others are waiting."""
        try:
            step()
        except BaseException as error:
            endings.note_error(self._shared, self._task, error)

    def _work(self, entered: contextlib.ExitStack) -> None:
        task, body, waits = self._task, self._body, self._waits
        if task.foreground:
            entered.enter_context(self._randomness.in_foreground(task.spec.seed))
        else:
            body.namespace = Namespace(self._shared.dependencies.namespace, waits.fetch)
            entered.enter_context(body.thread_settings.applied())
            entered.callback(self._shared.autocast.leave_open_blocks)
        body.context.checkpoint = self._checkpoint
        entered.enter_context(body.context.entered())
        entered.callback(self._shared.children.release, task.number)
        entered.callback(self._shared.signals.release, body.context)
        waits.check_after()
        self._edits.catch_up_task(task)
        if task.slot is None and not task.spec.fans_out:
            waits.await_claims(to_be_copied)
            waits.request(Inputs(self._shared, task).narrow(task.demand))
        gpu.arrive(self._shared, task, entered)
        if not task.spec.cache:
            return self._run_body()
        from gpucells.cache.feature import CachedRun  # which imports cloudpickle

        cached = CachedRun(self._shared, self._randomness, task, waits)
        if not cached.restore():
            entered.callback(self._output.recorded)
            self._run_body()
            self._record_end_of_device_work()
            if self._cell.fence and not body.ending:  # a device error may have spoilt the results
                self._guarded(self._await_device)
            if not body.ending:
                cached.keep()
        return None

    def _checkpoint(self) -> Progress:
        from gpucells.checkpoint import feature as checkpoints  # which imports cloudpickle

        return checkpoints.in_kernel(self._shared, self._task)

    def _run_body(self) -> None:
        task = self._task
        if task.spec.fans_out:
            return Fanout(self._shared, self._randomness, task, self._waits).run()
        if task.spec.timeout:
            self._shared.monitor()
        rewinds = self._randomness.save() if task.foreground and task.spec.retries else []
        self._guarded(self._attempt)
        while self._prepare_retry():
            for rewind in rewinds:
                rewind()
            self._guarded(self._attempt)
        return None

    def _attempt(self) -> None:
        task, inputs = self._task, None
        if task.spec.copy or (task.spec.is_placed and task.default_gpu is not None):
            self._waits.await_claims(to_be_copied)
            inputs = Inputs(self._shared, task)
            assert task.slot is not None
            inputs.narrow(dataclasses.replace(task.demand, slots=(task.slot,)))
        began = time.thread_time()
        try:
            if task.in_worker:
                from gpucells.workers.kernel_side.attempt import RemoteAttempt  # which imports cloudpickle

                RemoteAttempt(self._shared, self._randomness, task, self._waits).run()
            else:
                Attempt(self._shared, self._randomness, task, self._waits).run(inputs)
        finally:
            task.usage.processor += time.thread_time() - began
            task.usage.python += self._body.clock.seconds

    def _prepare_retry(self) -> bool:
        shared, task, body = self._shared, self._task, self._body
        ending = body.ending
        if ending is None or ending.state is not State.FAILED or isinstance(ending.error, CannotPlace):
            return False
        if body.final or not 0 < task.attempts <= task.spec.retries:
            return False
        try:
            if fence := self._cuda.fence():
                self._cuda.wait_for(fence)
        except DeviceLost:
            return False
        alone = bool(body.meter) and readings.is_out_of_memory(ending.error)
        traceback.clear_frames(ending.error.__traceback__)
        with shared.lock:
            if body.final:
                return False
            task.notes.append(
                f"Attempt {task.attempts} failed ({describe(ending.error)})." + " The next ran alone." * alone
            )
            body.ending, body.clock, body.step, body.revision = None, Stopwatch(), -1, 0
            task.state = State.QUEUED
            body.interrupter.withdraw()
            self._restore_names()
        del ending
        self._randomness.rewind(body.context.generators)
        gpu.restart_meter(shared, task)
        assert task.slot is not None
        task.demand = dataclasses.replace(
            task.demand, slots=(task.slot,), share=Fraction(1) if alone else task.demand.share
        )
        self._waits.request(task.demand)
        for stream in body.streams if alone else ():
            shared.budget.give_back(stream.index)
        return True

    def _restore_names(self) -> None:
        body, real = self._body, self._shared.dependencies.namespace
        for name, value in body.overwritten.items():
            store(real, name, value)
        body.held.clear()
        if body.namespace is not None:
            body.namespace.forget()
            body.namespace = Namespace(real, self._waits.fetch)

    # Ending

    def _record_end_of_device_work(self) -> None:
        self._cuda.captures.end_abandoned()
        try:
            self._cell.fence = self._cuda.fence()
        except DeviceLost as error:
            endings.lose_device(self._shared, self._task, error)

    def _report_hidden_changes(self) -> None:
        failure, note = backstop.check(self._shared, self._cell, has_items=self._task.spec.fans_out)
        if note:
            self._task.note(note)
        if failure:
            raise HiddenChange(failure)

    def _report(self) -> None:
        with self._shared.lock:
            self._body.concluded = True
        if self._body.ending:
            self._output.show_error(self._body.ending.error)
        self._output.flush()

    def _publish_and_leave(self) -> None:
        shared, task, cell = self._shared, self._task, self._cell
        with shared.lock:
            variables: dict[str, object] = {}
            shared.settle(task, lambda: variables.update(self._waits.variables()))
            if is_drained := cell.fence is None and self._body.meter is None:
                shared.pool.offer_this_thread()
            shared.exit(task, variables)
            variables.clear()
            if is_drained:
                return self._leave()
        ended_well = self._body.ending is None
        self._guarded(self._drain)
        if failed_late := ended_well and self._body.ending is not None:
            self._guarded(self._report)
        with shared.lock:
            if failed_late:
                shared.record_failure(task)
            shared.pool.offer_this_thread()  # and with it, its stream
            return self._leave()

    def _await_device(self) -> None:
        usage, fence, began = self._task.usage, self._cell.fence, time.monotonic()
        try:
            if fence and self._cuda.wait_for(fence) and self._task.slot:
                usage.drain, usage.touched_gpu = usage.drain + time.monotonic() - began, True
        except DeviceLost as error:
            endings.lose_device(self._shared, self._task, error)

    def _drain(self) -> None:
        usage = self._task.usage
        try:
            self._await_device()
        finally:
            gpu.read_meter(self._shared, self._task)
        if not usage.touched_gpu and usage.peak is not None and self._task.slot:
            reached = (each for touch in self._cell.claims.uses for each in buffers.in_region(touch.region))
            if any(buffers.gpu_of(each) is not None for each in reached):
                usage.touched_gpu = None  # work in place allocates nothing

    def _leave(self) -> None:
        for action in self._body.on_success.values() if self._body.ending is None else ():
            survive("clean up after a task", action)
        gpu.leave(self._task)
        if self._body.namespace is not None:
            self._body.namespace.forget()
            self._body.namespace = None
        self._body.overwritten.clear()
        self._shared.finish(self._task)
