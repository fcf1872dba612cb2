"""From the text under `%%gputask` to a program whose line numbers are the cell's."""

from __future__ import annotations

import ast
import io
import linecache
import re
import tokenize
from typing import Any

from gpucells.analysis import task_magics
from gpucells.analysis.interpreter.sources import Sources
from gpucells.analysis.program import Program, program
from gpucells.model.errors import BadRequest

_TIME = re.compile(r"\A(\s*)%%time[ \t]*(?=\r?\n|\Z)")


def is_empty(body: str) -> bool:
    """Whether it has nothing but comments."""
    return all(line.strip()[:1] in ("", "#") for line in _TIME.sub("", body).splitlines())


def parse(shell: Any, sources: Sources, line: str, body: str, count: int) -> Program:
    whole = f"%%gputask {line}".rstrip() + "\n" + body
    body, timed = _TIME.subn(r"\1", body)
    if re.match(r"\s*%%gputask\b", body):
        raise BadRequest("%%gputask is given twice. Put all of its options on one line.")
    lines = body.splitlines(keepends=True)
    blank = next((number for number, text in enumerate(lines) if text.strip()), len(lines))
    python = "\n" * (1 + blank) + shell.transform_cell(body)  # which strips leading blank lines
    # The name must differ from that of the cell that called the magic, and from other runs'.
    filename = shell.compile.cache(whole, count, raw_code=f"{whole}\n# task {count}")
    sources.remember(filename, python)
    try:
        tree = shell.transform_ast(shell.compile.ast_parse(python, filename))
        if "get_ipython" in python:
            task_magics.inline(tree, shell.transform_cell, shell.ast_node_interactivity)
        flags = shell.compile.flags | _future_flags(tree)
        # Errors such as `return` outside a function show only now.
        compile(tree, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        error.text = error.text or linecache.getline(filename, error.lineno or 0)
        raise error.with_traceback(None) from None
    tree.body = tree.body or [ast.fix_missing_locations(ast.Pass())]
    quiet = _ends_in_semicolon(python)
    return program(tree, filename, flags, "none" if quiet else shell.ast_node_interactivity, bool(timed))


def _ends_in_semicolon(python: str) -> bool:
    """IPython 7 can tell only of the cell that it is running."""
    if ";" not in python:
        return False
    tokens = tokenize.generate_tokens(io.StringIO(python).readline)
    words = [token.string for token in tokens if token.string.strip() and token.type != tokenize.COMMENT]
    return words[-1:] == [";"]


def _future_flags(tree: ast.Module) -> int:
    import __future__

    flags = 0
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module == "__future__":
            flags |= sum(getattr(getattr(__future__, a.name, None), "compiler_flag", 0) for a in node.names)
    return flags
