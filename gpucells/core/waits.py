"""Waiting for earlier tasks. `Waiter.until_clear` is the one loop, for tasks, plain cells and features."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from gpucells.analysis.rewrite import TEMPORARY
from gpucells.core import advice, backstop, blockers, cross_stream, gpu, reasons
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.failures import Failure
from gpucells.core.state import Core
from gpucells.core.task import Ending, Task
from gpucells.execute.namespace import ABSENT, store
from gpucells.model.claims import Cause, Claims, Conflict, Touch
from gpucells.model.errors import Interruption, TaskSkipped
from gpucells.model.snapshots import State
from gpucells.scheduler.messages import Blocked, Demand, Requested

Find = Callable[[], Iterable[Obstacle]]  # called under the lock
_BRIEF = 0.1  # seconds


@contextlib.contextmanager
def look(
    core: Core, find: Find, traced: Cell | None, analyse: Callable[[], object] | None, is_own: bool
) -> Iterator[tuple[Obstacle | None, list[Obstacle]]]:
    """Under the lock: the newest obstacle whose Python has yet to end, or else None and all obstacles."""
    if is_own and traced and core.traces.may_wait_roughly(traced):
        with core.locked_and_roughly_traced(traced, analyse):
            found = () if any(core.dependencies.failed_runs.affecting(traced.order)) else find()  # by now
            obstacle = next((each for each in found if not each.cell.exited), None)
            if obstacle and not obstacle.cell.is_outdated:
                yield obstacle, []
                return
    with core.locked_and_traced(traced, analyse):
        obstacle, ended = None, []
        for each in find():
            if not each.cell.exited:
                obstacle = each
                break
            ended.append(each)
        yield obstacle, ended


class Waiter:
    """How a plain cell waits: on the notebook's thread, with a notice."""

    def __init__(self, core: Core) -> None:
        self._core = core

    @contextlib.contextmanager
    def until_clear(
        self,
        find: Find,
        traced: Cell | None,
        analyse: Callable[[], object] | None = None,
        is_own: bool = True,
    ) -> Iterator[list[Obstacle]]:
        """As `Core.locked_and_traced`, once the Python of all that `find` returns has ended.

        If it goes by the waiting cell's own claims, `find` may also be called while earlier ones are stale.
        """
        while True:
            with look(self._core, find, traced, analyse, is_own) as (obstacle, ended):
                if obstacle is None:
                    yield ended
                    return
                sleep = self._prepare_sleep(obstacle, traced)
            with self._core.autocast.paused():
                sleep()

    def wait(self, find: Find, traced: Cell | None = None) -> None:
        with self.until_clear(find, traced, is_own=False):
            pass

    def for_event(self, event: threading.Event, what: str, hint: str) -> None:
        self._core.notice(event, what, hint)

    def _prepare_sleep(self, obstacle: Obstacle, cell: Cell | None) -> Callable[[], object]:
        """Under the lock, so that no wake-up is missed."""
        woken, (other, conflict) = self._core.watch(obstacle.worth_watching()), obstacle
        what = reasons.waiting_for(conflict, other.name)
        hint = advice.hint(
            self._core.notebook.inspector, conflict, cell, other, self._core.live[other.number]
        )
        return lambda: self._core.notice(woken, what, hint)


def here(core: Core) -> Waiter:
    """For the cell that this thread works for."""
    body = task.body if (task := core.caller()) else None
    return body.waits if body and isinstance(body.waits, TaskWaiter) else Waiter(core)


def for_autocast(core: Core, emptied: threading.Event, holder: int | None) -> None:
    began, task = time.monotonic(), core.caller()
    if not emptied.wait(_BRIEF):  # most waits are for one forward pass, and too many to list
        other = core.live.get(holder or 0)
        could_move = (mover := task or other) is not None and advice.could_use_worker(mover)
        here(core).for_event(emptied, *reasons.for_autocast(other.cell.name if other else None, could_move))
    if task:
        task.usage.for_autocast += time.monotonic() - began


class TaskWaiter(Waiter):
    """How a task waits: statement by statement, giving up its share meanwhile."""

    def __init__(self, core: Core, task: Task) -> None:
        """Made on the task's own thread."""
        super().__init__(core)
        assert task.body is not None
        self.waited_for: set[str] = set()  # inputs that are final
        whole = task.cell.parent
        if whole and task.number not in whole.items and (needs := whole.needs):  # it has waited for them all
            self.waited_for = needs.total.reads - needs.doubtful
        self.overwritten: dict[str, object] = {}  # what it replaced in the real namespace, for a retry
        self._dependencies = core.dependencies
        self._task = task
        self._cell = task.cell
        self._body = task.body
        self._thread = threading.get_ident()
        self._revision = 0  # of the trace that its earlier statements waited by
        self._fenced: set[int] = set()  # tasks that its stream already waits for
        self._is_alone = False  # on the GPU

    @classmethod
    def of(cls, task: Task) -> TaskWaiter:
        assert task.body is not None and isinstance(task.body.waits, cls)
        return task.body.waits

    # Before it starts

    def check_after(self) -> None:
        for earlier in self._body.after:
            if earlier.failure is not None:
                with self._core.lock:
                    self._skip(Conflict(Cause.AFTER), earlier.spec.name, earlier.failure)

    def request(self, demand: Demand) -> None:
        """Give up what the task holds, and return once it has this instead."""
        with self._core.lock:
            self._raise_if_ending()
            self._core.tell(Requested(self._task.number, demand))
        self._sleep(self._body.go.acquire)

    def rewind(self) -> None:
        """For another attempt."""
        self._body.step, self._revision = -1, 0
        for name, value in self.overwritten.items():
            store(self._core.namespace, name, value)

    # For inputs

    def await_claims(self, select: Callable[[Claims], Claims]) -> None:
        """Wait now for some of what the whole body claims."""
        cell, wanted = self._cell, Claims()

        def analyse() -> None:
            nonlocal wanted
            assert cell.needs is not None
            wanted = select(cell.needs.total)

        with self.until_clear(lambda: self._obstacles(wanted, set()), cell, analyse) as obstacles:
            assert cell.needs is not None
            # Later cells are free to change what it waits for without having claimed it.
            claimed = [touch for touch in wanted.uses if touch in cell.needs.total.uses]
        if self._body.streams or self._task.foreground:
            self._follow_on_the_gpu(obstacles, wanted)
        for feature in self._core.features:
            feature.before_use(self._task, wanted)
        self._watch(Claims(uses=claimed))

    def whole(self, name: str) -> Claims:
        """A variable with all that it holds, whichever part of it the cell uses."""
        reached = self._core.notebook.inspector.survey(self._dependencies.version(self._cell, name).value)
        return Claims(reads={name}, uses=[Touch(name, reached.everything)])

    def await_whole(self, names: set[str]) -> None:
        """Return once no earlier task can still change these, on the host or on a GPU."""
        if names:
            self.await_claims(lambda _: Claims(names, uses=[self.whole(name).uses[0] for name in names]))
        if fence := self._core.cuda.fence():
            self._core.cuda.wait_for(fence)

    def causes(self, select: Callable[[], dict[str, Claims]]) -> dict[str, set[Cause]]:
        """Without waiting: why each of these claims would have to wait, or could not be met."""
        cell, wanted, found = self._cell, dict[str, Claims](), {}
        with self._core.locked_and_traced(cell, lambda: wanted.update(select())):
            for key, claims in wanted.items():
                obstacles = self._dependencies.obstacles(cell, claims, set(), private=True)
                found[key] = {conflict.cause for other, conflict in obstacles if not other.exited}
                if self._dependencies.failure_in_the_way(cell, claims):
                    found[key].add(Cause.AFTER)
        return found

    def fetch(self, name: str) -> Any:
        cell = self._cell
        if cell.needs and name in cell.needs.doubtful and name not in cell.missed:
            self._body.interrupter.shielded(lambda: self._wait_for_doubtful(name))
        return cell.inputs[name].value

    def _wait_for_doubtful(self, name: str) -> None:
        with self._core.lock:
            self._cell.missed = self._cell.missed | {name}
            self._cell.invalidate()
        for other, _ in self._await_statements(0)[0]:
            if fence := other.fence:  # the statement may be on a stream of its own by now, so the host waits
                self._core.cuda.wait_for(fence)

    # For each statement

    def before_statement(self, index: int, first: int | None = None) -> None:
        """Return once no earlier task is in the way of this statement, or those from `first` up to it."""
        task = self._task
        self._core.cuda.current.catch_up()
        self._body.step = index
        behind, wanted = self._await_statements(index if first is None else first)
        if self._body.meter:
            self._follow_on_the_gpu(behind, wanted)
            if not task.in_worker:
                self._leave_old_streams(wanted)
            if task.spec.hints.readonly and not task.foreground:
                cross_stream.keep_casts_private(wanted)
        if self._cell.claims.evaluates and not (task.foreground or task.in_worker):
            self._body.context.shares_model = True
            sys.modules["torch"].set_autocast_cache_enabled(False)  # for a mode that it has inherited
        self._watch(wanted)

    def _await_statements(self, first: int) -> tuple[list[Obstacle], Claims]:
        """From `first` up to the current one."""
        cell, body, namespace = self._cell, self._body, self._body.namespace
        wanted, publishing, newly_shared = Claims(), set[str](), set[str]()

        def find() -> Iterator[Obstacle]:
            nonlocal first, wanted, publishing, newly_shared
            assert cell.needs is not None
            # A claim is listed only at the first statement to need it, and a new trace may move it.
            first = first if cell.revision == self._revision else 0
            wanted = Claims()
            for step in cell.needs.steps[first : body.step + 1]:
                wanted.absorb(step)
            wanted.pyplot &= cell.claims.pyplot
            publishing = (shared := cell.shared) & wanted.binds
            if namespace is not None and (newly_shared := shared - namespace.shared):
                publishing |= newly_shared & namespace.written().keys()
            return self._obstacles(wanted, publishing)

        with self.until_clear(find, cell) as obstacles:
            assert cell.needs is not None
            if namespace is None:
                publishing = wanted.binds
            elif newly_shared:
                namespace.move_to_globals(newly_shared)
            self._core.budget.replicas.drop_changed(wanted)
            for name in publishing - body.published if self._task.spec.retries else ():
                self.overwritten[name] = self._core.namespace.get(name, ABSENT)
            body.published |= publishing
            self.waited_for |= wanted.reads - cell.needs.doubtful
            self._revision = cell.revision
            backstop.note_files(self._core, cell, wanted)
            if self._task.state is State.QUEUED:
                self._task.begin()
                self._core.changed()
        for feature in self._core.features:
            feature.before_use(self._task, wanted)
        return obstacles, wanted

    def _obstacles(self, wanted: Claims, publishing: set[str]) -> Iterator[Obstacle]:
        self._raise_if_ending()
        if found := self._dependencies.failure_in_the_way(self._cell, wanted):
            blockers.add_need(self._core, self._task, found[0].number, found[1])
            self._skip(found[1], found[0].name, found[0].failure)
        return self._dependencies.obstacles(self._cell, wanted, publishing, private=True)

    def _skip(self, conflict: Conflict, task: str, failure: Failure) -> NoReturn:
        what = f"stopped at line {self._line()}" if self._cell.started else "did not run"
        error = TaskSkipped(f"This task {what}: {reasons.needs_failed(conflict, task, failure)}.")
        self._body.ending = self._body.ending or Ending(State.SKIPPED, error, failure)
        raise Interruption

    def _watch(self, wanted: Claims) -> None:
        if not self._task.foreground:
            self._cell.keep_watch(wanted, self._core.notebook.inspector)

    def _follow_on_the_gpu(self, obstacles: list[Obstacle], wanted: Claims) -> None:
        core, cuda = self._core, self._core.cuda
        for other, conflict in obstacles:
            fence = other.fence
            if fence and other.number not in self._fenced:
                self._fenced.add(other.number)
                cuda.queue_behind(fence)
                self._task.note(f"On the GPU it queued for {reasons.waiting_for(conflict, other.name)}.")
        if wanted.exclusive and not self._is_alone:
            self._is_alone = True
            for finished in core.ends_of(obstacles):
                finished.wait()
            gpu.move_to_default_streams(core, self._task)
        if (wanted.uses or wanted.changes) and (pending := cuda.pending()):
            if name := cross_stream.shared_with_the_gpu(wanted):
                with self.showing(*reasons.for_host_memory(name), self._line()):
                    self._sleep(lambda: list(map(cuda.wait_for, pending)))

    def _leave_old_streams(self, wanted: Claims) -> None:
        if not wanted.changes:
            return
        inputs = {name: each.value for name, each in list(self._cell.inputs.items())}
        own = inputs, dict(self._body.namespace or {})
        if why_not := cross_stream.leave_old_streams(wanted, self._core.namespace, own):
            if self._cell.claims.backward:
                self._task.note(why_not)

    # At its end

    @contextlib.contextmanager
    def variables(self) -> Iterator[dict[str, Any]]:
        """What the task bound, under both locks, once no earlier task's function needs the old values."""
        cell, body, dependencies = self._cell, self._body, self._dependencies
        private = body.namespace.written() if body.namespace is not None else {}
        private.pop(TEMPORARY, None)
        if cell.exported is not None:
            private = {name: value for name, value in private.items() if name in cell.exported}
        with self._core.lock:
            # An import of what a name already held was not claimed, so later cells have not waited for it.
            binds, version = cell.claims.binds, dependencies.version
            private = {k: v for k, v in private.items() if k in binds or version(cell, k).value is not v}
        body.step = len(body.program.statements)

        def find() -> Iterator[Obstacle]:
            names = {name for name in private if not dependencies.is_superseded(cell, name)}
            obstacles = dependencies.obstacles(cell, Claims(), names, private=False) if private else ()
            return (each for each in obstacles if each.conflict.cause is not Cause.ALONE)

        with self.until_clear(find, cell if private else None, analyse=bool):
            real = self._core.namespace
            private |= {name: real.get(name, ABSENT) for name in body.published | cell.extra_binds}
            yield private

    # Sleeping

    @contextlib.contextmanager
    def showing(self, what: str, hint: str = "", line: int | None = None) -> Iterator[None]:
        """A wait for something other than a task."""
        core, task = self._core, self._task
        core.shielded(lambda: core.atomically(lambda: task.begin_wait(what, hint, line)))
        try:
            yield
        finally:
            task.end_wait()

    def for_event(self, event: threading.Event, what: str, hint: str) -> None:
        with self.showing(what, hint, self._line()):
            while not event.wait(_BRIEF):  # in steps, so that a cancellation can land
                pass

    def _prepare_sleep(self, obstacle: Obstacle, cell: Cell | None) -> Callable[[], object]:
        self._raise_if_ending()
        blockers.note_wait(self._core, self._task, obstacle, self._line())
        watched = obstacle.worth_watching()
        if threading.get_ident() == self._thread:
            self._core.tell(Blocked(self._task.number, frozenset(cell.number for cell in watched)))
            until_woken: Callable[[], object] = self._body.go.acquire
        else:  # a thread that the task started: the task itself runs on, and keeps its share
            until_woken = self._core.watch(watched).wait
        return lambda: self._sleep(until_woken)

    def _sleep(self, until_woken: Callable[[], object]) -> None:
        clock, is_own_thread = self._body.clock, threading.get_ident() == self._thread
        if pausing := clock.running and is_own_thread:
            clock.stop()
        self._core.idle()
        if is_own_thread:
            gpu.release_workspaces(self._core, self._task)
        until_woken()
        if pausing:
            clock.start()
        self._task.end_wait()
        self._raise_if_ending()

    def _raise_if_ending(self) -> None:
        if self._body.ending and not self._body.concluded:  # however it ends, it must still wait to publish
            raise Interruption

    def _line(self) -> int | None:
        statements, step = self._body.program.statements, self._body.step
        return statements[min(step, len(statements) - 1)].lineno if statements and step >= 0 else None
