"""Read IPython's magics and shell escapes, which reach the tracer as calls with strings in them."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from gpucells.analysis import rules

_EXPANSION = re.compile(r"\{([^{}]+)\}|\$([A-Za-z_][\w.]*)")
_OPTIONS = re.compile(r"^(\s*(-[nrpl]\s*\d+|-[sTDv]\s+\S+|--?[a-z-]+(?=\s|$)))*\s*")


@dataclass(slots=True)
class Magic:
    name: str
    code: list[ast.stmt] = field(default_factory=list)  # what it evaluates or runs
    command: str | None = None  # for the shell
    alone: bool = False
    any_name: bool = False


def expansions(line: str) -> list[ast.stmt]:
    """The `{expr}` and `$name` in a line, as statements."""
    found: list[ast.stmt] = []
    for braces, dollar in _EXPANSION.findall(line):
        found += _parse(f"f'''{{{braces or dollar.rstrip('.')}}}'''") or []
    return found


def recognise(call: ast.Call, to_python: Callable[[str], str]) -> Magic | None:
    match call:
        case ast.Call(ast.Attribute(shell, "run_cell_magic"), [ast.Constant("gputask"), *_] as args):
            # It expands its own options, since `--map` is exempt.
            parts = [shell, *args] if isinstance(shell, ast.Name) else args
            return Magic("gputask", [ast.Expr(part) for part in parts])
        case ast.Call(
            func=ast.Attribute(value=ast.Call(func=ast.Name(id="get_ipython")), attr=how), args=args
        ):
            words = [
                arg.value for arg in args if isinstance(arg, ast.Constant) and isinstance(arg.value, str)
            ]
        case _:
            return None
    if how in ("run_cell", "ev", "ex", "push"):
        return Magic(how, any_name=True)
    if how not in ("system", "getoutput", "run_line_magic", "run_cell_magic"):
        return None
    if len(words) != len(args) or not words:
        return Magic(how, any_name=True)
    if how in ("system", "getoutput"):
        return Magic("!", expansions(words[0]), command=words[0])
    name, line, cell = (*words, "", "")[:3]
    return _magic(name, line, cell, to_python)


def _magic(name: str, line: str, cell: str, to_python: Callable[[str], str]) -> Magic:
    if name in rules.CODE_MAGICS or name == "capture":
        parts = [cell] if name == "capture" else [_OPTIONS.sub("", line), cell]
        trees = [_parse(to_python(part)) for part in parts if part.strip()]
        code = [statement for tree in trees for statement in tree or ()]
        return Magic(name, code, alone=name == "capture", any_name=None in trees or name == "capture")
    if name in rules.INSPECTING_MAGICS:
        return Magic(name, _parse(f"type({line})") or [])
    if name in rules.SHELL_MAGICS:
        return Magic(name, expansions(line), command=f"{name} {line}")
    if name in rules.HARMLESS_MAGICS or name in rules.PROCESS_WIDE_MAGICS:
        return Magic(name, expansions(line), alone=name in rules.PROCESS_WIDE_MAGICS)
    return Magic(name, any_name=True)


def _parse(source: str) -> list[ast.stmt] | None:
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
