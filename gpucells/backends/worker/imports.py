"""A warm worker runs the user's own modules as they are on disk, as a new one would."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import time

from gpucells.model.modules import own_file


class Imports:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}  # by file: a time before it was imported
        self._last_check = time.time()

    def forget_if_edited(self) -> None:
        """All of them go, since one may hold another's functions."""
        files = {name: file for name, module in sys.modules.copy().items() if (file := own_file(module))}
        self._since = dict.fromkeys(files.values(), self._last_check) | self._since
        self._last_check = time.time()
        if not any(map(self._is_edited, self._since)):
            return
        self._since.clear()
        compiled = {name.partition(".")[0] for name, file in files.items() if not file.endswith(".py")}
        for name in files:
            if name.partition(".")[0] not in compiled:  # an extension cannot be loaded twice
                del sys.modules[name]
        importlib.invalidate_caches()

    def _is_edited(self, file: str) -> bool:
        with contextlib.suppress(OSError):
            return self._since[file] <= os.stat(file).st_mtime <= self._last_check
        return False
