"""Keep the latest cell's value of the variables that seeding sets, whichever cell sets its own last."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from gpucells.model import forks
from gpucells.model.context import Place
from gpucells.patching.patches import Patches

# No result in this process depends on these, unless it asks for them, and such a cell is ordered.
FOR_CHILDREN = ("PYTHONHASHSEED", "PL_GLOBAL_SEED", "PL_SEED_WORKERS", "TOKENIZERS_PARALLELISM")
_values: dict[str, dict[Place, str | None]] = {}  # that each cell gave them


def keep_order(patches: Patches, place: Callable[[], Place]) -> None:
    """`place` is that of the current cell among all."""
    lock = forks.lock()
    patches.on_undo(_values.clear)

    def assign(original: Callable[..., None], environ: Any, name: str, value: str) -> None:
        if name not in FOR_CHILDREN or forks.in_child():
            return original(environ, name, value)
        with lock:
            given = _values.setdefault(name, {(-1, 0): environ.get(name)})
            if max(given) <= (here := place()):
                original(environ, name, value)
            given[here] = value
        return None

    patches.wrap(type(os.environ), "__setitem__", assign)


def seen_from(place: Place) -> dict[str, str]:
    """The environment without what later cells have set."""
    seen: dict[str, str | None] = dict(os.environ)
    for name, given in _values.copy().items():
        if max(places := list(given)) > place:
            seen[name] = given[max(each for each in places if each <= place)]
    return {name: value for name, value in seen.items() if value is not None}
