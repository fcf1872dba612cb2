"""Let a task define `Net` or `objective` while an earlier task's code still reads that name.

Functions can reach only the real globals, so while the task runs, its own find these names there under an
alias. When it ends they get their true code, and so never go stale.
"""

from __future__ import annotations

import gc
import operator
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any


def aliases_for(names: Iterable[str], number: int) -> dict[str, str]:
    return {name: f"{name} <{number}>" for name in names}  # not identifiers, so no user has them


def withdraw(aliases: dict[str, str], real: dict[str, Any]) -> None:
    names = {alias: name for name, alias in aliases.items()}
    for function in gc.get_referrers(real):
        if (
            type(function) is FunctionType
            and (code := _renamed(function.__code__, names)) is not function.__code__
        ):
            function.__code__ = code
    for alias in names:
        real.pop(alias, None)


def _renamed(code: CodeType, names: dict[str, str]) -> CodeType:
    constants = tuple(_renamed(each, names) if type(each) is CodeType else each for each in code.co_consts)
    if names.keys().isdisjoint(code.co_names) and all(map(operator.is_, constants, code.co_consts)):
        return code
    return code.replace(co_names=tuple(names.get(each, each) for each in code.co_names), co_consts=constants)
