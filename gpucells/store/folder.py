"""The store's folder. Any number of kernels may use it at once: a file appears whole, by a rename."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from gpucells.model.units import parse_size, size_text
from gpucells.store import entry
from gpucells.store.entry import Damaged, Entry, Part

KINDS = RESULTS, CHECKPOINTS = "results", "checkpoints"
DEFAULT_CAP = "20GiB"
_ENTRY, _PARTIAL = ".entry", ".partial"
_ABANDONED_AFTER = 600  # seconds without a write


class StoredFile(NamedTuple):
    path: Path
    nbytes: int
    used_at: float


class Store:
    """Whatever keeps it from working is an OSError that names the cause."""

    def __init__(self) -> None:
        given = os.environ.get("GPUCELLS_CACHE_DIR") or platformdirs.user_cache_dir("gpucells", False)
        self.root = Path(given).expanduser().absolute()

    @property
    def cap(self) -> int:
        text = os.environ.get("GPUCELLS_CACHE_SIZE") or DEFAULT_CAP
        with contextlib.suppress(ValueError):
            if not (size := parse_size(text)).relative:
                return size.of(0)
        raise OSError(f"GPUCELLS_CACHE_SIZE is '{text}', and must be a size such as {DEFAULT_CAP}")

    def find(self, kind: str, prefix: str = "", suffix: str = _ENTRY) -> list[StoredFile]:
        """Most recently used first."""
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.root / kind) as files:
            for file in files:
                if file.name.startswith(prefix) and file.name.endswith(suffix):
                    with contextlib.suppress(FileNotFoundError):
                        status = file.stat()
                        found.append(StoredFile(Path(file.path), status.st_size, status.st_mtime))
        return sorted(found, key=lambda each: -each.used_at)

    def path(self, kind: str, name: str) -> Path:
        return self.root / kind / f"{name}{_ENTRY}"

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[Entry]:
        """A damaged result is deleted. A checkpoint stays until the next is saved."""
        with open(path, "rb") as file:
            _require_private(path, os.fstat(file.fileno()))
            try:
                yield Entry(file)
            except Damaged:
                if path.parent.name == RESULTS:
                    remove(path)
                raise

    def put(self, kind: str, name: str, about: dict[str, Any], parts: list[Part]) -> None:
        nbytes = sum(part.nbytes for part in parts)
        self._check_space(kind, nbytes)
        folder = self.prepare(kind)
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=folder)
        try:
            with open(descriptor, "wb") as file:
                entry.write(file, about, parts)
                file.flush()
                os.fsync(descriptor)
            os.replace(partial, self.path(kind, name))
        finally:
            remove(Path(partial))
        self._evict(keep=self.path(kind, name))

    def partial_files(self, kind: str) -> list[StoredFile]:
        return self.find(kind, suffix=_PARTIAL)

    def prepare(self, kind: str) -> Path:
        for folder in (self.root, self.root / kind):
            folder.mkdir(0o700, parents=True, exist_ok=True)
        _require_private(folder, folder.stat())
        for partial in self.partial_files(kind):
            if partial.used_at < time.time() - _ABANDONED_AFTER:
                remove(partial.path)
        return folder

    def _space_for_results(self) -> int:
        return self.cap - sum(each.nbytes for each in self.find(CHECKPOINTS))

    def _check_space(self, kind: str, nbytes: int) -> None:
        if kind == RESULTS and nbytes > (room := self._space_for_results()):
            raise OSError(
                f"they take {size_text(nbytes)}, and the store has room for {size_text(max(0, room))}. "
                "Raise GPUCELLS_CACHE_SIZE"
            )

    def _evict(self, keep: Path) -> None:
        with contextlib.suppress(OSError):  # what was asked for is done
            room = self._space_for_results()
            for each in self.find(RESULTS):
                room -= each.nbytes
                if room < 0 and each.path != keep:
                    remove(each.path)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # a read-only store still gives hits
        os.utime(path)


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _require_private(path: Path, status: os.stat_result) -> None:
    """Entries are pickles, so whoever can write one can run code."""
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(
            f"another user can write to {path}. Set GPUCELLS_CACHE_DIR to a folder that only you can write to"
        )


def trouble(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error)
