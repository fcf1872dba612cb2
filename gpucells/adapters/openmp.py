"""GNU OpenMP, which runs the CPU operators of torch and scikit-learn on Linux.

Each thread that has run such an operator keeps a team of helpers. Between operators they spin, unless the
process has more of them than cores; then they sleep, which makes small operators up to three times slower.
So an idle thread must give up its team. But spinning is far worse when something else wants the cores.
The size of a team is never changed, because sums depend on it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path

_SOFT_PAUSE = 1
_BRIEF_SPIN = "1000"  # turns of the loop, where the default is 300,000


def dismiss_team() -> None:
    """That of this thread, whose next operator starts another."""
    for library in _libraries(len(sys.modules)):
        library.omp_pause_resource_all(_SOFT_PAUSE)


class Crowd:
    """Has OpenMP count other busy threads against the cores, by keeping as many idle helpers.

    All calls must come from one thread.
    """

    def __init__(self) -> None:
        self._size = 0

    def resize(self, size: int) -> None:
        if size > 0 and size != self._size:
            for library in _libraries(len(sys.modules)):
                library.GOMP_parallel(library.omp_get_thread_num, None, 1 + size, 0)
        elif size <= 0 < self._size:
            dismiss_team()
        self._size = size


def for_worker(environment: Mapping[str, str]) -> dict[str, str]:
    """A worker cannot tell how many others share the cores."""
    chosen = "OMP_WAIT_POLICY" in environment
    return dict(environment) if chosen else {"GOMP_SPINCOUNT": _BRIEF_SPIN, **environment}


@functools.lru_cache(maxsize=1)
def _libraries(modules_imported: int) -> list[ctypes.CDLL]:
    """Each wheel brings its own copy."""
    found = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        for path in {line.split(maxsplit=5)[-1] for line in lines if b"/libgomp" in line}:
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
                # LLVM's runtime can go by this name, and would pause the teams of all threads.
                if hasattr(library, "omp_pause_resource_all") and not hasattr(library, "kmp_set_blocktime"):
                    found.append(library)
    return found
