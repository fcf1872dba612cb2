"""A front end takes input only for the cell that it is waiting on, so a task cannot ask for any."""

from __future__ import annotations

import builtins
import getpass
import sys
from collections.abc import Callable
from typing import Any

from gpucells.model.context import current_task
from gpucells.model.errors import prompt_refusal
from gpucells.patching.patches import Patches


def _guard(patches: Patches, owner: object, attribute: str, name: str) -> None:
    original = getattr(owner, attribute, None)
    if original is None:
        return

    def prompt(*args: Any, **kwargs: Any) -> Any:
        if current_task():
            raise prompt_refusal(name)
        return original(*args, **kwargs)

    patches.set(owner, attribute, prompt)


def refuse_prompts(shell: Any, patches: Patches) -> None:
    kernel = getattr(shell, "kernel", None)
    if kernel is None:
        _guard(patches, builtins, "input", "input()")
        _guard(patches, getpass, "getpass", "getpass()")
    else:
        # The kernel puts the first of each pair in place while a cell runs, and the second between cells.
        for attribute in ("raw_input", "_sys_raw_input"):
            _guard(patches, kernel, attribute, "input()")
        for attribute in ("getpass", "_save_getpass"):
            _guard(patches, kernel, attribute, "getpass()")
    patches.set(sys, "breakpointhook", _BreakpointHook(sys.breakpointhook))


class _BreakpointHook:
    """Chooses the hook without calling it, since the debugger would stop in any frame of ours."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self._original = original

    @property
    def __call__(self) -> Callable[..., Any]:
        if current_task():
            raise prompt_refusal("breakpoint()", "To debug it, run `%pdb on` and add --wait.")
        return self._original
