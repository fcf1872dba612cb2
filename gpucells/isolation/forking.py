"""Forking while other threads run cells, as a task's loader does."""

from __future__ import annotations

import gc
import os
import sys
import threading
import weakref
from typing import Any

from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

_never_freed: list[object] = []


class _ThreadLocals:
    """What all threads keep in `threading.local` objects: CuPy's handles and plans, and our events."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._modules = 0

    def tables(self) -> list[object]:
        if self._modules != len(sys.modules):  # the search goes through the whole heap
            self._modules, classes = len(sys.modules), [threading.local]
            for cls in classes:
                classes += type.__subclasses__(cls)
            holders = gc.get_referrers(*classes)
            self._found = [weakref.ref(each) for each in holders if issubclass(type(each), threading.local)]
        by_thread = gc.get_referents(*(reference() for reference in self._found))
        return [list(each.values()) for each in by_thread if type(each) is dict]


def guard(patches: Patches) -> None:
    """A child frees the other threads' locals and, in time, the parent's garbage. Freeing a CUDA event or a
    pinned tensor there would abort it."""
    if not table.FORK.holds():
        return
    fork, lock, thread_locals = os.fork, forks.rlock(), _ThreadLocals()

    def fork_safely() -> int:
        with lock:  # libraries' hooks expect one at a time. Those of filelock, which torch imports, insist
            torch = loaded("torch")
            if not (torch and torch.cuda.is_initialized()):
                return fork()
            tables, collects = thread_locals.tables(), gc.isenabled()
            try:
                gc.disable()
                if not (child := fork()):
                    _never_freed.append(tables)
                    gc.freeze()
                return child
            finally:
                if collects:
                    gc.enable()

    patches.set(os, "fork", fork_safely)
