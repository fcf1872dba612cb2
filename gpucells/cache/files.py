"""Digests of files and folders, and which of them some strings may name."""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from gpucells.cache.rules import Uncacheable
from gpucells.execute import file_access
from gpucells.model.paths import WILDCARD
from gpucells.serialize.fingerprint import digest

MOST_FILES = 20_000  # that are checked one by one; beyond that, their folders are
MOST_IN_FOLDER = 2_000_000
_FEW, _SMALL = 1_000, 1 << 30  # files and bytes; a larger folder is judged by sizes and times
_SETTLED = 2_000_000_000  # ns; two writes within a tick of the file system's clock leave the same time
_IGNORED = {"__pycache__", ".ipynb_checkpoints", ".git"}


def contents(path: str, leave_out: Callable[[str], bool] | None = None) -> str:
    """`leave_out` is asked about each file in a folder."""
    try:
        if os.path.isdir(path):
            return _folder(path, leave_out)
        if os.path.isfile(path):
            return _file(path)
    except OSError:
        return "unreadable"
    if os.path.exists(path):
        raise Uncacheable(f"it reads {path}, which is not a regular file")
    return "absent"


def listing(path: str) -> str:
    try:
        return digest(sorted(set(os.listdir(path)) - _IGNORED))
    except OSError:
        return "absent"


def _file(path: str) -> str:
    stamp = file_access.stamp(path)
    is_settled = stamp is not None and max(stamp[2:]) < time.time_ns() - _SETTLED
    return (_read if is_settled else _read.__wrapped__)(os.path.abspath(path), stamp)


@functools.lru_cache(maxsize=2 * MOST_FILES)
def _read(path: str, stamp: object) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def times(root: str) -> str:
    """Of everything in a folder."""
    return digest({path: stamp[1:] for path, stamp in _stamps(root).items()})


def _stamps(root: str) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        inner[:] = [] if real in seen else sorted(set(inner) - _IGNORED)
        seen.add(real)
        paths = (os.path.join(folder, name) for name in names)
        found |= {path: stamp for path in paths if (stamp := file_access.stamp(path))}
        if len(found) > MOST_IN_FOLDER:
            raise Uncacheable(f"it may read {root}, which has over {MOST_IN_FOLDER:,} files to check")
    return found


def _folder(root: str, leave_out: Callable[[str], bool] | None) -> str:
    found = {path: stamp for path, stamp in _stamps(root).items() if not (leave_out and leave_out(path))}
    if len(found) <= _FEW and sum(stamp[1] for stamp in found.values()) <= _SMALL:
        return digest({path: os.path.isfile(path) and _file(path) for path in found})
    return digest({path: stamp[1:3] for path, stamp in found.items()})


def named_by(strings: Mapping[str, int]) -> set[str]:
    """C code may open any of these unseen. A string that counts as 0 is a key, and names no folder."""
    here = {*listed("."), "", ".", "..", "~"}
    paths = set()
    for text, count in strings.items():
        if 0 < len(text) < 4096 and text.partition(os.sep)[0] in here:
            path = os.path.expanduser(text) if "\0" not in text else ""
            if os.path.isfile(path) or (count > 0 and os.path.isdir(path) and not is_around_us(path)):
                paths.add(path)
    return set(filter(file_access.is_users, paths))


def listed(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(folder)
    return []


def is_around_us(folder: str) -> bool:
    """Such a folder changes with every save of the notebook, and "/" is rarely meant as one."""
    real = os.path.join(os.path.realpath(folder), "")
    places = os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), "/dev/shm", "/etc", "/usr/share"
    return any(os.path.join(os.path.realpath(place), "").startswith(real) for place in places)


def matching(patterns: Iterable[str]) -> Iterator[str]:
    """For the claims that say something of the name. Paths inside the working folder are relative."""
    here = os.path.join(os.path.realpath("."), "")
    for pattern in patterns:
        if not (is_bounded(pattern) or pattern.rpartition(WILDCARD)[2].strip(os.sep)):
            continue
        wild = "*".join(map(glob.escape, pattern.split(WILDCARD)))
        for path in glob.iglob(wild) if WILDCARD in pattern else [pattern]:
            if not is_around_us(path):
                yield path.removeprefix(here)


def is_bounded(pattern: str) -> bool:
    head, wildcard, _ = pattern.partition(WILDCARD)
    return not wildcard or not (head.endswith(os.sep) and is_around_us(head)) if head else False


def condensed(paths: set[str]) -> list[str]:
    while len(paths) > MOST_FILES:
        paths = {os.path.dirname(path) or "." for path in paths}
    return sorted(paths)
