"""Let a task be cancelled while a function that it has called runs a `!` command."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from IPython.utils.text import LSString, SList

from gpucells.execute import commands, magics
from gpucells.model.context import background_task
from gpucells.patching.patches import Patches


class _InTasks:
    """Not a wrapper, since IPython finds the caller's variables by counting frames."""

    def __init__(self, original: Any, replacement: Callable[..., object]) -> None:
        self._original = original
        self._replacement = replacement

    def __get__(self, shell: Any, owner: type) -> Any:
        if shell is not None and background_task():
            return MethodType(self._replacement, shell)
        return self._original.__get__(shell, owner)


def _system(shell: Any, cmd: str) -> None:
    shell.user_ns["_exit_code"] = magics.system("!", cmd, shell.var_expand(cmd, depth=1))


def _getoutput(shell: Any, cmd: str, split: bool = True, depth: int = 0) -> SList | LSString:
    command = shell.var_expand(cmd, depth=depth + 1)
    return magics.getoutput("!!", cmd, command) if split else LSString(commands.captured(command)[1])


def make_cancellable(shell: Any, patches: Patches) -> None:
    if commands.HAS_TERMINALS:
        own = type(shell)
        members = {"system": _InTasks(own.system, _system), "getoutput": _InTasks(own.getoutput, _getoutput)}
        patches.extend(shell, dict(members))
