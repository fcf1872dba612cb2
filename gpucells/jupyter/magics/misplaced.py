"""Helps where IPython would not hand a cell to `%%gputask`.

Below the first line, IPython takes it for a line magic named `%gputask`, and says "not found".
"""

from __future__ import annotations

import ast
import re
from typing import Any, NoReturn

from IPython.core.error import InputRejected
from IPython.core.magic import no_var_expand

from gpucells.jupyter.magics import words
from gpucells.jupyter.trees import visit_trees
from gpucells.model.errors import GPUCellsError
from gpucells.patching.patches import Patches

_AS_LINE_MAGIC = "%gputask"
_MAGIC = re.compile(r"%%?gpu(tasks?|why|wait|cancel|dash)(\s|\Z)")


class MisplacedMagic(GPUCellsError, InputRejected):
    def __init__(self, above: str, fix: str) -> None:
        super().__init__(
            f"{above} above %%gputask keeps IPython from seeing the magic, "
            f"which must be the cell's first line. {fix}"
        )


def _check(tree: ast.Module) -> ast.Module:
    """On the tree, it refuses the cell before any of it runs, and is not fooled by strings."""
    for position, statement in enumerate(tree.body):
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant(name), *_])):
                if name == _AS_LINE_MAGIC and position == 0:
                    raise MisplacedMagic("A comment", "Move the comment below it.")
                if name == _AS_LINE_MAGIC:
                    raise MisplacedMagic("Code", "Move that code below it, or to a cell of its own.")
    return tree


def explain(shell: Any, patches: Patches) -> None:
    visit_trees(shell, patches, _check, first=True)  # ahead of the gate, which may wait for tasks
    _watch_loading_cell(shell, patches)
    transforms = shell.input_transformers_cleanup
    transforms.append(_tidy_first_line)
    patches.on_undo(lambda: transforms.remove(_tidy_first_line))


def _tidy_first_line(lines: list[str]) -> list[str]:
    """IPython ends a magic's name only at a plain space, and refuses a cell magic with no line below."""
    if not lines or "%gpu" not in lines[0] or not _MAGIC.match(first := words.tidy(lines[0]).strip()):
        return lines
    return [f"{first}\n", *(lines[1:] or ["\n"] * first.startswith("%%"))]


# Or a terminal would take the added line for the end of the cell.
_tidy_first_line.has_side_effects = True  # type: ignore[attr-defined]


def _watch_loading_cell(shell: Any, patches: Patches) -> None:
    """The cell that loads the extension is past the transformers already."""
    line_magics = shell.magics_manager.magics["line"]

    @no_var_expand
    def refuse(line: str) -> NoReturn:
        raise MisplacedMagic("`%load_ext gpucells`", "Load the extension in a cell of its own.")

    def withdraw() -> None:
        line_magics.pop(_AS_LINE_MAGIC, None)

    line_magics[_AS_LINE_MAGIC] = refuse
    patches.listen(shell.events, "post_execute", withdraw)
    patches.on_undo(withdraw)
