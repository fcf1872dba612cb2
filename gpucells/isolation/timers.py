"""`%timeit` turns the garbage collector off for the process, and two at once can leave it off for good."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from gpucells.patching.patches import Patches


def keep_collecting(patches: Patches, tasks_run: Callable[[], bool]) -> None:
    """Tasks would otherwise free no tensor that is in a cycle, for as long as any cell times something."""

    def time(original: Callable[..., float], timer: Any, number: int = 1_000_000) -> Any:
        if not tasks_run():
            return original(timer, number)
        return timer.inner(itertools.repeat(None, number), timer.timer)

    patches.when_imported("IPython.core.magics.execution", lambda it: patches.wrap(it.Timer, "timeit", time))
