"""Put a function of ours around one of a library's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpucells.patching.patches import Patches


def wrap(patches: Patches, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original first, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **options: Any) -> Any:
        return around(original, *args, **options)

    if isinstance(owner, ModuleType):
        wrapper.__module__ = owner.__name__  # where pickle finds it: `os`, and not `posix`
    patches.set(owner, name, wrapper)
