"""On another machine: note the files that a task writes, and ask for those that it would find missing."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

from gpucells.execute.file_access import is_users
from gpucells.workers.disk import Disk

_EVENTS = {"open": 1, "os.remove": 1, "os.rename": 2, "os.truncate": 1}  # how many arguments are paths


class Files:
    def __init__(self) -> None:
        self.disk: Disk | None = None  # of the latest task
        self._copied: set[str] = set()  # these may be old versions
        self._need: Callable[[str, bool], object] | None = None

    def begin(self, folder: str, copied: frozenset[str], need: Callable[[str, bool], object]) -> None:
        if self.disk is None:
            sys.addaudithook(self._hear)
        self.disk, self._copied, self._need = Disk(folder), set(copied), need

    def end(self) -> None:
        self._need = None

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or (need := self._need) is None or self.disk is None:
            return
        if str(sys._getframe(1).f_globals.get("__name__")).startswith("gpucells."):
            return
        if event in ("os.remove", "os.rename") and any(each != -1 for each in arguments[_EVENTS[event] :]):
            return  # its paths start at a descriptor
        flags = arguments[2] if event == "open" else os.O_RDWR
        writes = flags & (os.O_WRONLY | os.O_RDWR)
        for given in arguments[: _EVENTS[event]]:
            if not isinstance(given, int) and is_users(here := os.fsdecode(given)):
                path = self.disk.for_kernel(here)
                builds_on_it = writes and not flags & os.O_TRUNC
                may_lack_it = not writes and (path in self._copied or not os.path.exists(here))
                if path not in self.disk.written and (builds_on_it or may_lack_it):
                    self._copied.discard(path)
                    need(path, bool(writes))
                if writes:
                    self.disk.written.add(path)
