"""Give each cell a folder of its own for its TensorBoard logs."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable
from typing import Any

from gpucells.patching import table
from gpucells.patching.patches import Patches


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
