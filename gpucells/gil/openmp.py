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
from pathlib import Path

from gpucells.gil import clocks
from gpucells.patching.patches import loaded

_SOFT_PAUSE = 1


def dismiss_team() -> None:
    """That of this thread, whose next operator starts another."""
    for library in _libraries(len(sys.modules)):
        library.omp_pause_resource_all(_SOFT_PAUSE)


class SpinLimit:
    """Stops the spinning while others want the cores, by keeping enough idle helpers. For one thread."""

    def __init__(self) -> None:
        self._kept: tuple[int, int] | None = None

    def expect(self, others: int) -> None:
        """Cells that are running beside this one, here or in other processes."""
        if others <= 0:
            self._kept = None
            dismiss_team()
        elif libraries := _libraries(len(sys.modules)):
            team, cores = torch.get_num_threads() if (torch := loaded("torch")) else 1, clocks.cores()
            helpers = max(1, cores - team + 1) if team > 1 and team * (1 + others) > cores else 1
            if self._kept != (helpers, len(libraries)):
                self._kept = helpers, len(libraries)
                for library in libraries:
                    library.GOMP_parallel(library.omp_get_thread_num, None, 1 + helpers, 0)


@functools.lru_cache(maxsize=1)
def _libraries(modules_imported: int) -> list[ctypes.CDLL]:
    """Each wheel brings its own copy."""
    found = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/maps").read_bytes().splitlines() if clocks.AVAILABLE else []
        for path in {line.split(maxsplit=5)[-1] for line in lines if b"/libgomp" in line}:
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
                # LLVM's runtime can go by this name, and would pause the teams of all threads.
                if hasattr(library, "omp_pause_resource_all") and not hasattr(library, "kmp_set_blocktime"):
                    found.append(library)
    return found
