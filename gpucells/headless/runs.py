"""What a runner knows of a task. `jupyter/reports.py` sends it from the kernel."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from gpucells.model.overview import Pause
from gpucells.model.snapshots import State, TaskInfo, Transfer

REPORT = "gpucells_report"  # the type of the messages


@dataclass(frozen=True, slots=True)
class Run:
    cell: int  # its index in the notebook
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

    @property
    def went_wrong(self) -> bool:
        return self.task.state.finished and self.task.state is not State.DONE

    def ended(self, state: State, error: str) -> Run:
        """For a task whose end the kernel will never report."""
        task = dataclasses.replace(
            self.task, state=state, error=error, waiting_for=None, ended_at=time.time()
        )
        return dataclasses.replace(self, task=task)
