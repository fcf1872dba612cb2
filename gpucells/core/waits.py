"""A task's waits: for earlier tasks, statement by statement, and for room."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NoReturn

from gpucells.analysis.rewrite import TEMPORARY
from gpucells.core import gpu, handover, reasons
from gpucells.core.cells import Obstacle
from gpucells.core.failures import Failure
from gpucells.core.lineage import subject_of
from gpucells.core.state import Shared
from gpucells.core.task import Ending, Task
from gpucells.cuda.context import Fence
from gpucells.execute.namespace import ABSENT
from gpucells.gil import openmp
from gpucells.model.claims import Cause, Claims, Conflict, Touch
from gpucells.model.errors import Interruption, TaskSkipped
from gpucells.model.snapshots import State
from gpucells.scheduler.messages import Blocked, Demand, Requested


class Waits:
    def __init__(self, shared: Shared, task: Task) -> None:
        """Made on the task's own thread."""
        assert task.body is not None
        self.waited_for: set[str] = set()  # inputs that are final
        whole = task.cell.parent
        if whole and task.number not in whole.items and (needs := whole.needs):  # it has waited for them all
            self.waited_for = needs.total.reads - needs.doubtful
        self._shared = shared
        self._dependencies = shared.dependencies
        self._task = task
        self._cell = task.cell
        self._body = task.body
        self._thread = threading.get_ident()
        self._is_alone = False  # on the GPU
        self._unimported: set[str] = set()

    def check_after(self) -> None:
        for earlier in self._body.after:
            if earlier.failure is not None:
                with self._shared.lock:
                    self._skip(Conflict(Cause.AFTER), earlier.spec.name, earlier.failure)

    def request(self, demand: Demand) -> None:
        """Give up what the task holds, and return once it has this instead."""
        with self._shared.lock:
            if not self._body.ending:
                self._shared.tell(Requested(self._task.number, demand))
                self._sleep(self._body.go.acquire)
            if self._body.ending:
                raise Interruption

    def await_claims(self, select: Callable[[Claims], Claims]) -> None:
        """Wait now for some of what the whole body claims."""
        cell = self._cell
        with self._shared.lock:
            while True:
                self._refresh()
                assert cell.needs is not None
                wanted = select(cell.needs.total)
                obstacles = self._obstacles(wanted, set())
                if not self.block_on(obstacles):
                    break
            # Later cells are free to change what it waits for without having claimed it.
            claimed = [touch for touch in wanted.uses if touch in cell.needs.total.uses]
        if self._body.streams or self._task.foreground:
            self._follow_on_the_gpu(obstacles, wanted)
        self._watch(Claims(uses=claimed))

    def _watch(self, wanted: Claims) -> None:
        if not self._task.foreground:
            self._cell.keep_watch(wanted, self._shared.notebook.inspector)

    def whole(self, name: str) -> Claims:
        """A variable with all that it holds, whichever part of it the cell uses."""
        reached = self._shared.notebook.inspector.survey(self._dependencies.version(self._cell, name).value)
        return Claims(reads={name}, uses=[Touch(name, reached.everything)])

    def await_whole(self, names: set[str]) -> None:
        """Return once no earlier task can still change these, on the host or on a GPU."""
        if names:
            self.await_claims(lambda _: Claims(names, uses=[self.whole(name).uses[0] for name in names]))
        if fence := self._shared.cuda.fence():
            self._shared.cuda.wait_for(fence)

    def before_statement(self, index: int, first: int | None = None) -> None:
        """Return once no earlier task is in the way of this statement, or those from `first` up to it."""
        task = self._task
        self._shared.cuda.current.catch_up()
        with self._shared.lock:
            self._body.step = index
            behind, wanted = self._await_claims_of(index if first is None else first)
            if task.state is State.QUEUED:
                task.begin()
                self._shared.changed()
        if self._body.meter:
            self._follow_on_the_gpu(behind, wanted)
            if not task.in_worker:
                self._leave_old_streams(wanted)
            if task.spec.hints.readonly and not task.foreground:
                handover.keep_casts_private(wanted)
        self._watch(wanted)

    def _refresh(self) -> None:
        if self._body.ending:
            raise Interruption
        self._dependencies.refresh(self._cell)
        assert self._cell.footprint is not None
        before, self._unimported = self._unimported, self._cell.footprint.unimported
        if before - self._unimported:  # its claims may have shrunk
            self._shared.nudge(self._cell.number)

    def _obstacles(self, wanted: Claims, publishing: set[str]) -> list[Obstacle]:
        if found := self._dependencies.failure_in_the_way(self._cell, wanted):
            self._add_need(found[0].number, found[1])
            self._skip(found[1], found[0].name, found[0].failure)
        return self._dependencies.obstacles(self._cell, wanted, publishing, private=True)

    def _await_claims_of(self, first: int) -> tuple[list[Obstacle], Claims]:
        """Wait for the claims of the statements from `first` up to the current one."""
        cell, body = self._cell, self._body
        while True:
            self._refresh()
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
            obstacles = self._obstacles(wanted, publishing)
            if not self.block_on(obstacles):
                break
        if body.namespace is None:
            publishing = wanted.binds
        elif newly_shared:
            body.namespace.share(newly_shared)
        self._shared.budget.replicas.drop_changed(wanted)
        for name in publishing - body.published if self._task.spec.retries else ():
            body.overwritten[name] = self._dependencies.namespace.get(name, ABSENT)
        body.published |= publishing
        self.waited_for |= wanted.reads - cell.needs.doubtful
        body.revision = cell.revision
        return obstacles, wanted

    def block_on(self, obstacles: list[Obstacle]) -> bool:
        """Sleep until something may have changed. Return False if nothing was in the way."""
        obstacle = next((each for each in obstacles if not each.cell.exited), None)
        if obstacle is None:
            return False
        conflict = obstacle.conflict
        what = reasons.waiting_for(conflict, obstacle.cell.name)
        self._task.begin_wait(what, reasons.hint(conflict), self._line())
        self._add_need(obstacle.cell.order, conflict)
        watched = obstacle.worth_watching()
        if threading.get_ident() == self._thread:
            self._shared.tell(Blocked(self._task.number, frozenset(cell.number for cell in watched)))
            self._sleep(self._body.go.acquire)
        else:  # a thread that the task started: the task itself runs on, and keeps its share
            self._sleep(self._shared.watch(watched).wait)
        return True

    def _add_need(self, run: int, conflict: Conflict) -> None:
        """For what could not be foreseen at submit. An item's needs are its map's."""
        if run != self._cell.order:
            self._shared.live[self._cell.order].add_need(run, subject_of(conflict))

    def _sleep(self, until_woken: Callable[[], object]) -> None:
        clock = self._body.clock
        pausing = clock.running and threading.get_ident() == self._thread
        if pausing:
            clock.stop()
        self._shared.lock.release()
        try:
            openmp.dismiss_team()
            if threading.get_ident() == self._thread:
                gpu.release_workspaces(self._shared, self._task)
            until_woken()
        finally:
            self._shared.lock.acquire()
        if pausing:
            clock.start()
        self._task.end_wait()

    def _follow_on_the_gpu(self, obstacles: list[Obstacle], wanted: Claims) -> None:
        cuda, body = self._shared.cuda, self._body
        for other, conflict in obstacles:
            fence = other.fence
            if fence and other.number not in body.fenced:
                body.fenced.add(other.number)
                cuda.queue_behind(fence)
                self._task.note(f"On the GPU it queued for {reasons.waiting_for(conflict, other.name)}.")
        if wanted.exclusive and not self._is_alone:
            self._is_alone = True
            for finished in self._shared.ends_of(obstacles):
                finished.wait()
            gpu.move_to_default_streams(self._shared, self._task)
        if (wanted.uses or wanted.changes) and (pending := cuda.pending()):
            if name := handover.shared_with_the_gpu(wanted):
                self._await_gpu(name, pending)

    def _await_gpu(self, variable: str, fences: list[Fence]) -> None:
        with self._shared.lock:
            self._task.begin_wait(*reasons.for_host_memory(variable), self._line())
            self._sleep(lambda: list(map(self._shared.cuda.wait_for, fences)))

    def _leave_old_streams(self, wanted: Claims) -> None:
        if not wanted.changes:
            return
        inputs = {name: each.value for name, each in list(self._cell.inputs.items())}
        own = inputs, dict(self._body.namespace or {})
        if why_not := handover.leave_old_streams(wanted, self._dependencies.namespace, own):
            if self._cell.claims.backward:
                self._task.note(why_not)

    def _line(self) -> int | None:
        statements, step = self._body.program.statements, self._body.step
        return statements[step].lineno if 0 <= step < len(statements) else None

    def fetch(self, name: str) -> Any:
        cell = self._cell
        if cell.needs and name in cell.needs.doubtful and name not in cell.missed:
            self._body.interrupter.shielded(lambda: self._wait_for_doubtful(name))
        return cell.inputs[name].value

    def _wait_for_doubtful(self, name: str) -> None:
        with self._shared.lock:
            self._cell.missed.add(name)
            self._cell.needs = None
            behind, _ = self._await_claims_of(0)
        for other, _ in behind:  # the statement may be on a stream of its own by now, so the host waits
            if fence := other.fence:
                self._shared.cuda.wait_for(fence)

    def _skip(self, conflict: Conflict, task: str, failure: Failure) -> NoReturn:
        statements, step = self._body.program.statements, self._body.step
        what = f"stopped at line {statements[step].lineno}" if self._cell.started else "did not run"
        error = TaskSkipped(f"This task {what}: {reasons.needs_failed(conflict, task, failure)}.")
        self._body.ending = self._body.ending or Ending(State.SKIPPED, error, failure)
        raise Interruption

    def variables(self) -> dict[str, Any]:
        """What the task bound, once no earlier task's function needs the old values. Expects the lock."""
        cell, body, real = self._cell, self._body, self._dependencies.namespace
        private = body.namespace.written() if body.namespace is not None else {}
        private.pop(TEMPORARY, None)
        if cell.exported is not None:
            private = {name: value for name, value in private.items() if name in cell.exported}
        # An import of what a name already held was not claimed, so later cells have not waited for it.
        binds, version = cell.claims.binds, self._dependencies.version
        private = {k: v for k, v in private.items() if k in binds or version(cell, k).value is not v}
        body.step = len(body.program.statements)
        while private:
            self._dependencies.refresh(cell)
            names = {name for name in private if not self._dependencies.is_superseded(cell, name)}
            obstacles = self._dependencies.obstacles(cell, Claims(), names, private=False)
            if not self.block_on([o for o in obstacles if o.conflict.cause is not Cause.ALONE]):
                break
        return private | {name: real.get(name, ABSENT) for name in body.published | cell.extra_binds}
