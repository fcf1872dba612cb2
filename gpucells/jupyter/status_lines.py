"""Status lines: displays that are emptied at the end, so that nothing of them is saved.

Nothing can empty one that was saved before then, or whose kernel has died. So each says when it was true,
and has metadata by which the JupyterLab extension leaves it out of a save, and replaces it at a restart.
"""

from __future__ import annotations

import functools
import html
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from gpucells.core import reasons
from gpucells.core.task import Task
from gpucells.jupyter.client import Request, send
from gpucells.jupyter.deferred_frees import wait_awake
from gpucells.jupyter.features import FullRuntime
from gpucells.jupyter.output.task_output import TaskOutput
from gpucells.model import forks
from gpucells.model.faults import start_thread, survive
from gpucells.status import text

NOTICE_AFTER = 1.0  # seconds that a plain cell waits before it says so
_GATHER = 0.05  # changes within this time become one update
_JOB = "update a status line"
_STYLE = "color: var(--jp-content-font-color2, gray); font-family: var(--jp-code-font-family, monospace)"


def clock_time() -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z")


class Line:
    def __init__(self, shell: Any, request: Request, subject: str) -> None:
        """`subject` is what has not finished for as long as the line is there."""
        self._subject = subject
        self._shell = shell
        self._request = request
        self._transient = {"display_id": uuid.uuid4().hex}
        self._shown: str | None = None

    def show(self, line: str, anew: bool = False, badged: bool = False) -> None:
        """The JupyterLab extension hides a `badged` line where its badge says the same."""
        if line != self._shown or anew:
            if anew and self._shown is not None:
                self.empty()
                self._transient = {"display_id": uuid.uuid4().hex}
            marked = ' class="gpucells-status"' if badged else ""
            dated = f"{line} (as of {clock_time()})"
            markup = f'<div{marked} style="{_STYLE}">{html.escape(dated)}</div>'
            kind = "display_data" if self._shown is None else "update_display_data"
            self._shown = line  # first, so that it is emptied even if Stop lands in the sending
            self._send(kind, {"text/plain": dated, "text/html": markup})

    def empty(self) -> None:
        if self._shown is not None:
            self._send("update_display_data", {})
            self._shown = None

    def _send(self, kind: str, data: dict[str, str]) -> None:
        metadata = {"gpucells": {"unfinished": self._subject}} if data else {}
        content = {"data": data, "metadata": metadata, "transient": self._transient}
        send(self._shell, self._request, kind, content)


def wait_with_notice(shell: Any, event: threading.Event, what: str, hint: str | None = None) -> None:
    if wait_awake(event, NOTICE_AFTER):
        return
    request, notice = Request.current(shell), "W" + text.waiting_line(what, hint)[1:]
    line = Line(shell, request, "this cell")
    try:
        if request.shows_status:
            line.show(notice)
        elif not request.message:
            print(notice, file=sys.stderr)
        while not wait_awake(event, 1):  # in steps, since Stop cannot break a lock wait on Windows
            pass
    finally:
        line.empty()


class StatusLines:
    """Keeps the lines of unfinished tasks current, from a thread that lives only while there are some."""

    def __init__(self, shell: Any, runtime: FullRuntime) -> None:
        self._shell = shell
        self._runtime = runtime
        self._lines: dict[Task, tuple[Line, TaskOutput]] = {}
        self._earlier: set[Task] = set()  # those whose line is below a later run of their cell
        self._lock = forks.lock()
        self._changed = threading.Event()
        self._watching = False
        self._offer = "", 0.0
        self.on_add: Callable[[Task, TaskOutput], None] = lambda task, output: None
        runtime.core.observers.append(self.wake)

    def wake(self) -> None:
        if not self._changed.is_set():
            self._changed.set()

    def add(self, task: Task, output: TaskOutput) -> None:
        self.on_add(task, output)
        line = Line(self._shell, output.request, reasons.label(task.spec.name))
        line.show(self._status(task), badged=True)
        with self._lock:
            self._take_over(task, output)
            self._lines[task] = line, output
            if not self._watching:
                self._watching = survive(_JOB, lambda: start_thread("gpucells status", self._watch))

    def _take_over(self, task: Task, output: TaskOutput) -> None:
        """Running a cell again has wiped the lines of its earlier runs, which go on."""
        for earlier in [each for each in self._lines if each.cell_id == task.cell_id] if task.cell_id else ():
            line, place = self._lines[earlier]
            if place.header != output.header:
                line.empty()
                subject = f"an earlier run of {reasons.label(earlier.spec.name)}"
                self._lines[earlier] = Line(self._shell, output.request, subject), output
                self._earlier.add(earlier)

    def _status(self, task: Task) -> str:
        status = text.status_line(self._runtime.snapshot(task, with_why=False))
        if task in self._earlier:
            return f"An earlier run of this cell goes on, and %gpudash can cancel it. {status}"
        return status

    def offer(self, message: str, seconds: float) -> None:
        """Add a message to every line for a while. Safe in a signal handler."""
        self._offer = message, time.monotonic() + seconds

    def _watch(self) -> None:
        while True:
            self._changed.wait(0.25)
            time.sleep(_GATHER)
            self._changed.clear()
            began = time.monotonic()
            survive(_JOB, self.clear_finished)
            with self._lock:
                lines = list(self._lines.items())
                if not lines:
                    self._watching = False
                    return
            # After `clear_output(wait=True)`, a new display would wipe the cell too soon.
            cleared = {output for _, (_, output) in lines if output.cleared}
            for output in cleared:
                output.cleared = None
            for task, (line, output) in lines:
                survive(_JOB, functools.partial(self._update, task, line, output in cleared))
            time.sleep((time.monotonic() - began) * 10)  # a long queue must not crowd out the tasks

    def _update(self, task: Task, line: Line, anew: bool) -> None:
        message, until = self._offer
        status = self._status(task)
        with self._lock:
            if task in self._lines and self._lines[task][0] is line and not task.state.finished:
                offering = time.monotonic() < until
                line.show(f"{status}. {message}" if offering else status, anew, badged=not offering)

    def clear_finished(self) -> None:
        with self._lock:
            for task in [task for task in self._lines if task.state.finished]:
                self._earlier.discard(task)
                self._lines.pop(task)[0].empty()
