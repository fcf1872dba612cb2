"""Runs a notebook as Run All does in JupyterLab: one cell after another, while their tasks go on."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbformat import NotebookNode

from gpucells.headless import kernels
from gpucells.headless.notebooks import tags
from gpucells.headless.outputs import CellArea, Widgets
from gpucells.headless.runner import Run, Runner
from gpucells.model.errors import BadRequest
from gpucells.model.snapshots import State

_GRACE = 3.0  # seconds for stopped cells and tasks to unwind. CI services kill after about ten


class Stop(enum.StrEnum):
    """Why a run ended early, other than by a failure."""

    SIGNAL = "the run was stopped"
    DEATH = "the kernel died"
    TIMEOUT = "the run timed out"


@dataclass(slots=True)
class Sent:
    """A cell that has gone to the kernel. Times are seconds since the epoch."""

    index: int
    may_fail: bool
    began: float
    ended: float | None = None  # its tasks may go on
    error: str | None = None


class Watcher:
    """Is told how the run goes."""

    def cell_began(self, cell: Sent) -> None: ...

    def cell_ended(self, cell: Sent) -> None: ...

    def task_changed(self, run: Run, before: Run | None) -> None: ...

    def output_added(self, output: NotebookNode) -> None: ...

    def note(self, sentence: str) -> None: ...

    def tick(self) -> None:
        """Called several times a second."""


@contextlib.contextmanager
def signals_caught() -> Iterator[list[signal.Signals]]:
    """Gather Ctrl-C and its kin in a list, so that they cannot land between two steps of saving.

    One that is being ignored, as under nohup, stays so.
    """
    received: list[signal.Signals] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    before = signal.signal(number, lambda number, _: received.append(signal.Signals(number)))
                    stack.callback(signal.signal, number, before)
        yield received


class _StopError(Exception):
    def __init__(self, why: Stop) -> None:
        self.why = why


class Execution(Runner[CellArea]):
    """Fills the notebook in place, so that it holds the outputs so far however the run ends."""

    def __init__(self, notebook: NotebookNode, patience: float | None = None) -> None:
        """`patience` is how many seconds may pass in which no cell or task ends."""
        super().__init__()
        self.notebook = notebook
        self.to_run = [index for index, cell in enumerate(notebook.cells) if _is_to_run(cell)]
        self.cells: dict[int, Sent] = {}
        self.stop: Stop | None = None
        self._patience = patience or math.inf
        self._deadline = math.inf
        self._failed: set[int] = set()

    @property
    def failed_cells(self) -> list[int]:
        """Those that failed, or whose task did not succeed, without the tag that allows it."""
        return sorted(self._failed)

    def run(self, launch: kernels.Launch, watcher: Watcher, signals: Sequence[signal.Signals]) -> None:
        """It stops once `signals` has grown."""
        self._watcher, self._signals, self._signals_heeded = watcher, signals, 0
        with kernels.started(launch) as self._kernel:
            self._widgets = Widgets(self.notebook, self._kernel.client)
            try:
                self._greet(launch.start_seconds)
                self._run_cells()
            except _StopError as stop:
                self.stop = stop.why
                self._unwind()
            finally:
                self._widgets.finish()
                for area in self._page.areas.values():
                    area.finish()
            if self.stop:
                self._give_up(self.stop)

    def _greet(self, seconds: float) -> None:
        """Ask until the answer comes on both channels: output is lost until iopub has connected."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            request = self._kernel.client.kernel_info()
            if self._until(functools.partial(self._kernel.has_answered, request), 1):
                self.notebook.metadata.language_info = self._kernel.replies[request]["language_info"]
                return
        raise BadRequest(f"the kernel did not answer within {seconds:g} s.")

    def _run_cells(self) -> None:
        self._advance()
        for index in self.to_run:
            if self._failed:
                break
            self._run_cell(index)
        if self._failed and self.unfinished:
            self._watcher.note("No more cells will start. Waiting for the tasks; Ctrl-C cancels them.")
        self._until(lambda: not self.unfinished)
        self._answer(self._kernel.execute("", silent=True))  # which flushes the streams

    def _run_cell(self, index: int) -> None:
        cell = self.notebook.cells[index]
        sent = self.cells[index] = Sent(index, "raises-exception" in tags(cell), time.time())
        self._watcher.cell_began(sent)
        # Output that belongs to no cell, as from C code, goes to the latest so that it is not lost.
        area = self._page.default = CellArea(cell, self._watcher.output_added)
        # A task that may fail blocks, so that its failure is seen and does not skip the cells after it.
        request = self._send(index, cell.source.replace("\r\n", "\n"), area, blocking=sent.may_fail)
        self._conclude(sent, self._answer(request))

    def _conclude(self, sent: Sent, reply: dict[str, Any]) -> None:
        sent.ended = time.time()
        if reply["status"] != "ok":
            first_line = str(reply.get("evalue", "")).strip().partition("\n")[0]
            sent.error = ": ".join(filter(None, [reply.get("ename"), first_line])) or reply["status"]
            self._blame(sent.index)
        self._advance()
        self._watcher.cell_ended(sent)

    def _blame(self, index: int) -> None:
        if self.stop or not self.cells[index].may_fail:
            self._failed.add(index)

    def _advance(self) -> None:
        if not self.stop:
            self._deadline = time.monotonic() + self._patience

    def _unwind(self) -> None:
        """Let the cell and the tasks run their `finally` blocks. Another signal cuts that short."""
        if self.stop is Stop.DEATH or not self.cells:
            return
        self._watcher.note("Stopping.")
        self._deadline = time.monotonic() + _GRACE
        with contextlib.suppress(_StopError):
            index, request = next(reversed(self._requests.items()))
            if (cell := self.cells[index]).ended is None:
                self._kernel.interrupt()
                self._conclude(cell, self._answer(request))
            if self.unfinished:
                self._kernel.execute("%gpucancel --all", silent=True)
                self._until(lambda: not self.unfinished)
            self._answer(self._kernel.execute("", silent=True))

    def _give_up(self, why: Stop) -> None:
        """Whatever has not ended by now never will. Its cell says why."""
        state = State.FAILED if why is Stop.DEATH else State.CANCELLED
        cut_short = {run.cell for run in self.unfinished.values()}
        for key, run in sorted(self.unfinished.items()):
            task = replace(run.task, state=state, error=why.value, waiting_for=None, ended_at=time.time())
            self._record(key, replace(run, task=task))
        for cell in self.cells.values():
            if cell.ended is None:
                cut_short.add(cell.index)
                self._conclude(cell, {"status": why.value})
        name = "DeadKernelError" if why is Stop.DEATH else "Interrupted"
        text = f"{why.capitalize()} before this cell had finished."
        for index in cut_short:
            error = NotebookNode(output_type="error", ename=name, evalue=text, traceback=[f"{name}: {text}"])
            self.notebook.cells[index].outputs.append(error)

    # Listening to the kernel

    def _answer(self, request: str) -> dict[str, Any]:
        self._until(lambda: self._kernel.has_answered(request))
        return self._kernel.replies.pop(request)

    def _receive(self) -> bool:
        if len(self._signals) > self._signals_heeded:
            self._signals_heeded += 1
            raise _StopError(Stop.SIGNAL)
        if time.monotonic() > self._deadline:
            raise _StopError(Stop.TIMEOUT)
        if not super()._receive():
            raise _StopError(Stop.DEATH)
        self._watcher.tick()
        return True

    def _file(self, request: str, message: dict[str, Any]) -> None:
        kind, content = message["msg_type"], message["content"]
        if kind == "execute_input" and request in self._page.areas:
            self._page.areas[request].cell.execution_count = content["execution_count"]
        elif self._widgets.take(request, message):
            self._page.update(kind, content)
        else:
            super()._file(request, message)

    def _record(self, key: str, run: Run) -> None:
        before = self.runs.get(key)
        super()._record(key, run)
        if run.task.state.finished:
            self._advance()
            if run.task.state is not State.DONE:
                self._blame(run.cell)
        self._watcher.task_changed(run, before)


def _is_to_run(cell: NotebookNode) -> bool:
    return cell.cell_type == "code" and bool(cell.source.strip()) and "skip-execution" not in tags(cell)
