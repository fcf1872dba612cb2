"""The hooks behind `--gpucells`. nbval still collects and judges each cell, but from a concurrent run."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest
from _pytest.skipping import evaluate_skip_marks
from nbval.plugin import IPyNbCell  # type: ignore[import-untyped]

from gpucells.headless.nbval_outputs import Message
from gpucells.headless.nbval_run import NotebookRun

_RUN = pytest.StashKey[NotebookRun | None]()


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


def _run_of(notebook: Any) -> NotebookRun | None:
    """Started by the first cell that is tested. A kernel for another language is left to nbval."""
    if _RUN not in notebook.stash:
        notebook.stash[_RUN] = _start(notebook) if notebook.kernel.language == "python" else None
        notebook.addfinalizer(lambda: _close(notebook))
    run: NotebookRun | None = notebook.stash[_RUN]
    return run


def _start(notebook: Any) -> NotebookRun:
    selected = (item for item in notebook.session.items if item.parent is notebook)
    sources = {
        item.cell_num: item.cell.source
        for item in selected
        if not item.options["skip"] and not evaluate_skip_marks(item)
    }
    return NotebookRun(notebook.kernel, sources, notebook.config.option.nbval_cell_timeout)


def _close(notebook: Any) -> None:
    if run := notebook.stash[_RUN]:
        run.close()
    del notebook.stash[_RUN]  # if pytest comes back to this notebook, nbval starts another kernel


def _traceback(outputs: list[Message]) -> str:
    errors = (each["content"] for each in outputs if each["msg_type"] == "error")
    return "".join(f"\n{line}" for error in errors for line in error["traceback"])


class _Replay:
    """Stands in for nbval's kernel, and answers its request with the outputs of a cell that has run."""

    _REQUEST = "replayed"

    def __init__(self, outputs: list[Message]) -> None:
        idle = {"msg_type": "status", "content": {"execution_state": "idle"}}
        self._messages = iter([*outputs, idle])

    def is_alive(self) -> bool:
        return True

    def execute_cell_input(self, source: str, allow_stdin: bool | None = None) -> str:
        return self._REQUEST

    def get_message(self, stream: str, timeout: float | None = None) -> Message:
        return next(self._messages) | {"parent_header": {"msg_id": self._REQUEST}}

    def await_reply(self, request: str, timeout: float | None = None) -> None:
        """It has come already."""

    def await_idle(self, request: str, timeout: float | None = None) -> None:
        """It has come already."""
