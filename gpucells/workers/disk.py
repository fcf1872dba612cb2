"""One machine's files, under the paths that they have for the kernel."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpucells.model.paths import WILDCARD

CHUNK = 16 << 20


class Version(NamedTuple):
    """A copy is given all three."""

    nbytes: int
    modified: int  # nanoseconds
    mode: int


class Disk:
    def __init__(self, folder: str) -> None:
        """`folder` is the kernel's working folder. On a node that lacks it, the node's own stands for it."""
        self.written: set[str] = set()  # by a task's Python code
        self._theirs, self._ours = os.path.join(folder, ""), os.path.join(os.getcwd(), "")

    def _here(self, path: str) -> str:
        inside = os.path.join(path, "").startswith(self._theirs)
        return self._ours + path[len(self._theirs) :] if inside else path

    def for_kernel(self, path: str) -> str:
        path = os.path.abspath(path)
        return self._theirs + path[len(self._ours) :] if path.startswith(self._ours) else path

    def all_written(self) -> set[str]:
        return set(self.written)

    def versions(self, patterns: Iterable[str]) -> dict[str, Version]:
        """Of the files that match, and those in the folders that do."""
        found = {}
        for path in (path for pattern in patterns for path in _matches(self._here(pattern))):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.stat(path)).st_mode):
                    found[self.for_kernel(path)] = Version(status.st_size, status.st_mtime_ns, status.st_mode)
        return found

    def read(self, path: str, offset: int) -> bytes:
        with open(self._here(path), "rb") as file:
            file.seek(offset)
            return file.read(CHUNK)

    def write(self, path: str, token: str, data: bytes, version: Version | None) -> None:
        """Add to a draft. With the last chunk comes the version, and the draft becomes the file."""
        folder, name = os.path.split(path := os.path.realpath(self._here(path)))
        os.makedirs(folder, exist_ok=True)
        with open(draft := os.path.join(folder, f".{name[:100]}.{token}"), "ab") as file:
            file.write(data)
        if version:
            os.chmod(draft, stat.S_IMODE(version.mode) & 0o777)
            os.utime(draft, ns=(version.modified, version.modified))
            os.replace(draft, path)

    def make_folder(self, path: str) -> None:
        with contextlib.suppress(OSError):  # the task will say so, if it does write there
            os.makedirs(self._here(path), exist_ok=True)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._here(path))


def folder_of(pattern: str) -> str:
    return os.path.dirname(pattern.partition(WILDCARD)[0])


def _matches(pattern: str) -> Iterator[str]:
    if WILDCARD not in pattern and not os.path.isdir(pattern):
        yield pattern
        return
    wanted = "*".join(map(glob.escape, pattern.rstrip(os.sep).split(WILDCARD)))
    for folder, folders, names in os.walk(folder_of(pattern) if WILDCARD in pattern else pattern):
        start = pattern.partition(WILDCARD)[0]
        folders[:] = [
            n
            for n in folders
            if n[0] != "." and n != "__pycache__" and os.path.join(folder, n).startswith(start)
        ]
        paths = (os.path.join(folder, name) for name in names if name[0] != ".")
        yield from (
            each
            for each in paths
            if fnmatch.fnmatchcase(each, wanted) or fnmatch.fnmatchcase(each, f"{wanted}/*")
        )
