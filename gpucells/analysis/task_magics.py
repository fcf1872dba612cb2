"""Turn `%time`, `%timeit` and shell commands at a task's top level into code that uses its own variables.

IPython would look their names up in the notebook's. What is left of each is a call into `execute/magics.py`.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from IPython.utils.text import DollarFormatter

from gpucells.analysis import magics, rewrite, scopes

_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


def inline(tree: ast.Module, to_python: Callable[[str], str], show: str) -> None:
    """`show` is one of IPython's `ast_node_interactivity` settings. Other magics are left as they are."""
    _Inliner(to_python, tree.body if show == "all" else tree.body[-1:]).walk(tree)


class _Inliner:
    def __init__(self, to_python: Callable[[str], str], shown: list[ast.stmt]) -> None:
        self._to_python = to_python
        self._shown = list(shown)

    def walk(self, node: ast.AST) -> None:
        if not isinstance(node, scopes.FunctionNode | ast.ClassDef):
            for field in _BLOCKS:
                if isinstance(block := getattr(node, field, None), list):
                    block[:] = [each for line in block for each in self._replacement(line)]

    def _replacement(self, line: Any) -> list[Any]:
        written = magics.as_written(line.value) if isinstance(line, ast.Expr | ast.Assign) else None
        if not (written and (lines := self._inlined(line, *written))):
            self.walk(line)
            return [line]
        for node in (node for each in lines for node in ast.walk(each)):
            ast.copy_location(node, line)
        return lines

    def _inlined(self, line: ast.Expr | ast.Assign, name: str, text: str, cell: str | None) -> list[ast.stmt]:
        def giving(value: ast.expr) -> ast.stmt:
            return ast.Assign(line.targets, value) if isinstance(line, ast.Assign) else ast.Expr(value)

        if name == "time" and not text.startswith("-") and not (text and cell):
            is_wanted = isinstance(line, ast.Assign) or line in self._shown
            body, value = self._timed(cell or text, is_wanted)
            return [*body, giving(value)] if body and is_wanted else body
        if name == "timeit":
            return [giving(call)] if (call := self._timeit(text, cell)) else []
        if name in magics.SCRIPTS and cell and not text:
            return [giving(_call("script", name, cell))]
        if cell is not None:
            return []
        if name in magics.CAPTURING:
            return [_expansion(text), giving(_call("getoutput", name, text, _temporary()))]
        if name == "!" or name in magics.ALIASES:
            status = ast.Assign(
                [ast.Name(magics.EXIT_CODE, ast.Store())], _call("system", name, text, _temporary())
            )
            result = [giving(ast.Constant(None))] if isinstance(line, ast.Assign) else []
            return [_expansion(text), status, *result, ast.Pass()]  # the status is not to be shown
        return []

    def _timed(self, text: str, is_wanted: bool) -> tuple[list[ast.stmt], ast.expr]:
        """The statements, of which there are none if it does not compile, and their value."""
        if not (body := _compiled(self._to_python(text))):
            return [], ast.Constant(None)
        inner = ast.Module(body, [])
        _Inliner(self._to_python, body[-1:] if is_wanted else []).walk(inner)
        *before, last = inner.body
        value: ast.expr = ast.Constant(None)
        if is_wanted and isinstance(last, ast.Expr) and not text.rstrip().endswith(";"):
            last, value = _set_temporary(last.value), _temporary()
        last, *store = rewrite.split_store(ast.fix_missing_locations(last))
        # Not `finally`, after which the tracer would doubt that the names have been set.
        failed = ast.ExceptHandler(None, None, [ast.Expr(_call("stop_clock")), ast.Raise()])
        started = [ast.Expr(_call("start_clock")), *before, last]
        return [ast.Try(started, [failed], [ast.Expr(_call("stop_clock"))], []), *store], value

    def _timeit(self, text: str, cell: str | None) -> ast.expr | None:
        """None if it sets one of the notebook's variables."""
        code = magics.read("timeit", text, cell or "", self._to_python).code
        nodes = [node for each in code for node in ast.walk(each)]
        if magics.saves_timing(text) or any(isinstance(node, ast.Global) for node in nodes):
            return None
        # Never evaluated. It shows the names to whatever looks for a task's inputs, and `get_ipython`
        # keeps a loop around it in the task's namespace.
        names = sorted({"get_ipython", *(node.id for node in nodes if isinstance(node, ast.Name))})
        mentions = ast.BoolOp(ast.And(), [ast.Constant(False), *map(_load, names)])
        return _call("timeit", text, ast.Constant(cell), mentions)


def _expansion(text: str) -> ast.stmt:
    """As in IPython, the whole command stays as it is if any `{expr}` or `$name` in it fails."""
    parts: list[ast.expr] = []
    try:
        for literal, field, spec, conversion in DollarFormatter().parse(text):
            parts.append(ast.Constant(literal))
            if field is not None:
                source = (f"{field}:{spec}" if spec else field).strip()
                compile(source, "", "eval", dont_inherit=True)
                if conversion not in (None, "s", "r", "a"):
                    raise ValueError(conversion)
                code = ord(conversion) if conversion else -1
                parts.append(ast.FormattedValue(ast.parse(source, mode="eval").body, code))
    except (SyntaxError, ValueError):
        return _set_temporary(ast.Constant(text))
    failed = ast.ExceptHandler(_load("Exception"), None, [_set_temporary(_call("unexpanded", text))])
    return ast.Try([_set_temporary(ast.JoinedStr(parts))], [failed], [], [])


def _compiled(source: str) -> list[ast.stmt]:
    try:
        compile(source, "", "exec", dont_inherit=True)  # `break` and `await` must not reach the task's code
    except (SyntaxError, ValueError):
        return []
    return ast.parse(source).body


def _call(function: str, *arguments: ast.expr | str) -> ast.expr:
    module = ast.parse(f"__import__({magics.RUNTIME!r}, fromlist=['*'])", mode="eval").body
    values = [ast.Constant(each) if isinstance(each, str) else each for each in arguments]
    return ast.Call(ast.Attribute(module, function, ast.Load()), values, [])


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _temporary() -> ast.expr:
    return _load(rewrite.TEMPORARY)


def _set_temporary(value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(rewrite.TEMPORARY, ast.Store())], value)
