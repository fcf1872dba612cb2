"""The hooks behind `--gpucells`. nbval still collects and judges each cell, but from a concurrent run."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import pytest
from _pytest.skipping import evaluate_skip_marks
from nbval.plugin import IPyNbCell  # type: ignore[import-untyped]

from gpucells.headless.kernels import Kernel
from gpucells.headless.runner import Runner
from gpucells.model.outputs import Message, OutputArea

_INTERRUPT_GRACE = 5.0  # seconds for an interrupted cell to give its traceback, as in nbval


class _Halt(NamedTuple):
    cell: int  # the one that takes the blame
    reason: str


class _RunAll(Runner[OutputArea]):
    """Every cell is queued at once, and each is then awaited in turn.

    A cell's timeout starts once the cells before it have ended, as under plain nbval.
    """

    def __init__(self, kernel: Any, sources: Mapping[int, str], timeout: float) -> None:
        """`kernel` is nbval's RunningKernel, and `sources` are the cells to run, by number."""
        super().__init__()
        self.halt: _Halt | None = None  # why the kernel was stopped early
        self._kernel = Kernel(kernel.km, kernel.kc)
        self._stop_kernel = kernel.stop
        self._timeout = timeout
        # Unlike nbval's, these requests store history, which unnamed tasks and `Out` need.
        # It does not belong in the user's history file.
        self._kernel.execute("get_ipython().history_manager.enabled = False", silent=True)
        for cell, source in sorted(sources.items()):
            self._send(cell, source, OutputArea())

    def finish(self, cell: int) -> list[Message]:
        """Wait until this cell's outputs are final, or the run halts, and return them."""
        area = self._page.areas[self._requests[cell]]
        for each in self._requests:
            if self.halt or (each > cell and not area.displays):  # a later cell may update a display
                break
            self._await(each)
        return area.messages()

    def has_ended(self, cell: int) -> bool:
        return self._has_answered(cell) and not self._tasks_of(cell)

    def close(self) -> None:
        """A kernel with nothing left to do is left to nbval, which collects its coverage."""
        if not (self.halt or all(map(self.has_ended, self._requests))):
            self._stop_kernel()

    def _has_answered(self, cell: int) -> bool:
        return self._kernel.has_answered(self._requests[cell])

    def _tasks_of(self, cell: int) -> list[str]:
        return sorted(run.task.name for run in self.unfinished.values() if run.cell == cell)

    def _await(self, cell: int) -> None:
        if self._until(lambda: self.has_ended(cell), self._timeout):
            return
        alive = self._kernel.is_alive()
        self.halt = _Halt(cell, self._explain_timeout(cell) if alive else self._explain_death())
        try:
            if alive and not self._has_answered(cell):
                self._kernel.interrupt()
                self._until(lambda: self._has_answered(cell), _INTERRUPT_GRACE)
        finally:
            self._stop_kernel()

    def _explain_timeout(self, cell: int) -> str:
        tasks = ", ".join(f"'{name}'" for name in self._tasks_of(cell))
        what = f"waiting for task {tasks}" if tasks and self._has_answered(cell) else "executing cell"
        return f"Timeout of {self._timeout:g} seconds exceeded {what}"

    def _explain_death(self) -> str:
        running = [cell for cell in self._requests if not self._has_answered(cell)][:1]
        cells = sorted({*running, *(run.cell for run in self.unfinished.values())})
        return f"The kernel died. These were under way: {', '.join(f'Cell {cell}' for cell in cells)}"


_RUN = pytest.StashKey[_RunAll | None]()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    if not isinstance(item, IPyNbCell) or item.options["skip"] or not (run := _run_of(item.parent)):
        return (yield)
    outputs = run.finish(item.cell_num)
    if run.halt and run.halt.cell == item.cell_num:
        item.raise_cell_error(run.halt.reason, _traceback(outputs))
    if run.halt and not run.has_ended(item.cell_num):
        pytest.xfail(f"The run ended at Cell {run.halt.cell}: {run.halt.reason}")
    notebook = item.parent
    kernel, notebook.kernel = notebook.kernel, _Replay(outputs)
    try:
        return (yield)
    finally:
        notebook.kernel = kernel


def _run_of(notebook: Any) -> _RunAll | None:
    """Started by the first cell that is tested. A kernel for another language is left to nbval."""
    if _RUN not in notebook.stash:
        notebook.stash[_RUN] = _start(notebook) if notebook.kernel.language == "python" else None
        notebook.addfinalizer(lambda: _close(notebook))
    run: _RunAll | None = notebook.stash[_RUN]
    return run


def _start(notebook: Any) -> _RunAll:
    selected = (item for item in notebook.session.items if item.parent is notebook)
    sources = {
        item.cell_num: item.cell.source
        for item in selected
        if not item.options["skip"] and not evaluate_skip_marks(item)
    }
    return _RunAll(notebook.kernel, sources, notebook.config.option.nbval_cell_timeout)


def _close(notebook: Any) -> None:
    if run := notebook.stash[_RUN]:
        run.close()
    del notebook.stash[_RUN]  # if pytest comes back to this notebook, nbval starts another kernel


def _traceback(outputs: list[Message]) -> str:
    errors = (content for kind, content in outputs if kind == "error")
    return "".join(f"\n{line}" for error in errors for line in error["traceback"])


class _Replay:
    """Stands in for nbval's kernel, and answers its request with the outputs of a cell that has run."""

    _REQUEST = "replayed"

    def __init__(self, outputs: list[Message]) -> None:
        self._messages = iter([*outputs, ("status", {"execution_state": "idle"})])

    def is_alive(self) -> bool:
        return True

    def execute_cell_input(self, source: str, allow_stdin: bool | None = None) -> str:
        return self._REQUEST

    def get_message(self, stream: str, timeout: float | None = None) -> dict[str, Any]:
        kind, content = next(self._messages)
        return {"msg_type": kind, "content": content, "parent_header": {"msg_id": self._REQUEST}}

    def await_reply(self, request: str, timeout: float | None = None) -> None:
        """It has come already."""

    def await_idle(self, request: str, timeout: float | None = None) -> None:
        """It has come already."""
