"""See a cell's syntax tree before it runs, and change or refuse it."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gpucells.patching.patches import Patches


def visit_trees(
    shell: Any, patches: Patches, visit: Callable[[ast.Module], ast.Module], first: bool = False
) -> None:
    """Not through `ast_transformers`: with any of those, IPython walks every cell once more."""
    transform = shell.transform_ast
    patches.set(
        shell, "transform_ast", lambda tree: transform(visit(tree)) if first else visit(transform(tree))
    )
