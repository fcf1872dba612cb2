"""Tells other processes that a run is still using its checkpoints. The system frees a dead one's lock."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from gpucells.store.folder import remove

SUFFIX = ".lock"


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    try:
        with open(path, "wb") as file:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                _lock(file.fileno(), shared=False)
            yield
    finally:
        remove(path)


def is_held(path: Path) -> bool:
    """Not for a lock of this process, which closing the file would release."""
    try:
        with open(path, "rb") as file:
            _lock(file.fileno(), shared=True)
        path.unlink()  # which Windows refuses while its owner has it open
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        pass
    return False


def _lock(descriptor: int, shared: bool) -> None:
    """Not `flock`, which a loader's forked workers would go on holding."""
    if sys.platform != "win32":
        import fcntl

        fcntl.lockf(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
