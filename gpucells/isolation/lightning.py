"""Let other cells go on beside a Lightning trainer, which takes itself to be alone in the process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpucells.model import forks
from gpucells.model.context import Place
from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.patching.rows import Row


def guard(patches: Patches, place: Callable[[], Place]) -> None:
    """`place` is that of the current cell among all."""
    own_os = ModuleType("os")
    vars(own_os).update(environ=_Environment(place), __getattr__=lambda name: getattr(os, name))
    for name in table.LIGHTNING_SEEDS.replaces:
        patches.when_imported(name, lambda module: _replace(patches, table.LIGHTNING_SEEDS, module, own_os))
    for name in table.LIGHTNING_MEMORY.replaces:
        patches.when_imported(name, lambda module: _keep_workspaces(patches, module))


def _replace(patches: Patches, row: Row, module: Any, value: object) -> None:
    for owner, name in row.places():
        if owner is module:
            patches.set(module, name, value)


def _keep_workspaces(patches: Patches, module: Any) -> None:
    """Besides torch's cache, Lightning would free cuBLAS's workspaces, which other cells are using."""
    _replace(patches, table.LIGHTNING_MEMORY, module, lambda: sys.modules["torch"].cuda.empty_cache())


class _Environment:
    """A running fit must not see the variables that a later cell's `seed_everything` sets."""

    def __init__(self, place: Callable[[], Place]) -> None:
        self._place = place
        self._lock = forks.lock()
        self._values: dict[str, dict[Place, str | None]] = {}

    def __setitem__(self, name: str, value: str) -> None:
        with self._lock:
            self._values.setdefault(name, {(-1, 0): os.environ.get(name)})[self._place()] = value
            os.environ[name] = value

    def get(self, name: str, default: object = None) -> object:
        with self._lock:
            values, here = self._values.get(name, {}), self._place()
            is_overtaken = any(place > here for place in values)
            value = values[max(p for p in values if p <= here)] if is_overtaken else os.environ.get(name)
        return default if value is None else value
