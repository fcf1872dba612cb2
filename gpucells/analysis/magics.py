"""Read IPython's magics and shell escapes, which reach the tracer as calls with strings in them."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from gpucells.analysis import rules

RUNTIME = "gpucells.execute.magics"  # what `task_magics` makes a task call
EXIT_CODE = "_exit_code"
ALIASES = frozenset("ls ll cat cp mv rm mkdir rmdir".split())
CAPTURING = frozenset({"!!", "sx", "system"})
SCRIPTS = frozenset({"bash", "sh"})

_ENTRIES = frozenset("system getoutput run_line_magic run_cell_magic run_cell ev ex push".split())
_INSTALLS = re.compile(
    r"\b(pip3?|conda|mamba|micromamba|uv|apt|apt-get|setup\.py)\s.*\b(install|uninstall|add)\b"
)
_EXPANSION = re.compile(r"\{([^{}]+)\}|\$([A-Za-z_][\w.]*)")
_OPTIONS = re.compile(r"^(\s*(-[nrpl]\s*\d+|-[sTDv]\s+\S+|--?[a-z-]+(?=\s|$)))*\s*")


@dataclass(slots=True)
class Magic:
    name: str
    code: list[ast.stmt] = field(default_factory=list)  # what it evaluates or runs
    command: str | None = None  # for the shell
    alone: bool = False
    any_name: bool = False
    inlined: bool = False  # into a task, so that it runs on any thread

    @property
    def sets_exit_code(self) -> bool:
        """In the notebook's variables."""
        return not self.inlined and (self.name == "!" or self.name in ALIASES)

    @property
    def gives_text(self) -> bool:
        return self.name in CAPTURING

    def needs_foreground(self, in_function: bool) -> bool:
        """IPython sees a function's own variables, but not a task's."""
        works_in_function = self.name in ("!", "time", *CAPTURING, *ALIASES)
        return self.any_name or not (self.inlined or (in_function and works_in_function))


def expansions(line: str) -> list[ast.stmt]:
    """The `{expr}` and `$name` in a line, as statements."""
    found: list[ast.stmt] = []
    for braces, dollar in _EXPANSION.findall(line):
        found += _parse(f"f'''{{{braces or dollar.rstrip('.')}}}'''") or []
    return found


def saves_timing(line: str) -> bool:
    """Whether `%timeit` is given `-v NAME`."""
    return "v" in line.removesuffix(_OPTIONS.sub("", line))


def as_written(call: ast.expr) -> tuple[str, str, str | None] | None:
    """The name, line and cell of the magic that IPython has turned into this call."""
    match call:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), how), args, []):
            words = [arg.value if isinstance(arg, ast.Constant) else None for arg in args]
        case _:
            return None
    match how, words:
        case "system" | "getoutput", [str(command)]:
            return "!" if how == "system" else "!!", command, None
        case "run_line_magic", [str(name), str(line)]:
            return name, line, None
        case "run_cell_magic", [str(name), str(line), str(cell)]:
            return name, line, cell
    return None


def recognise(call: ast.Call, to_python: Callable[[str], str]) -> Magic | None:
    match call:
        case ast.Call(ast.Attribute(shell, "run_cell_magic"), [ast.Constant("gputask"), *_] as args):
            # It expands its own options, since `--map` is exempt.
            parts = [shell, *args] if isinstance(shell, ast.Name) else args
            return Magic("gputask", [ast.Expr(part) for part in parts])
        case ast.Call(ast.Attribute(ast.Call(ast.Name("__import__"), [ast.Constant(module)]), how), args):
            words = [arg.value for arg in args if isinstance(arg, ast.Constant)]
            return replace(_inlined(how, words, to_python), inlined=True) if module == RUNTIME else None
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), how)) if how in _ENTRIES:
            if written := as_written(call):
                name, line, cell = written
                return read(name, line, cell or "", to_python)
            return Magic(how, any_name=True)
    return None


def _inlined(function: str, words: list[Any], to_python: Callable[[str], str]) -> Magic:
    match function, words:
        case "timeit", [line, cell]:
            return read("timeit", line, cell or "", to_python)
        case "system" | "getoutput", [name, line]:
            return replace(read(name, line, "", to_python), code=[])  # the task expands it beforehand
        case "script", [name, cell]:
            return read(name, "", cell, to_python)
    return Magic(function)


def read(name: str, line: str, cell: str, to_python: Callable[[str], str]) -> Magic:
    if name in rules.CODE_MAGICS or name == "capture":
        parts = [cell] if name == "capture" else [_OPTIONS.sub("", line), cell]
        trees = [_parse(to_python(part)) for part in parts if part.strip()]
        code = [statement for tree in trees for statement in tree or ()]
        return Magic(name, code, alone=name == "capture", any_name=None in trees or name == "capture")
    if name in rules.INSPECTING_MAGICS:
        return Magic(name, _parse(f"type({line})") or [])
    if name in ("!", "!!") or name in rules.SHELL_MAGICS:
        command = line if name in ("!", *CAPTURING) and not cell else f"{name} {line}"
        return Magic(name, expansions(line), command, alone=bool(_INSTALLS.search(f"{line}\n{cell}")))
    if name in rules.HARMLESS_MAGICS or name in rules.PROCESS_WIDE_MAGICS:
        return Magic(name, expansions(line), alone=name in rules.PROCESS_WIDE_MAGICS)
    if name == "debug" and not (line + cell).strip():  # it only looks, and decides itself what to wait for
        return Magic(name)
    return Magic(name, any_name=True)


def _parse(source: str) -> list[ast.stmt] | None:
    try:
        return ast.parse(source).body
    except (SyntaxError, ValueError):
        return None
