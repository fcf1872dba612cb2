"""A task's life on its thread: wait and run, statement by statement; publish; leave the device."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.adapters.fingerprints import Watch
from gpucells.analysis.rewrite import TEMPORARY
from gpucells.execution.namespace import ABSENT, Namespace
from gpucells.execution.runner import Runner
from gpucells.model.claims import Cause, Claims, Conflict
from gpucells.model.errors import DeviceLost, Interruption, TaskCancelled, TaskSkipped, describe
from gpucells.model.snapshots import State
from gpucells.runtime import reasons
from gpucells.runtime.cells import Obstacle
from gpucells.runtime.failures import Failure
from gpucells.runtime.randomness import Randomness
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Ending, Task
from gpucells.scheduler.messages import Blocked


def cancellation(task: Task, newest: int) -> Ending:
    """The user knows of it already, so it affects only the cells that are there now."""
    error = TaskCancelled("This task was cancelled.")
    return Ending(State.CANCELLED, error, Failure(task.spec.name, "was cancelled", seen_at=newest))


class Life:
    def __init__(self, shared: Shared, randomness: Randomness, task: Task) -> None:
        assert task.body is not None
        self._shared = shared
        self._randomness = randomness
        self._watch = Watch()
        self._ledger = shared.ledger
        self._cuda = shared.cuda
        self._task = task
        self._cell = task.cell
        self._body = task.body
        self._output = task.body.surroundings.output
        self._lane: Any = None
        self._thread: int | None = None

    def run(self) -> None:
        body = self._body
        if body.surroundings.foreground:
            self._run()
        else:
            body.ambient.context.run(self._run)

    def _run(self) -> None:
        self._body.life, self._thread = self, threading.get_ident()
        entered = contextlib.ExitStack()
        self._attempt(lambda: self._run_body(entered))
        for step in (
            self._record_end_of_device_work,
            self._report_hidden_changes,
            self._report,
            entered.close,
        ):
            self._attempt(step)
        self._publish_and_leave()

    def _attempt(self, step: Callable[[], object]) -> None:
        """Any error fails the task, which must still go on to its end: others are waiting."""
        try:
            step()
        except BaseException as error:
            self._note_ending(error)

    def _enter(self, entered: contextlib.ExitStack) -> None:
        body, surroundings = self._body, self._body.surroundings
        if surroundings.foreground:
            self._randomness.rest()
        else:
            body.namespace = Namespace(self._ledger.namespace, self._fetch)
            entered.enter_context(body.ambient.applied())
            if self._task.device_index is not None:
                lane = self._lane = surroundings.lane = self._cuda.lease(self._task.device_index)
                surroundings.thread_setups.append(lambda: self._cuda.inside(lane))
        entered.enter_context(surroundings.entered())
        if body.submit_fence:
            self._cuda.queue_behind(body.submit_fence)

    def _run_body(self, entered: contextlib.ExitStack) -> None:
        self._enter(entered)
        body, program = self._body, self._body.program
        runner = Runner(program, body.compiler, self._ledger.namespace, body.namespace)
        try:
            self._check_after()
            self._clear_way(0)
            with self._timed() if program.timed else contextlib.nullcontext():
                value = self._run_statements(runner)
            self._show(value)
        finally:
            runner.close()
            with contextlib.suppress(Interruption):
                body.interrupter.exposed(self._shared.figures.show)

    def _run_statements(self, runner: Runner) -> object:
        value = None
        for index in range(len(self._body.program.statements)):
            if index:
                self._show(value)
                self._clear_way(index)
            value = runner.run(index, self._body.interrupter)
        return value

    def _show(self, value: object) -> None:
        if value is not None:
            self._body.interrupter.exposed(lambda: self._output.show_result(value))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        wall, processor = time.perf_counter(), time.thread_time()
        yield
        if fence := self._cuda.fence():
            self._cuda.wait_for(fence)
        processor, wall = time.thread_time() - processor, time.perf_counter() - wall
        print(f"CPU times: total: {processor:.3g} s\nWall time: {wall:.3g} s")

    # Waiting

    def _check_after(self) -> None:
        for earlier in self._body.after:
            if earlier.failure is not None:
                with self._shared.lock:
                    self._skip(Conflict(Cause.AFTER), earlier.spec.name, earlier.failure)

    def _clear_way(self, index: int) -> None:
        """Return once no earlier task is in the way of this statement."""
        task, body = self._task, self._body
        self._cuda.catch_up()
        with self._shared.lock:
            body.step = index
            behind = self._await_turn(index)
            if task.started_at is None:
                task.cell.started, task.started_at, task.state = True, time.time(), State.RUNNING
                self._shared.on_change()
        self._queue_behind(behind)
        if (needs := task.cell.needs) and not task.foreground:
            self._randomness.prepare(needs.steps[index].libraries)

    def _await_turn(self, first: int) -> list[Obstacle]:
        """Wait for the claims of the statements from `first` up to the current one."""
        cell, body = self._cell, self._body
        while True:
            if body.ending:
                raise Interruption
            self._ledger.refresh(cell)
            assert cell.needs is not None
            # A claim is listed only at the first statement to need it, and a new trace may move it.
            first = first if cell.revision == body.revision else 0
            wanted = Claims()
            for step in cell.needs.steps[first : body.step + 1]:
                wanted.absorb(step)
            wanted.pyplot &= cell.claims.pyplot
            shared = cell.shared
            newly_shared = shared - body.namespace.shared if body.namespace is not None else set()
            publishing = shared & wanted.binds
            if newly_shared and body.namespace is not None:
                publishing |= newly_shared & body.namespace.written().keys()
            obstacles = self._ledger.obstacles(cell, wanted, publishing, private=True)
            if found := self._ledger.wreck_in_the_way(cell, wanted):
                self._skip(found[1], found[0].name, found[0].failure)
            if not self.block_on(obstacles):
                break
        if body.namespace is None:
            publishing = wanted.binds
        elif newly_shared:
            body.namespace.share(newly_shared)
        if not self._task.foreground:
            self._watch.add(wanted.uses, cell.claims.changes)
        body.published |= publishing
        body.revision = cell.revision
        return obstacles

    def block_on(self, obstacles: list[Obstacle]) -> bool:
        """Sleep until something may have changed. Return False if nothing was in the way."""
        obstacle = next((each for each in obstacles if not each.cell.exited), None)
        if obstacle is None:
            return False
        statements, step = self._body.program.statements, self._body.step
        conflict = obstacle.conflict
        line = statements[step].lineno if step < len(statements) else None
        self._task.begin_wait(reasons.waiting_for(conflict, obstacle.cell.name), reasons.hint(conflict), line)
        watched = obstacle.worth_watching()
        if threading.get_ident() == self._thread:
            self._shared.tell(Blocked(self._task.number, frozenset(cell.number for cell in watched)))
            sleep: Callable[[], object] = self._body.go.acquire
        else:  # a thread that the task started: the task itself runs on, and keeps its share
            sleep = self._shared.watch(watched).wait
        self._shared.lock.release()
        try:
            sleep()
        finally:
            self._shared.lock.acquire()
        self._task.end_wait()
        return True

    def _queue_behind(self, obstacles: list[Obstacle]) -> None:
        for other, conflict in obstacles:
            fence = other.fence
            if fence and other.number not in self._body.fenced:
                self._body.fenced.add(other.number)
                self._cuda.queue_behind(fence)
                self._task.notes.append(
                    f"On the GPU it queued for {reasons.waiting_for(conflict, other.name)}."
                )

    def _fetch(self, name: str) -> Any:
        cell = self._cell
        if cell.needs and name in cell.needs.doubtful and name not in cell.missed:
            self._body.interrupter.shielded(lambda: self._wait_for_doubtful(name))
        return cell.inputs[name].value

    def _wait_for_doubtful(self, name: str) -> None:
        with self._shared.lock:
            self._cell.missed.add(name)
            self._cell.needs = None
            behind = self._await_turn(0)
        for other, _ in behind:  # the statement may be on a stream of its own by now, so the host waits
            if fence := other.fence:
                self._cuda.wait_for(fence)

    # Ending

    def _skip(self, conflict: Conflict, task: str, failure: Failure) -> None:
        statements, step = self._body.program.statements, self._body.step
        what = f"stopped at line {statements[step].lineno}" if self._cell.started else "did not run"
        error = TaskSkipped(f"This task {what}: {reasons.needs_failed(conflict, task, failure)}.")
        self._body.ending = self._body.ending or Ending(State.SKIPPED, error, failure)
        raise Interruption

    def _note_ending(self, error: BaseException) -> None:
        body = self._body
        with self._shared.lock:
            if body.ending and (
                isinstance(error, KeyboardInterrupt) or body.ending.state is not State.CANCELLED
            ):
                return
            if isinstance(error, KeyboardInterrupt) and body.surroundings.foreground:
                body.ending = cancellation(self._task, self._ledger.newest)
                return
            frames = traceback.walk_tb(error.__traceback__)
            line = next((n for frame, n in frames if frame.f_code.co_filename == body.program.filename), None)
            what = f"failed{f' at line {line}' if line else ''} ({describe(error)})"
            body.ending = Ending(State.FAILED, error, Failure(self._task.spec.name, what))

    def _record_end_of_device_work(self) -> None:
        try:
            self._cuda.catch_up()
            self._cell.fence = self._cuda.fence()
        except DeviceLost as error:
            self._lose_device(error)

    def _lose_device(self, error: DeviceLost) -> None:
        with self._shared.lock:
            own = self._body.ending
            if own and own.state is State.FAILED and not isinstance(own.error, DeviceLost):
                vars(own.error).setdefault("__notes__", []).append(str(error))
                own.failure.what += f". {str(error).removesuffix('.')}"
            elif not own:
                self._note_ending(error)
            for other in list(self._shared.unfinished.values()):
                if other is not self._task and other.device_index is not None:
                    failure = Failure(other.spec.name, f"failed ({describe(error)})")
                    self._shared.stop(other, Ending(State.FAILED, DeviceLost(str(error)), failure))

    def _report_hidden_changes(self) -> None:
        watch, self._watch = self._watch, Watch()
        if names := sorted(set(watch.changed(self._cell.claims.changes))):
            message = reasons.hidden_change(names, self._task.spec.hints.readonly)
            self._task.notes.append(message)
            print(f"gpucells: {message}", file=sys.stderr)

    def _report(self) -> None:
        with self._shared.lock:
            self._body.concluded = True
        if self._body.ending:
            self._output.show_error(self._body.ending.error)
        self._output.flush()

    def _publish_and_leave(self) -> None:
        shared, task, cell = self._shared, self._task, self._cell
        with shared.lock:
            shared.exit(task, self._variables())
            if cell.fence is None:
                return self._leave()
        ended_well = self._body.ending is None
        self._attempt(self._drain)
        if failed_late := ended_well and self._body.ending is not None:
            self._attempt(self._report)
        with shared.lock:
            if failed_late:
                shared.wreck(task)
            return self._leave()

    def _drain(self) -> None:
        assert self._cell.fence is not None
        try:
            self._cuda.wait_for(self._cell.fence)
        except DeviceLost as error:
            self._lose_device(error)

    def _variables(self) -> dict[str, Any]:
        """What the task bound, once no earlier task's function needs the old values."""
        cell, body, real = self._cell, self._body, self._ledger.namespace
        private = body.namespace.written() if body.namespace is not None else {}
        private.pop(TEMPORARY, None)
        private = {k: v for k, v in private.items() if k in cell.claims.binds or real.get(k, ABSENT) is not v}
        body.step = len(body.program.statements)
        while private:
            self._ledger.refresh(cell)
            names = {name for name in private if not self._ledger.is_superseded(cell, name)}
            obstacles = self._ledger.obstacles(cell, Claims(), names, private=False)
            if not self.block_on([o for o in obstacles if o.conflict.cause is not Cause.ALONE]):
                break
        return private | {name: real.get(name, ABSENT) for name in body.published | cell.extra_binds}

    def _leave(self) -> None:
        if self._lane is not None:
            self._cuda.release(self._lane)
        if self._body.namespace is not None:
            self._body.namespace.forget()
            self._body.namespace = None
        self._shared.finish(self._task)
