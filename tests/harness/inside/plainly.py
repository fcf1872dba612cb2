"""Runs a notebook's cells top to bottom in one request. This module runs inside the kernel."""

import ast
import contextlib
import io

from IPython import get_ipython


def run(sources: list[str]) -> list[tuple[str, list[str]]]:
    """What each cell prints, and the text of the value that it shows."""
    return [_run(source) for source in sources]


def _run(source: str) -> tuple[str, list[str]]:
    shell, tree, value = get_ipython(), ast.parse(source), None
    shows = isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";")
    last = tree.body.pop() if shows else None
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(tree, "<cell>", "exec"), shell.user_ns)
        if last:
            value = eval(compile(ast.Expression(last.value), "<cell>", "eval"), shell.user_ns)
    return printed.getvalue(), [] if value is None else [
        shell.display_formatter.format(value)[0]["text/plain"]
    ]
