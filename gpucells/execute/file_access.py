"""The files that a task really opens, from Python's audit events. What C code opens does not show."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from gpucells.model.context import AccessLog, current_task
from gpucells.model.modules import is_installed

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.rename", "os.remove"})
_WRITING = os.O_WRONLY | os.O_RDWR
_SYSTEM = (
    *(f"/{name}/" for name in "dev proc sys lib usr/lib usr/include".split()),
    os.path.join(sys.base_prefix, "lib", ""),
)
_SEARCHERS = (
    "importlib._bootstrap",
    "_frozen_importlib",
    "importlib.metadata",
    "importlib_metadata",
    "pkgutil",
)
_SCRATCH = ("__pycache__", "torchinductor_", ".triton", ".cupy", "joblib_memmapping_")


def start() -> AccessLog:
    listen()
    return AccessLog()


@functools.cache
def listen() -> None:
    """A hook cannot be removed, so it is added only once a task needs it."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or (task := current_task()) is None or not (task.access_log or task.on_open):
        return
    given = arguments[1 if event == "os.rename" else 0]
    caller = str(sys._getframe(1).f_globals.get("__name__"))
    if isinstance(given, int) or caller.startswith(_SEARCHERS):
        return
    path = os.fsdecode(given or ".")
    if (on_open := task.on_open) and event not in ("os.listdir", "os.scandir"):
        on_open(path, event != "open" or bool(arguments[2] & _WRITING))
    if (access_log := task.access_log) is None or not is_users(path):
        return
    if event in ("os.listdir", "os.scandir"):
        access_log.listed.add(path)
    elif event == "open" and not arguments[2] & _WRITING:
        access_log.read.setdefault(path, stamp(path))
    else:
        access_log.written.setdefault(path, stamp(path))


def is_users(path: str) -> bool:
    """Whether it may hold the user's data, and not just Python's or the system's."""
    whole = os.path.join(os.path.abspath(path), "")
    is_systems = whole.startswith(_SYSTEM) and not whole.startswith("/dev/shm/")
    return not (is_systems or is_installed(whole) or any(part in whole for part in _SCRATCH))


def stamp(path: str) -> tuple[int, ...] | None:
    """It changes when the file does. None if there is none."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
