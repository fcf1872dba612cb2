"""Give each cell the folder for its logs that it would get if it ran after the cells above it."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from typing import Any

from gpucells.patching import table
from gpucells.patching.patches import Patches


def number_in_order(patches: Patches, await_folder: Callable[[str], None]) -> None:
    """A Lightning logger counts the versions when it is first asked for its folder, even before a fit."""

    def count(original: Callable[[Any], int], logger: Any) -> int:
        await_folder(os.path.join(logger.save_dir, logger.name))
        return original(logger)

    def patch(module: Any) -> None:
        for owner, name in table.LIGHTNING_VERSIONS.places():
            if owner.__module__ == module.__name__:
                patches.wrap(owner, name, count)

    for name in table.LIGHTNING_VERSIONS.replaces:
        patches.when_imported(name, patch)


def keep_apart(patches: Patches) -> None:
    """A `SummaryWriter` names its folder after the second, and tasks start in the same one."""

    def start(
        original: Callable[..., None],
        writer: Any,
        log_dir: Any = None,
        comment: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(writer, log_dir or _new_folder(comment), comment, *args, **kwargs)

    patches.when_supported(
        table.SUMMARY_FOLDERS, lambda module: patches.wrap(module.SummaryWriter, "__init__", start)
    )


def _new_folder(comment: str) -> str:
    while True:
        folder = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        try:
            os.makedirs(folder)
        except FileExistsError:
            time.sleep(1 - time.time() % 1)
        else:
            return folder
