"""The two moments that decide a Lightning logger's `version_N` folder."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches


def watch(patches: Patches, before_choice: Callable[[str], object], set_up: Callable[[], object]) -> None:
    """`before_choice` gets the folder that is about to be listed.

    `set_up` is called once for each trainer, when its loggers have made their folders.
    """
    seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def choose(original: Callable[[Any], int], logger: Any) -> int:
        if not forks.in_child():
            before_choice(os.path.realpath(os.path.expanduser(logger.root_dir)))
        return original(logger)

    def run_setup(original: Callable[[Any], None], trainer: Any) -> None:
        original(trainer)
        if trainer not in seen and not forks.in_child():
            seen.add(trainer)
            set_up()

    def install(places: Callable[[], list[tuple[Any, str]]], module: object) -> None:
        for owner, name in places():
            patches.wrap(owner, name, choose if isinstance(owner, type) else run_setup)

    for row in (table.LOG_VERSIONS, table.PL_LOG_VERSIONS):
        patches.when_supported(row, functools.partial(install, row.places))
