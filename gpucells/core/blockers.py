"""Finds all that is in a task's way, for `%gpuwhy`. A wait itself goes by the first conflict only.

Every function expects the core's lock to be held.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from gpucells.core import advice, reasons
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.dependencies import NEAREST
from gpucells.core.lineage import subject_of
from gpucells.core.state import Core
from gpucells.core.task import Blocker, Task
from gpucells.model.claims import Cause, Claims, Conflict
from gpucells.model.faults import survive

MOST_BLOCKERS = 100  # of one task
_IN_A_LONG_QUEUE = 4  # earlier tasks that are looked at, where there are more than NEAREST
# Of several conflicts with one task over one variable or file, the first says it all.
_OVER_DATA = {Cause.SETS, Cause.CHANGES, Cause.USES, Cause.WRITES_FILE, Cause.READS_FILE, Cause.MAY_MAKE_FILE}


def at_submit(core: Core, task: Task, before_starting: dict[Cell, Conflict]) -> None:
    assert task.body is not None
    task.body.on_exit.append(lambda: _at_exit(task))
    for other, conflict in itertools.islice(before_starting.items(), NEAREST):
        if conflict.cause is not Cause.SETS:
            _add(core, task, other, conflict, None)
    earlier = core.dependencies.open
    _foresee(
        core, task, (each for each in reversed(earlier.values()) if each is not task.cell), len(earlier) - 1
    )


def note_wait(core: Core, task: Task, obstacle: Obstacle, line: int | None) -> None:
    other, conflict = obstacle
    survive("list what is in a task's way", lambda: _at_wait(core, task, obstacle, line))
    hint = advice.hint(core.notebook.inspector, conflict, task.cell, other, task)
    task.begin_wait(reasons.waiting_for(conflict, other.name), hint, line)
    add_need(core, task, other.order, conflict)


def add_need(core: Core, task: Task, run: int, conflict: Conflict) -> None:
    """For what could not be foreseen at submit. An item's needs are its map's."""
    if run != task.cell.order:
        core.live[task.cell.order].add_need(run, subject_of(conflict))


def _at_wait(core: Core, task: Task, obstacle: Obstacle, line: int | None) -> None:
    """Its claims may have grown since submit. What is in an item's way is in its map's."""
    whole = core.live[task.cell.order]
    what = reasons.waiting_for(obstacle.conflict, obstacle.cell.name)
    if any(wait.what == what for wait in task.waits[-2:]) and obstacle.conflict.cause is not Cause.SETS:
        return  # woken to look again, perhaps with a wait for room in between
    if whole is task:
        if not task.waits:  # those that have ended by its first wait never held it up
            task.blockers = {key: each for key, each in task.blockers.items() if not each.cell.exited}
        earlier = core.dependencies.earlier(task.cell)
        _foresee(core, task, reversed(earlier), len(earlier))
    _add(core, whole, obstacle.cell, obstacle.conflict, line, task.cell)


def _at_exit(task: Task) -> None:
    """Its inputs are about to go, and it has shown whether it draws."""
    assert task.body is not None
    has_waited = bool(task.waits or task.item_waits)
    if has_waited or task.usage.in_turns or task.usage.for_autocast:
        task.could_use_worker = advice.could_use_worker(task)
    drawn = {use.library for use in (task.body.context.generators or {}).values() if use.inherited}
    task.blockers = {
        key: each
        for key, each in task.blockers.items()
        if has_waited
        and (each.conflict.cause is not Cause.RANDOM or each.conflict.subject in drawn or task.body.ending)
    }


def _foresee(core: Core, task: Task, newest_first: Iterable[Cell], count: int) -> None:
    most = NEAREST if count <= NEAREST else _IN_A_LONG_QUEUE
    task.has_more_blockers |= count > most
    for other in itertools.islice(newest_first, most):
        for line, conflict in () if other.exited else _conflicts(core, task.cell, other):
            _add(core, task, other, conflict, line)
    for feature in core.features if count <= most else ():  # they go through the whole queue
        for line, (other, conflict) in feature.blockers(task):
            _add(core, task, other, conflict, line)


def _conflicts(core: Core, cell: Cell, other: Cell) -> Iterator[tuple[int, Conflict]]:
    assert cell.needs is not None
    between, shared = core.dependencies.between, cell.shared
    if any(between(cell, cell.needs.total, shared, other, private=True)):
        for statement, step in zip(cell.statements, cell.needs.steps, strict=False):
            for conflict in between(cell, step, shared & step.binds, other, private=True):
                if conflict.cause is not Cause.PYPLOT or cell.claims.pyplot:
                    yield statement.lineno, conflict
    if last := (cell.claims.binds - shared) & other.claims.globals:  # which it publishes at its end
        for conflict in between(cell, Claims(), last, other, private=False):
            yield cell.statements[-1].lineno, conflict


def _add(
    core: Core, task: Task, other: Cell, conflict: Conflict, line: int | None, waiter: Cell | None = None
) -> None:
    key = other.order, None if conflict.cause in _OVER_DATA else conflict.cause, conflict.subject
    if key in task.blockers:
        return
    if len(task.blockers) >= MOST_BLOCKERS:
        task.has_more_blockers = True
        return
    hint = advice.for_data(core.notebook.inspector, conflict, waiter or task.cell, other)
    task.blockers[key] = Blocker(other, conflict, line, hint, advice.lifted_in_worker(conflict, task.cell))
