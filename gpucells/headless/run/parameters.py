"""`-p NAME VALUE`, by papermill's rules."""

from __future__ import annotations

import contextlib
import keyword
import math
import re
from collections.abc import Callable, Mapping

from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from gpucells.headless.notebooks import tags
from gpucells.model.errors import BadRequest

_INJECTED = "injected-parameters"
_CONSTANTS = "True", "False", "None"


def inject(notebook: NotebookNode, given: Mapping[str, str], warn: Callable[[str], None]) -> None:
    for name in given:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise BadRequest(f"-p: {name!r} cannot be the name of a Python variable. Write -p NAME VALUE.")
    source = "# Parameters\n" + "".join(f"{name} = {_literal(text)}\n" for name, text in given.items())
    cell = new_code_cell(source, metadata={"tags": [_INJECTED]})
    defaults, earlier = _first(notebook, "parameters"), _first(notebook, _INJECTED)
    if defaults is not None:
        for name in given:
            if name not in re.findall(r"\w+", notebook.cells[defaults].source):
                warn(f"The cell tagged `parameters` does not mention `{name}`. It is set all the same.")
    if earlier is not None:
        notebook.cells[earlier] = cell
    elif defaults is not None:
        notebook.cells.insert(defaults + 1, cell)
    else:
        warn("No cell is tagged `parameters`, so the values are set at the top, and any cell may reset them.")
        notebook.cells.insert(0, cell)


def _first(notebook: NotebookNode, tag: str) -> int | None:
    return next((index for index, cell in enumerate(notebook.cells) if tag in tags(cell)), None)


def _literal(text: str) -> str:
    if text in _CONSTANTS:
        return text
    with contextlib.suppress(ValueError):
        return repr(int(text))
    with contextlib.suppress(ValueError):
        number = float(text)
        return repr(number) if math.isfinite(number) else f"float('{number}')"
    return repr(text)
