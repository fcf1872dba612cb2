"""Progress: a line for each event, which suits a log, and on a terminal a live line below them."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from typing import TextIO

from nbformat import NotebookNode

from gpucells.headless.execution import Execution, Sent, Watcher
from gpucells.headless.runner import Run
from gpucells.model.snapshots import State
from gpucells.status import text

_ERASE_LINE = "\r\x1b[K"
_REDRAW = 0.2  # seconds
_HEARTBEAT = 60.0  # seconds of silence in a log; CI services end jobs that print nothing
_MOST_NAMED = 5
_NOTICE = "gpucells: "


def cell_title(cell: NotebookNode) -> str:
    line: str = cell.source.strip().splitlines()[0]
    return line if len(line) <= 60 else line[:57] + "..."


class Progress(Watcher):
    def __init__(self, execution: Execution, stream: TextIO) -> None:
        self._execution = execution
        self._stream = stream
        self._live = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._began = self._written = time.monotonic()

    def cell_began(self, cell: Sent) -> None:
        self.note(f"{self._position()}: {cell_title(self._execution.notebook.cells[cell.index])}")

    def cell_ended(self, cell: Sent) -> None:
        if cell.error:
            self.note(f"{self._position()} failed{', as its tag allows' * cell.may_fail}: {cell.error}")

    def task_changed(self, run: Run, before: Run | None) -> None:
        task = run.task
        if task.state.finished:
            ran = "" if (seconds := text.elapsed(task)) is None else f" after {text.duration(seconds)}"
            self.note(f"task {task.name}: {task.state}{ran}" + (f": {task.error}" if task.error else ""))
        elif task.state is State.RUNNING and task.attempts != (before.task.attempts if before else 0):
            self.note(f"task {text.status_line(task)}")

    def output_added(self, output: NotebookNode) -> None:
        """A log should show that a task resumed, also when the outputs go to a notebook."""
        for line in output.text.splitlines() if output.get("name") == "stderr" else ():
            if line.startswith(_NOTICE):
                self.note(line.removeprefix(_NOTICE))

    def note(self, sentence: str) -> None:
        self.close()
        self._write(self._stamped(sentence) + "\n")

    def tick(self) -> None:
        silence = time.monotonic() - self._written
        if self._live and silence > _REDRAW:
            self._write(_ERASE_LINE + self._stamped(self._now())[: shutil.get_terminal_size().columns - 1])
        elif silence > _HEARTBEAT:
            self.note(self._now())

    def close(self) -> None:
        if self._live:
            self._write(_ERASE_LINE)

    def _position(self) -> str:
        return f"cell {len(self._execution.cells)}/{len(self._execution.to_run)}"

    def _now(self) -> str:
        cells = self._execution.cells
        if not cells:
            return "starting the kernel"
        parts = [f"in {self._position()}"] if next(reversed(cells.values())).ended is None else []
        tasks = [run.task for run in self._execution.unfinished.values()]
        tasks.sort(key=lambda task: (task.state is State.QUEUED, task.submitted_at))
        for task in tasks[:_MOST_NAMED]:
            state = text.progress_bar(*task.progress) if task.progress else task.state
            parts.append(
                f"{task.name} waits for {task.waiting_for}" if task.waiting_for else f"{task.name} {state}"
            )
        if len(tasks) > _MOST_NAMED:
            parts.append(f"{len(tasks) - _MOST_NAMED} more")
        return "; ".join(parts)

    def _stamped(self, sentence: str) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        return f"[{minutes:02}:{seconds:02}] {sentence}"

    def _write(self, characters: str) -> None:
        self._written = time.monotonic()
        with contextlib.suppress(OSError):  # a closed pipe or terminal must not cost the results
            self._stream.write(characters)
            self._stream.flush()
