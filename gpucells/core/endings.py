"""How a task comes to end badly."""

from __future__ import annotations

import traceback

from gpucells.core.failures import Failure
from gpucells.core.state import Shared
from gpucells.core.task import Ending, Task
from gpucells.cuda.memory import holders, readings
from gpucells.model.errors import DeviceLost, TaskCancelled, WorkerDied, describe
from gpucells.model.snapshots import State
from gpucells.model.spec import CPU


def cancellation(task: Task, newest: int) -> Ending:
    """The user knows of it already, so it affects only the cells that are there now."""
    error = TaskCancelled("This task was cancelled.")
    return Ending(State.CANCELLED, error, Failure(task.spec.name, "was cancelled", seen_at=newest))


def note_error(shared: Shared, task: Task, error: BaseException) -> None:
    body = task.body
    assert body is not None
    if body.meter and task.slot and task.device != CPU and readings.is_out_of_memory(error):
        _add_holders(shared, task, error)
    with shared.lock:
        if body.ending and (isinstance(error, KeyboardInterrupt) or body.ending.state is not State.CANCELLED):
            return
        if isinstance(error, KeyboardInterrupt) and task.foreground:
            body.ending = cancellation(task, shared.dependencies.newest)
            return
        frames = traceback.walk_tb(error.__traceback__)
        line = next((n for frame, n in frames if frame.f_code.co_filename == body.program.filename), None)
        line = getattr(type(error), "_cell_line", line)  # a worker's error has no frames
        if isinstance(error, WorkerDied) and 0 <= body.step < len(body.program.statements):
            line = body.program.statements[body.step].lineno
        what = f"failed{f' at line {line}' if line else ''} ({describe(error)})"
        body.ending = Ending(State.FAILED, error, Failure(task.spec.name, what))


def _add_holders(shared: Shared, task: Task, error: BaseException) -> None:
    try:
        report = holders.explain_out_of_memory(shared, task, error)
    except Exception:  # as when another thread changes what is being walked; the error matters more
        return
    task.notes.append(report)
    error.args = (f"{error}\n\n{report}",)


def lose_device(shared: Shared, task: Task, error: DeviceLost) -> None:
    body = task.body
    assert body is not None
    with shared.lock:
        own, body.final = body.ending, True
        if own and own.state is State.FAILED and not isinstance(own.error, DeviceLost):
            vars(own.error).setdefault("__notes__", []).append(str(error))
            own.failure.what += f". {str(error).removesuffix('.')}"
        elif not own:
            note_error(shared, task, error)
        for other in list(shared.unfinished.values()):
            if other is not task and other.default_gpu is not None:
                shared.stop(other, other.failing(DeviceLost(str(error))))
