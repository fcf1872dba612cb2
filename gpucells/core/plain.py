"""A plain cell that runs while tasks are unfinished: it waits once, before it starts."""

from __future__ import annotations

import ast
import builtins
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpucells.core import backstop, cross_stream, reasons, risks
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.state import Core
from gpucells.core.waits import Waiter
from gpucells.cuda.context import Fence
from gpucells.execute.namespace import ABSENT, store
from gpucells.model.errors import DeviceLost, HiddenChange, TaskFailed
from gpucells.model.spec import Hints


class PlainCell:
    def __init__(
        self, core: Core, statements: Sequence[ast.stmt], as_written: bool = False, hints: Hints | None = None
    ) -> None:
        """Statements that run `as_written` cannot fetch a name later, so they wait for all they may read."""
        self.held: list[object] = []
        self._as_written = as_written
        self._core = core
        self._dependencies = core.dependencies
        self._aside: set[str] = set()
        self._in_the_way: list[Obstacle] = []  # while it waits: every conflict
        self._overtaken: set[int] = set()  # the tasks that the user has told it not to wait for
        self._cleanup = contextlib.ExitStack()
        with core.lock:
            self.cell = Cell(
                self._dependencies.next_number(), "", statements, {len(statements) - 1}, hints or Hints()
            )
            core.plain_cells[self.cell.number] = self.cell
        if as_written:
            self.cell.missed = {node.id for node in _names(statements)}

    def resume_after(self, task: Cell) -> bool:
        """For a statement that is part-way, and has just submitted this task. Return whether to `begin`."""
        core, cell, dependencies = self._core, self.cell, self._dependencies
        core.trace_new(cell)
        # The trace starts from the top, so it takes what the statement sets to be new, and no task's.
        used, exposed = _used_names(cell.statements)
        if rebound := cell.claims.binds & (used | cell.claims.globals):
            uses = ast.parse("\n".join(f"f'{{{name}}}'" for name in sorted(rebound))).body
            cell.hints = Hints(writes=tuple(sorted(rebound & (exposed | cell.claims.globals))))
            cell.statements, cell.displayed, cell.needs = [*uses, *cell.statements], (), None
            core.trace_new(cell)
        with core.lock:  # the earlier tasks were compared with it when they were submitted
            assert cell.needs is not None
            has_failed = dependencies.failure_in_the_way(cell, cell.needs.total) is not None
            return (
                has_failed or dependencies.may_bind(cell.claims.binds) or dependencies.conflicts(cell, task)
            )

    def begin(self) -> set[str]:
        """Wait, and return the names that the cell must read through `fetch`, and `forget` on deleting."""
        core, cell, dependencies = self._core, self.cell, self._dependencies
        with self._when_clear():
            assert cell.needs is not None
            cell.started = True
            core.budget.replicas.drop_changed(cell.claims)
            if not self._overtaken:
                backstop.note_files(core, cell, cell.needs.total)
            running = [other.claims for other in dependencies.open.values() if not other.exited]
            doubtful = cell.needs.doubtful - cell.needs.total.reads
            # Whether the cell binds a name shows in nothing but its being there afterwards.
            # One that can read any name has waited for every task, and must find them all.
            for name in () if cell.claims.any_name else cell.needs.total.binds - cell.needs.total.reads:
                contested = any(name in each.binds for each in running) or dependencies.failed_runs.may_bind(
                    name
                )
                if (contested or name in doubtful) and not any(name in each.globals for each in running):
                    dependencies.aside[name] = core.namespace.pop(name, ABSENT)
                    self._aside.add(name)
            through_gate = (doubtful | cell.needs.deleted) & self._aside
        for feature in core.features:
            feature.before_statement(None, [cell.needs.total])
        if core.live:
            if not self._overtaken:  # or it would fail both cells for the very change that was accepted
                cell.keep_watch(cell.needs.total, core.notebook.inspector)
            for feature in core.features:
                feature.plain_cell(self._cleanup)
        return set() if self._as_written else through_gate

    def risks(self) -> list[str]:
        """Of `run_now`. There are none to take unless the cell waits, and could do without."""
        with self._core.lock:
            found = [each for each in self._in_the_way if not each.cell.exited]
        if not all(risks.can_be_taken(conflict) for _, conflict in found):
            return []
        found.sort(key=lambda each: not risks.disturbs(each.conflict))
        return list(dict.fromkeys(risks.describe(conflict, other.name) for other, conflict in found))

    def run_now(self) -> None:
        """From any thread: stop waiting for the tasks that are in the way."""
        with self._core.lock:
            for number in {other.number for other, _ in self._in_the_way} if self.risks() else ():
                self._overtaken.add(number)
                self._core.nudge(number)

    def forget(self, name: str) -> None:
        """The cell has bound this name, and is about to delete it or has just done so."""
        with self._core.lock:
            if name in self._aside:
                self._aside.remove(name)
                del self._dependencies.aside[name]
                self._dependencies.mark_set(name, self.cell.number)

    def fetch(self, name: str) -> Any:
        """A name that the cell may or may not have bound by now."""
        namespace = self._core.namespace
        if name in self._aside and name not in namespace:
            self._miss({name})
            with self._when_clear():
                self._aside.remove(name)
                store(namespace, name, self._dependencies.aside.pop(name))
        return look_up(namespace, name)

    def _miss(self, names: set[str]) -> None:
        self.cell.missed = self.cell.missed | names
        self.cell.invalidate()

    @contextlib.contextmanager
    def _when_clear(self) -> Iterator[None]:
        """Hold the lock at a moment when no task is in the way."""
        core, cell = self._core, self.cell
        with Waiter(core).until_clear(self._obstacles, cell, self._miss_certain_reads) as obstacles:
            fences = [fence for other, _ in obstacles if (fence := other.fence)]
            is_first, is_alone = not cell.started, len(obstacles) == len(core.unfinished)
            overtaken = self._overtake()
            yield
        if overtaken:
            print(
                f"gpucells: This cell did not wait for {' or '.join(overtaken)}, so the results may differ "
                "from top to bottom.",
                file=sys.stderr,
            )
        if core.cuda.started:
            if is_first and is_alone:
                core.cuda.current.use_default()
            elif is_first:
                core.cuda.current.use_common()
            with contextlib.suppress(DeviceLost):  # the cell's own GPU work will say so
                self._follow_on_the_gpu(obstacles, fences)

    def _overtake(self) -> list[str]:
        """Under the lock, as the cell goes ahead. Return the tasks that are still in its way."""
        found, self._in_the_way = self._in_the_way, []
        for other, conflict in found:
            if risks.disturbs(conflict):
                other.is_disturbed = True
                self._core.live[other.number].note(
                    f"A later cell was told to run now: {risks.describe(conflict, other.name)}.".replace(
                        "this cell", "that cell"
                    )
                )
        return list(dict.fromkeys(reasons.label(other.name) for other, _ in found))

    def _miss_certain_reads(self) -> None:
        """A name that it also reads for certain stays in the namespace, so no fetch will report a miss."""
        assert self.cell.needs is not None
        if read := (self.cell.needs.doubtful & self.cell.needs.total.reads) - self.cell.missed:
            self._miss(read)

    def _obstacles(self) -> list[Obstacle]:
        cell, dependencies = self.cell, self._dependencies
        assert cell.needs is not None
        wanted = cell.needs.total
        wanted.pyplot &= cell.claims.pyplot
        if found := dependencies.failure_in_the_way(cell, wanted):
            failed, conflict = found
            if failed.failure.seen_at is None:
                failed.failure.seen_at = cell.number
            self._core.postmortems.reported = failed.failure
            raise TaskFailed(
                f"This cell {'stopped' if cell.started else 'did not run'}: "
                f"{reasons.needs_failed(conflict, failed.name, failed.failure)}.\n"
                "Run that task again, or run this cell again to use what the task left."
            )
        obstacles = list(dependencies.obstacles(cell, wanted, wanted.binds, private=False))
        self._in_the_way = [
            Obstacle(other, each)
            for other, _ in obstacles
            if not other.exited
            for conflict in dependencies.between(cell, wanted, wanted.binds, other, private=False)
            for each in risks.with_its_effects(conflict, wanted)
        ]
        if all(risks.can_be_taken(conflict) for _, conflict in self._in_the_way):
            obstacles = [
                each for each in obstacles if each.cell.exited or each.cell.number not in self._overtaken
            ]
        if not all(other.exited for other, _ in obstacles):
            cell.invalidate()  # the objects may be other ones after the wait
        return obstacles

    def _follow_on_the_gpu(self, obstacles: list[Obstacle], fences: list[Fence]) -> None:
        core, cuda, claims = self._core, self._core.cuda, self.cell.claims
        for fence in fences:
            cuda.queue_behind(fence)
        for finished in core.ends_of(obstacles) if claims.exclusive else ():
            core.notice(finished, f"the GPU, which this cell needs to itself: {claims.exclusive}", "")
        if claims.uses and (here := cuda.fence()) and not cuda.has_passed(here):
            if name := cross_stream.shared_with_the_gpu(claims):
                passed = threading.Event()
                core.helpers.run(lambda: _after(core, here, passed.set))
                core.notice(passed, *reasons.for_host_memory(name))
        cross_stream.leave_old_streams(claims, core.namespace, ())

    def settle_names(self) -> None:
        """Keep what the cell has bound, and put back the rest."""
        namespace, dependencies = self._core.namespace, self._dependencies
        with self._core.lock:
            for name in self._aside:
                value = dependencies.aside.pop(name)
                if name in namespace:
                    dependencies.mark_set(name, self.cell.number)
                else:
                    store(namespace, name, value)
            self._aside = set()

    def check(self) -> None:
        """Once the cell has run: raise if something that it shares with a task was changed unseen."""
        if failure := backstop.check(self._core, self.cell)[0]:
            raise HiddenChange(failure)

    def end(self) -> None:
        core, cell = self._core, self.cell
        self._cleanup.close()
        self.settle_names()
        with core.lock:
            del core.plain_cells[cell.number]
            self._in_the_way = []
            for number in self._overtaken & core.live.keys():  # it may have changed what their traces rest on
                core.live[number].cell.invalidate()
            core.sweep()
            others_running = bool(core.unfinished)
        if others_running:
            core.idle()
        # A running task's stream could reuse memory that this cell's queued work has yet to read.
        # A task that is submitted later cannot: it starts behind that work.
        held = [cell.claims, self.held] if cell.claims.uses or self.held else None
        if held and others_running:
            with contextlib.suppress(DeviceLost):
                if fence := core.cuda.fence():
                    core.helpers.run(lambda: _after(core, fence, held.clear))
        cell.let_go()


def look_up(namespace: dict[str, Any], name: str) -> Any:
    value = namespace.get(name, vars(builtins).get(name, ABSENT))
    if value is ABSENT:
        raise NameError(f"name {name!r} is not defined", name=name)
    return value


def _names(statements: Sequence[ast.stmt]) -> Iterator[ast.Name]:
    return (node for each in statements for node in ast.walk(each) if isinstance(node, ast.Name))


def _used_names(statements: Sequence[ast.stmt]) -> tuple[set[str], set[str]]:
    """Those that must exist, and those of them whose objects do more than go into a text or a submit."""
    harmless, updated = set[ast.AST](), set[ast.AST]()
    for node in (node for each in statements for node in ast.walk(each)):
        match node:
            case ast.JoinedStr() | ast.Call(ast.Attribute(attr="run_cell_magic")):
                harmless.update(ast.walk(node))
            case ast.AugAssign(target):
                updated.add(target)
    used = [node for node in _names(statements) if node in updated or not isinstance(node.ctx, ast.Store)]
    return {node.id for node in used}, {node.id for node in used if node not in harmless}


def _after(core: Core, fence: Fence, action: Callable[[], object]) -> None:
    try:
        with contextlib.suppress(DeviceLost):
            core.cuda.wait_for(fence)
    finally:
        action()
