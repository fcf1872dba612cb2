"""A front end takes input only for the cell that it is waiting on, so a task cannot ask for any."""

from __future__ import annotations

import builtins
import getpass
import sys
from collections.abc import Callable
from typing import Any

from gpucells.model.context import current_task
from gpucells.model.errors import prompt_refusal
from gpucells.patching import table
from gpucells.patching.patches import Patches


def _guard(patches: Patches, owner: object, attribute: str, name: str) -> None:
    original = getattr(owner, attribute)

    def prompt(*args: Any, **kwargs: Any) -> Any:
        if current_task():
            raise prompt_refusal(name)
        return original(*args, **kwargs)

    patches.set(owner, attribute, prompt)


def refuse_prompts(shell: Any, patches: Patches) -> None:
    if getattr(shell, "kernel", None) is None:
        _guard(patches, builtins, "input", "input()")
        _guard(patches, getpass, "getpass", "getpass()")
    for kernel, attribute in table.KERNEL_PROMPTS.places(shell=shell):
        _guard(patches, kernel, attribute, "input()" if attribute.endswith("input") else "getpass()")
    patches.set(sys, "breakpointhook", _BreakpointHook(sys.breakpointhook))


class _BreakpointHook:
    """Chooses the hook without calling it, since the debugger would stop in any frame of ours."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    @property
    def __call__(self) -> Callable[..., Any]:
        if current_task():
            raise prompt_refusal("breakpoint()", "Run `%debug` to look around here.")
        return self._original
