"""What `gpucells run` prints at the end."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator

from nbformat import NotebookNode

from gpucells.headless.execution import Execution
from gpucells.headless.run.progress import cell_title
from gpucells.status import text

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def summary(execution: Execution, all_outputs: bool) -> str:
    """Of the outputs, it has at least those of the cells that failed."""
    return "\n\n".join(_paragraphs(execution, all_outputs))


def _paragraphs(execution: Execution, all_outputs: bool) -> Iterator[str]:
    failed, total = execution.failed_cells, len(execution.to_run)
    numbers = {index: number for number, index in enumerate(execution.cells, start=1)}
    for index, number in numbers.items():
        cell = execution.notebook.cells[index]
        if cell.outputs and (all_outputs or index in failed):
            shown = "".join(map(_as_text, cell.outputs)).rstrip()
            yield f"cell {number}/{total}: {cell_title(cell)}\n{textwrap.indent(shown, '    ')}"
    left = f" {total - len(numbers)} of {total} cells did not run." if len(numbers) < total else ""
    if execution.stop:
        yield f"{execution.stop.capitalize()}.{left}"
    elif failed:
        yield f"Failed: {', '.join(f'cell {numbers[index]}' for index in failed)}.{left}"
    if execution.runs:
        table = text.task_table([run.task for run in execution.runs.values()])
        yield table.replace("gpucells.tasks()", "the file that --trace writes")


def _as_text(output: NotebookNode) -> str:
    if output.output_type == "stream":
        return str(output.text)
    if output.output_type == "error":
        return _COLOUR.sub("", "\n".join(output.traceback) or f"{output.ename}: {output.evalue}") + "\n"
    return f"{output.data['text/plain']}\n" if "text/plain" in output.data else ""
