"""A plain cell that runs while tasks are unfinished: it waits once, before it starts."""

from __future__ import annotations

import ast
import builtins
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpucells.core import backstop, handover, reasons
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.state import Shared
from gpucells.cuda.context import Fence
from gpucells.execute.namespace import ABSENT, store
from gpucells.gil import openmp
from gpucells.model.errors import DeviceLost, HiddenChange, TaskFailed


class PlainCell:
    def __init__(self, shared: Shared, statements: Sequence[ast.stmt], as_written: bool = False) -> None:
        """Statements that run `as_written` cannot fetch a name later, so they wait for all they may read."""
        self._as_written = as_written
        self._shared = shared
        self._dependencies = shared.dependencies
        self._aside: set[str] = set()
        self.held: list[object] = []
        self._leave_turns: Callable[[], object] = bool
        with shared.lock:
            self._cell = Cell(
                self._dependencies.next_number(), "", statements, displayed={len(statements) - 1}
            )
            shared.plain_cells[self._cell.number] = self._cell
        if as_written:
            self._cell.missed = {
                node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)
            }

    def begin(self) -> set[str]:
        """Wait, and return the names that the cell must read through `fetch`, and `forget` on deleting."""
        with self._turn():
            cell, dependencies = self._cell, self._dependencies
            assert cell.needs is not None
            cell.started = True
            self._shared.budget.replicas.drop_changed(cell.claims)
            running = [other.claims for other in dependencies.open.values() if not other.exited]
            doubtful = cell.needs.doubtful - cell.needs.total.reads
            # Whether the cell binds a name shows in nothing but its being there afterwards.
            # One that can read any name has waited for every task, and must find them all.
            for name in () if cell.claims.any_name else cell.needs.total.binds - cell.needs.total.reads:
                contested = any(
                    name in claims.binds for claims in running
                ) or dependencies.failed_runs.may_bind(name)
                if (contested or name in doubtful) and not any(name in claims.globals for claims in running):
                    dependencies.aside[name] = dependencies.namespace.pop(name, ABSENT)
                    self._aside.add(name)
            through_gate = (doubtful | cell.needs.deleted) & self._aside
        if directory := self._shared.remote.directory:
            directory.prepare(cell.needs.total)
        if self._shared.live:
            cell.keep_watch(cell.needs.total, self._shared.notebook.inspector)
            self._leave_turns = self._shared.turn_taking.join()
        return set() if self._as_written else through_gate

    @property
    def cell(self) -> Cell:
        return self._cell

    @property
    def libraries(self) -> set[str]:
        return self._cell.claims.libraries

    def forget(self, name: str) -> None:
        """The cell has bound this name, and is about to delete it or has just done so."""
        with self._shared.lock:
            if name in self._aside:
                self._aside.remove(name)
                del self._dependencies.aside[name]
                self._dependencies.mark_set(name, self._cell.number)

    def fetch(self, name: str) -> Any:
        """A name that the cell may or may not have bound by now."""
        namespace = self._dependencies.namespace
        if name in self._aside and name not in namespace:
            self._cell.missed.add(name)
            self._cell.needs = None
            with self._turn():
                self._aside.remove(name)
                store(namespace, name, self._dependencies.aside.pop(name))
        value = namespace.get(name, vars(builtins).get(name, ABSENT))
        if value is ABSENT:
            raise NameError(f"name {name!r} is not defined", name=name)
        return value

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Hold the lock at a moment when no task is in the way."""
        shared, cell = self._shared, self._cell
        while True:
            with shared.lock:
                obstacles = self._obstacles()
                obstacle = next((each for each in obstacles if not each.cell.exited), None)
                if obstacle is None:
                    fences = [fence for other, _ in obstacles if (fence := other.fence)]
                    is_first, is_alone = not cell.started, len(obstacles) == len(shared.unfinished)
                    yield
                    break
                woken = shared.watch(obstacle.worth_watching())
            conflict = obstacle.conflict
            shared.notice(woken, reasons.waiting_for(conflict, obstacle.cell.name), reasons.hint(conflict))
            cell.needs = None  # the objects may be other ones by now
        if shared.cuda.started:
            if is_first and is_alone:
                shared.cuda.current.use_default()
            elif is_first:
                shared.cuda.current.use_common()
            with contextlib.suppress(DeviceLost):  # the cell's own GPU work will say so
                self._follow_on_the_gpu(obstacles, fences)

    def _follow_on_the_gpu(self, obstacles: list[Obstacle], fences: list[Fence]) -> None:
        shared, cuda, claims = self._shared, self._shared.cuda, self._cell.claims
        for fence in fences:
            cuda.queue_behind(fence)
        for finished in shared.ends_of(obstacles) if claims.exclusive else ():
            shared.notice(finished, f"the GPU, which this cell needs to itself: {claims.exclusive}", "")
        if claims.uses and (here := cuda.fence()) and not cuda.has_passed(here):
            if name := handover.shared_with_the_gpu(claims):
                passed = threading.Event()
                shared.helpers.run(lambda: _after(shared, here, passed.set))
                shared.notice(passed, *reasons.for_host_memory(name))
        handover.leave_old_streams(claims, self._dependencies.namespace, ())

    def _obstacles(self) -> list[Obstacle]:
        cell, dependencies = self._cell, self._dependencies
        dependencies.refresh(cell)
        assert cell.needs is not None
        # A name that it also reads for certain stays in the namespace, so no fetch will report a miss.
        while read := (cell.needs.doubtful & cell.needs.total.reads) - cell.missed:
            cell.missed |= read
            cell.sketched = True
            dependencies.refresh(cell)
        wanted = cell.needs.total
        wanted.pyplot &= cell.claims.pyplot
        if found := dependencies.failure_in_the_way(cell, wanted):
            failed, conflict = found
            if failed.failure.seen_at is None:
                failed.failure.seen_at = cell.number
            raise TaskFailed(
                f"This cell {'stopped' if cell.started else 'did not run'}: "
                f"{reasons.needs_failed(conflict, failed.name, failed.failure)}.\n"
                "Run that task again, or run this cell again to use what the task left."
            )
        return dependencies.obstacles(cell, wanted, wanted.binds, private=False)

    def settle_names(self) -> None:
        """Keep what the cell has bound, and put back the rest."""
        dependencies = self._dependencies
        with self._shared.lock:
            for name in self._aside:
                value = dependencies.aside.pop(name)
                if name in dependencies.namespace:
                    dependencies.mark_set(name, self._cell.number)
                else:
                    store(dependencies.namespace, name, value)
            self._aside = set()

    def check(self) -> None:
        """Once the cell has run: raise if something that it shares with a task was changed unseen."""
        if failure := backstop.check(self._shared, self._cell)[0]:
            raise HiddenChange(failure)

    def end(self) -> None:
        shared, cell = self._shared, self._cell
        self._leave_turns()
        self.settle_names()
        with shared.lock:
            del shared.plain_cells[cell.number]
            shared.sweep()
            others_running = bool(shared.unfinished)
        if others_running:
            openmp.dismiss_team()
        # A running task's stream could reuse memory that this cell's queued work has yet to read.
        # A task that is submitted later cannot: it starts behind that work.
        held = [cell.claims, self.held] if cell.claims.uses or self.held else None
        if held and others_running:
            with contextlib.suppress(DeviceLost):
                if fence := shared.cuda.fence():
                    shared.helpers.run(lambda: _after(shared, fence, held.clear))
        cell.let_go()


def _after(shared: Shared, fence: Fence, action: Callable[[], object]) -> None:
    try:
        with contextlib.suppress(DeviceLost):
            shared.cuda.wait_for(fence)
    finally:
        action()
