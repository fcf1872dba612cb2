"""CUDA graphs beside other cells: what their captures and replays need to know about tasks."""

from __future__ import annotations

import threading
from typing import Any

from gpucells.core import reasons
from gpucells.core.cells import Cell
from gpucells.core.state import Core
from gpucells.cuda import replays, side_streams
from gpucells.cuda.captures import Cells
from gpucells.model import forks
from gpucells.model.claims import Cause, Conflict
from gpucells.model.context import TaskContext

_CAPTURING = (".graph", ".capture_begin", ".make_graphed_callables")


def allow(core: Core, torch: Any) -> None:
    cuda = core.cuda

    def tasks_run() -> bool:
        return bool(core.live) and not forks.in_child()

    def may_draw() -> bool:
        """If not, its captures need not wait for an earlier task's random numbers."""
        cells = [task.cell] if (task := core.caller()) else list(core.plain_cells.values())
        is_in_sight = cuda.graph_trees.are_in_use() or any(map(_shows_a_capture, cells))
        return not (is_in_sight and tasks_run()) or any("torch" in cell.claims.draws for cell in cells)

    def await_generators() -> Any:
        """Inside a capture the cell must not wait for an earlier task, which may have one to make."""
        core.autocast.before_holding()
        return core.own_cuda_state(may_draw())

    def await_capture(ended: threading.Event, holder: TaskContext | None) -> None:
        other = core.live.get(holder.number) if holder else None
        who = reasons.label(other.cell.name) if other else "another cell"
        what = f"{who} to finish capturing a CUDA graph, which cells do one at a time"
        body = task.body if (task := core.caller()) else None
        wait = getattr(body and body.waits, "for_event", core.notice)
        with core.autocast.paused():
            wait(ended, what, "")

    def await_readers() -> None:
        """For a call that the plain cell did not show, and so has not waited for before it began."""
        if tasks_run() and threading.current_thread() is threading.main_thread() and not core.caller():
            conflict = Conflict(Cause.COMPILED_OUTPUT)
            for task in core.unfinished_tasks():
                if not core.atomically(lambda: task.cell.claims.may_use_gpu, task.cell):  # noqa: B023
                    continue
                what = reasons.waiting_for(conflict, task.cell.name)
                with core.autocast.paused():
                    core.notice(task.finished, what, reasons.hint(conflict))

    def note_capture(graph: Any, stream: Any) -> None:
        replays.note_capture(graph, stream.device_index, side_streams.lease_of(stream), may_draw())

    side_streams.deal(torch, core.patches, tasks_run, cuda.current.of_this_cell)
    replays.guard(core.patches, tasks_run, may_draw, lambda: core.own_cuda_state(True))
    cuda.graph_trees.tasks_run, cuda.graph_trees.before_capturing = tasks_run, await_generators
    cuda.graph_trees.before_plain_call = await_readers
    cells = Cells(tasks_run, await_generators, await_capture, cuda.current.await_own_streams, note_capture)
    cuda.captures.guard(core.patches, cells, core.autocast)


def _shows_a_capture(cell: Cell) -> bool:
    """Code that hides one may hide its draws too."""
    calls = cell.needs.calls if cell.needs else ()
    return any(name.startswith("torch.") and name.endswith(_CAPTURING) for name, _ in calls)
