"""Let cells read one frame at once in older pandas.

An index fills its hash table at the first lookup, without the GIL, and another thread would take the
half-filled table for the whole. So each task's thread has a table of its own.
"""

from __future__ import annotations

import threading
from typing import Any

from gpucells.model.context import current_task
from gpucells.patching import table
from gpucells.patching.patches import Patches


def separate_hash_tables(patches: Patches) -> None:
    def separate(pandas: Any) -> None:
        for cls in (pandas.Index, pandas.MultiIndex):
            if shared := vars(cls).get("_engine"):
                patches.set(cls, "_engine", _per_thread(shared))

    patches.when_supported(table.INDEX_TABLES, separate)


def _per_thread(shared: Any) -> property:
    def engine(index: Any) -> Any:
        if current_task() is None:
            return shared.__get__(index, type(index))
        key = f"_engine_{threading.get_ident()}"
        if key not in index._cache:
            index._cache[key] = shared.fget(index)
        return index._cache[key]

    return property(engine)
