"""Keep the latest cell's value of the variables that seeding sets, whichever cell sets its own last."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from gpucells.model import forks
from gpucells.patching.patches import Patches

# No result in this process depends on these, unless it asks for them, and such a cell is ordered.
FOR_CHILDREN = ("PYTHONHASHSEED", "PL_GLOBAL_SEED", "PL_SEED_WORKERS", "TOKENIZERS_PARALLELISM")


def keep_order(patches: Patches, place: Callable[[], tuple[int, int]]) -> None:
    """`place` is that of the current cell among all."""
    lock, latest = forks.lock(), dict[str, tuple[int, int]]()

    def assign(original: Callable[..., None], environ: Any, name: str, value: str) -> None:
        if name not in FOR_CHILDREN or forks.in_child():
            return original(environ, name, value)
        with lock:
            if latest.get(name, (0, 0)) <= (here := place()):
                original(environ, name, value)
                latest[name] = here
        return None

    patches.wrap(type(os.environ), "__setitem__", assign)
