"""What a task calls in place of IPython's magics. `analysis/task_magics.py` writes the calls."""

from __future__ import annotations

import copy
import importlib
import sys
import threading
import time
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import Any

from IPython.core.alias import Alias
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.text import SList
from IPython.utils.timing import clock2

from gpucells.execute import commands
from gpucells.execute.namespace import Namespace
from gpucells.model.context import background_task
from gpucells.model.errors import GPUCellsError


class _Clocks(threading.local):
    def __init__(self) -> None:
        self.started: list[tuple[float, float, float]] = []


_clocks = _Clocks()


def start_clock() -> None:
    _clocks.started.append(_now())


def stop_clock() -> None:
    if _clocks.started:  # not if a cancellation came first
        user, kernel, wall = (now - then for now, then in zip(_now(), _clocks.started.pop(), strict=True))
        shown = importlib.import_module("IPython.core.magics.execution")._format_time
        print(f"CPU times: user {shown(user)}, sys: {shown(kernel)}, total: {shown(user + kernel)}")
        print(f"Wall time: {shown(wall)}")


def _now() -> tuple[float, float, float]:
    return *clock2(), time.perf_counter()


class _Globals(dict[str, Any]):
    """A task's variables as the globals of a function."""

    def __init__(self, namespace: Namespace, real: dict[str, Any]) -> None:
        super().__init__(__name__=real.get("__name__"))
        self._namespace = namespace
        self._real = real

    def __missing__(self, name: str) -> Any:
        try:
            value = self._namespace[name]
        except KeyError:
            return self._real[name]
        if name not in self._namespace.shared:  # those may be set again meanwhile
            self[name] = value
        return value


def timeit(line: str, cell: str | None, _mentions: object) -> object:
    """IPython's own, given a shell that has the caller's variables."""
    shell, caller = _shell(), sys._getframe(1)
    variables: Any = caller.f_locals
    view = SimpleNamespace(
        user_ns=_Globals(variables, caller.f_globals) if isinstance(variables, Namespace) else variables,
        **{name: getattr(shell, name) for name in ("compile", "transform_ast", "transform_cell")},
    )
    magic = shell.find_line_magic("timeit")
    return magic.__func__(SimpleNamespace(shell=view, parse_options=magic.__self__.parse_options), line, cell)


def unexpanded(command: str) -> str:
    """Called while an expansion's error is handled. A failed input must not pass for a shell's variable."""
    if isinstance(error := sys.exception(), GPUCellsError):
        raise error
    return command


def system(name: str, _written: str, command: str) -> int:
    """`name` is `!` or an alias."""
    shell = _shell()
    if name != "!":
        alias = shell.find_line_magic(name)
        if not isinstance(alias, Alias):
            shell.run_line_magic(name, command)
            return 0
        alias, built = copy.copy(alias), list[str]()
        alias.shell = SimpleNamespace(system=built.append)
        alias(command)
        [command] = built
    _refuse_detaching(command)
    if background_task() and commands.HAS_TERMINALS:
        return _checked(commands.in_terminal(command), command)
    shell.system("{command}")  # which it expands, once
    return int(shell.user_ns["_exit_code"])


def getoutput(_name: str, _written: str, command: str) -> SList:
    _refuse_detaching(command)
    status, text = commands.captured(command)
    _checked(status, command)
    return SList(text.splitlines())


def script(program: str, cell: str) -> None:
    if status := commands.script(program, cell):
        raise CalledProcessError(status, cell.encode(errors="replace"))


def _refuse_detaching(command: str) -> None:
    if command.rstrip().endswith("&") and hasattr(_shell(), "kernel"):
        raise OSError("Background processes not supported.")


def _checked(status: int, command: str) -> int:
    if status and getattr(_shell(), "system_raise_on_error", False):
        raise CalledProcessError(status, command)
    return status


def _shell() -> Any:
    return InteractiveShell.instance()
