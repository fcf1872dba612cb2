"""How a task comes to end badly."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import TypeVar

from gpucells.core import reasons
from gpucells.core.failures import Failure
from gpucells.core.state import Core
from gpucells.core.task import Body, Ending, Task
from gpucells.cuda.memory import holders, holdings, readings
from gpucells.cuda.memory.meters import Meter
from gpucells.model.errors import DeviceLost, TaskCancelled, WorkerDied, describe
from gpucells.model.faults import internal_error, survive
from gpucells.model.snapshots import State
from gpucells.model.spec import CPU

T = TypeVar("T")


def cancellation(task: Task, newest: int | None) -> Ending:
    """The user knows of it already, so it affects only the cells that are there now."""
    failure = Failure(task.spec.name, "was cancelled", seen_at=newest, is_cancellation=True)
    return Ending(State.CANCELLED, TaskCancelled("This task was cancelled."), failure)


def replace(core: Core, earlier: Task, task: Task) -> None:
    """As with a failed task that is run again, the user may not know which others are skipped for it."""
    ending = cancellation(earlier, None)
    ending.failure.superseded, earlier.rerun_at = True, earlier.rerun_at or task.number - 1
    core.stop(earlier, ending)


def note_error(core: Core, task: Task, error: BaseException) -> None:
    body = task.body
    assert body is not None
    if body.meter and task.slot and task.device != CPU and readings.is_out_of_memory(error):
        _add_holders(core, task, body.meter, error)
    _end_with(core, task, body, error)
    # Also of one that was stopped from outside, as by its timeout: that shows where it was.
    if (ending := body.ending) and ending.state is State.FAILED and ending.postmortem is None:
        survive("keep a failure for %debug", lambda: core.postmortems.take(task, ending, error))


def _end_with(core: Core, task: Task, body: Body, error: BaseException) -> None:
    with core.lock:
        if body.ending and (isinstance(error, KeyboardInterrupt) or body.ending.state is not State.CANCELLED):
            return
        if isinstance(error, KeyboardInterrupt) and task.foreground:
            body.ending = cancellation(task, core.dependencies.newest)
            return
        frames = traceback.walk_tb(error.__traceback__)
        line = next((n for frame, n in frames if frame.f_code.co_filename == body.program.filename), None)
        line = getattr(type(error), "_cell_line", line)  # a worker's error has no frames
        if isinstance(error, WorkerDied) and 0 <= body.step < len(body.program.statements):
            line = body.program.statements[body.step].lineno
        what = f"failed{f' at line {line}' if line else ''} ({describe(error)})"
        body.ending = Ending(State.FAILED, error, Failure(task.spec.name, what))


def _add_holders(core: Core, task: Task, meter: Meter, error: BaseException) -> None:
    device = holders.short_of_memory(error, task.device)
    with core.lock:
        others = [
            holders.OtherTask(reasons.label(other.cell.name), other.body.meter, bool(other.current_wait))
            for other in core.live.values()
            if other is not task and other.body and other.body.meter
        ]
    try:
        variables = holdings.of_variables(core.namespace)
        in_workers = core.backend.bytes_on(device), core.backend.copies_on(device)
        state = holders.DeviceState(device, core.placement.total(device), others, variables, *in_workers)
        report, needed = holders.explain_out_of_memory(error, task.number, meter, state, core.budget)
    except Exception:  # as when another thread changes what is being walked; the error matters more
        return
    if needed <= state.total:  # otherwise the next run will be of other code
        task.usage.needed = max(task.usage.needed, needed)
    task.notes.append(report)
    error.args = (f"{error}\n\n{report}",)


def run_or_fail(core: Core, task: Task, step: Callable[[], T]) -> T | None:
    """Take a step after the task has reported. An error fails it, and it goes on to its end."""
    body = task.body
    assert body is not None
    try:
        return step()
    except BaseException as fault:
        error = internal_error("hand over this task's results", fault)
    with core.lock:
        if body.ending:
            task.note(str(error))
        else:
            body.ending = task.failing(error)
            show_error(body)
            if task.cell.exited:
                record_failure(core, task)
    return None


def show_error(body: Body) -> None:
    if ending := body.ending:
        survive("show a task's error", lambda: body.context.output.show_error(ending.error))


def record_failure(core: Core, task: Task) -> None:
    """Under the lock, so that later cells do not run on what it left unfinished."""
    assert task.body is not None and task.body.ending is not None
    ending, dependencies = task.body.ending, core.dependencies
    task.failure, task.error = ending.failure, describe(ending.error)
    ending.failure.superseded |= ending.state is State.FAILED and task.rerun_at is not None
    core.postmortems.add(task)
    if task.cell.parent is None:
        dependencies.failed_runs.add(task.cell, ending.failure, dependencies.newest, task.rerun_at)


def lose_device(core: Core, task: Task, error: DeviceLost) -> None:
    body = task.body
    assert body is not None
    with core.lock:
        own, body.final = body.ending, True
        if own and own.state is State.FAILED and not isinstance(own.error, DeviceLost):
            vars(own.error).setdefault("__notes__", []).append(str(error))
            own.failure.what += f". {str(error).removesuffix('.')}"
        elif not own:
            note_error(core, task, error)
        for other in list(core.unfinished.values()):
            if other is not task and other.default_gpu is not None:
                core.stop(other, other.failing(DeviceLost(str(error))))
