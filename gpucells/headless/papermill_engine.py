"""`papermill --engine gpucells`. papermill imports this module through an entry point."""

from __future__ import annotations

import os
import signal
from collections import Counter
from pathlib import Path
from typing import Any, TextIO

from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import Engine
from papermill.iorw import LocalHandler, papermill_io
from papermill.log import logger

from gpucells.headless import kernels, notebooks
from gpucells.headless.execution import Execution, Sent, Stop, Watcher, signals_caught
from gpucells.headless.runner import Run
from gpucells.status import text


class GPUCellsEngine(Engine):  # type: ignore[misc]
    @classmethod
    def nb_kernel_name(cls, nb: NotebookNode, name: str | None = None) -> str:
        return name or nb.metadata.get("kernelspec", {}).get("name") or "python3"

    @classmethod
    def nb_language(cls, nb: NotebookNode, language: str | None = None) -> str:
        return language or "python"

    @classmethod
    def execute_managed_notebook(
        cls,
        nb_man: Any,
        kernel_name: str,
        input_path: object = None,
        log_output: bool = False,
        stdout_file: TextIO | None = None,
        stderr_file: TextIO | None = None,
        start_timeout: float = 60,
        execution_timeout: float | None = None,
        **unknown: object,
    ) -> None:
        notebooks.require_python(nb_man.nb, "This notebook")
        if unknown:
            logger.warning("The gpucells engine ignores these options: %s", ", ".join(unknown))
        # Only its way of logging outputs is used.
        stock = PapermillNotebookClient(
            nb_man, log=logger, log_output=log_output, stdout_file=stdout_file, stderr_file=stderr_file
        )
        execution = Execution(nb_man.nb, execution_timeout if (execution_timeout or 0) > 0 else None)
        kernel = kernels.choose(kernel_name, logger.warning)
        launch = kernels.Launch(kernel, Path.cwd(), _location(input_path), start_timeout)
        with signals_caught() as received:
            execution.run(launch, _Bookkeeper(execution, nb_man, stock), received)
            nb_man.save()
        if execution.runs:
            logger.info("%s", text.task_table([run.task for run in execution.runs.values()]))
        # For a failed cell, papermill itself raises, having found it in the notebook.
        if execution.stop is Stop.DEATH:
            raise DeadKernelError("The kernel died.")
        if execution.stop is Stop.TIMEOUT:
            raise TimeoutError(f"No cell or task ended within {execution_timeout} s.")
        if execution.stop is Stop.SIGNAL:
            raise KeyboardInterrupt if received[0] is signal.SIGINT else SystemExit(128 + received[0])


class _Bookkeeper(Watcher):
    """Keeps papermill's record of each cell, in which a cell lasts until its tasks have ended."""

    def __init__(self, execution: Execution, manager: Any, stock: Any) -> None:
        self._execution = execution
        self._manager = manager
        self._stock = stock
        self._open: Counter[int] = Counter()  # for each cell: its request and its unfinished tasks

    def cell_began(self, cell: Sent) -> None:
        self._open[cell.index] += 1
        self._manager.cell_start(self._manager.nb.cells[cell.index], cell.index)

    def cell_ended(self, cell: Sent) -> None:
        self._close(cell.index)

    def task_changed(self, run: Run, before: Run | None) -> None:
        self._open[run.cell] += before is None
        if run.task.state.finished:
            self._close(run.cell)

    def output_added(self, output: NotebookNode) -> None:
        self._stock.log_output_message(output)

    def note(self, sentence: str) -> None:
        logger.info("%s", sentence)

    def tick(self) -> None:
        self._manager.autosave_cell()

    def _close(self, index: int) -> None:
        self._open[index] -= 1
        if not self._open[index]:
            cell = self._manager.nb.cells[index]
            if index in self._execution.failed_cells:
                self._manager.cell_exception(cell, index)
            self._manager.cell_complete(cell, index)


def _location(input_path: object) -> str | None:
    """An absolute path or a URL. None for a notebook from standard input or from memory."""
    if not isinstance(input_path, str) or input_path == "-":
        return None
    handler = papermill_io.get_handler(input_path)
    if not isinstance(handler, LocalHandler):
        return input_path
    # `--cwd` has taken effect by now. Only the handler knows the folder that the path starts from.
    handler.cwd(start := handler.cwd(None))
    return os.path.abspath(os.path.join(start or "", input_path))
