"""Sends cells to a kernel, and follows them, their tasks and their output."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic

from gpucells.headless.kernels import Kernel
from gpucells.model.outputs import Area, Page
from gpucells.model.overview import Pause
from gpucells.model.snapshots import State, TaskInfo, Transfer


@dataclass(frozen=True, slots=True)
class Run:
    """What a runner knows of a task. `jupyter/reports.py` sends it from the kernel."""

    cell: int
    task: TaskInfo
    pauses: tuple[Pause, ...]

    @classmethod
    def from_report(cls, cell: int, report: dict[str, Any]) -> Run:
        fields = report["task"]
        task = fields | {
            "state": State(fields["state"]),
            "transfers": tuple(Transfer(**each) for each in fields["transfers"]),
            "progress": fields["progress"] and tuple(fields["progress"]),
        }
        return cls(cell, TaskInfo(**task), tuple(Pause(*each) for each in report["pauses"]))


class Runner(Generic[Area]):
    """A subclass supplies the kernel, and decides when to send a cell and when to stop."""

    _kernel: Kernel

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.unfinished: dict[str, Run] = {}
        self._requests: dict[int, str] = {}  # by the number of the cell
        self._page: Page[Area] = Page()

    def _send(self, cell: int, source: str, area: Area, blocking: bool = False) -> str:
        # Without an id, a task with the same source as an earlier one would count as its rerun.
        request = self._kernel.execute(source, gpucells=not blocking, cellId=str(cell))
        self._requests[cell], self._page.areas[request] = request, area
        return request

    def _until(self, done: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Return False if the time runs out or the kernel dies first."""
        end = time.monotonic() + seconds
        while not done() and time.monotonic() < end and self._receive():
            pass
        return done()

    def _receive(self) -> bool:
        return self._kernel.receive(self._handle)

    def _handle(self, message: dict[str, Any]) -> None:
        if not self._requests:
            return
        if message["msg_type"] == "gpucells_report":
            for report in message["content"]["runs"]:
                cell = int(report["cell_id"] or next(reversed(self._requests)))
                self._record(report["key"], Run.from_report(cell, report))
        else:
            self._file(message["parent_header"].get("msg_id"), message)

    def _file(self, request: str, message: dict[str, Any]) -> None:
        self._page.file(request, message["msg_type"], message["content"])

    def _record(self, key: str, run: Run) -> None:
        self.runs[key] = self.unfinished[key] = run
        if run.task.state.finished:
            del self.unfinished[key]
