"""A task that has just been given a thread gives it back, if it would only wait with it."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from gpucells.core import blockers, waits
from gpucells.core.cells import Obstacle
from gpucells.core.state import Core
from gpucells.core.task import Body, Task


def defer(core: Core, task: Task, body: Body) -> bool:
    """Return whether it did. The scheduler then launches the task again later."""
    cell = task.cell
    if cell.parent:
        return False
    with core.lock:
        if not core.dependencies.has_earlier(cell) or any(each.failure for each in body.after):
            return False
        is_short_of_threads = core.scheduler.is_short_of_threads(task.number)
    find = functools.partial(_obstacles, core, task, body)
    if is_short_of_threads:
        with waits.look(core, lambda: find(whole=True), cell, None, is_own=True) as (obstacle, _):
            if not body.ending and (obstacle or any(feature.may_wait(task) for feature in core.features)):
                core.defer(task, [])
                return True
    with waits.look(core, lambda: find(whole=False), cell, None, is_own=True) as (obstacle, _):
        if obstacle:
            blockers.note_wait(core, task, obstacle, cell.statements[0].lineno if cell.statements else None)
            core.defer(task, obstacle.worth_watching())
    return obstacle is not None


def _obstacles(core: Core, task: Task, body: Body, whole: bool) -> Iterable[Obstacle]:
    """To the whole cell or its first statement. None if it is to end at once, which takes the thread."""
    cell, dependencies = task.cell, core.dependencies
    assert cell.needs is not None
    wanted = cell.needs.total if whole else cell.needs.steps[0]
    wanted.pyplot &= cell.claims.pyplot
    if body.ending or dependencies.failure_in_the_way(cell, wanted):
        return ()
    found = dependencies.obstacles(cell, wanted, cell.shared & wanted.binds, private=True)
    runs_as_written = not (task.spec.cache or task.spec.fans_out)  # else it may need only its inputs
    return (each for each in found if whole or runs_as_written or each.conflict.needs_result)
