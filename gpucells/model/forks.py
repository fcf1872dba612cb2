"""A forked child, such as a loader's worker, has one thread. What the others held would never be released."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, TypeVar

T = TypeVar("T")
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_in_child = False


def in_child() -> bool:
    """Whether this process is a fork of the one that imported gpucells."""
    return _in_child


def lock() -> threading.Lock:
    return freed_in_child(threading.Lock())


def rlock() -> threading.RLock:
    return freed_in_child(threading.RLock())


def freed_in_child(lock: T) -> T:
    _locks.add(lock)
    return lock


def _after_fork() -> None:
    global _in_child
    _in_child = True
    for each in list(_locks):
        if not getattr(each, "_is_owned", bool)():  # the thread that forked will release its own
            each._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
