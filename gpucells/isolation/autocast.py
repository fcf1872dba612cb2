"""Autocast's cache of cast weights, which the process shares and whoever leaves `autocast` empties.

A weight that is used twice gets other gradients if its cast is lost in between. So the last thread to leave
empties the cache, and until then nobody enters anew, who could find casts of weights that have since changed.
"""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from gpucells.isolation.compiled import is_compiling_here, never_compiled
from gpucells.model import forks
from gpucells.patching.patches import Patches

_LONGEST = 5.0  # seconds. A block that lasts longer is a loop and not a forward pass, and holds nobody up


class _Thread(threading.local):
    outermost: tuple[Any, int] | None = None  # the block that it is in, and torch's nesting there
    casts: bool = False  # that block, or one inside it, uses the cache


class SharedCache:
    def __init__(self, waited: Callable[[float], object]) -> None:
        """`waited` is told how long this thread had to."""
        self._waited = waited
        self._changed = threading.Condition(forks.rlock())
        self._inside: dict[int, float] = {}  # threads that are computing gradients, and until when they count
        self._is_stale = False  # it holds casts of a thread that has left
        self._thread = _Thread()

    def is_kept_here(self) -> bool:
        """Whether this thread may keep others waiting."""
        return self._inside.get(threading.get_ident(), 0) > time.monotonic()

    def guard(self, patches: Patches, torch: Any) -> None:
        enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

        @functools.wraps(enter)
        @never_compiled
        def enter_in_turn(manager: Any) -> Any:
            thread = self._thread
            if forks.in_child():
                return enter(manager)
            uses_cache = getattr(manager, "_enabled", True) and getattr(manager, "_cache_enabled", True)
            if uses_cache and not (thread.casts or is_compiling_here()):  # the compiler has no real weights
                self._enter(torch)
            entered = enter(manager)
            thread.outermost = thread.outermost or (manager, _depth(torch))
            return entered

        @functools.wraps(leave)
        @never_compiled
        def leave_in_turn(manager: Any, *error: object) -> Any:
            if self._thread.outermost != (manager, _depth(torch)):
                return leave(manager, *error)
            torch.autocast_increment_nesting()  # so that torch does not empty it
            try:
                return leave(manager, *error)
            finally:
                torch.autocast_decrement_nesting()
                self._leave(torch)

        patches.set(torch.autocast, "__enter__", enter_in_turn)
        patches.set(torch.autocast, "__exit__", leave_in_turn)

    def leave_open_blocks(self) -> None:
        """At the end of a task, whose thread will serve others."""
        if self._thread.outermost or self._thread.casts:
            torch = sys.modules["torch"]
            for _ in range(_depth(torch)):
                torch.autocast_decrement_nesting()
            self._leave(torch)

    def _enter(self, torch: Any) -> None:
        began = time.monotonic()
        with self._changed:
            while not self._empty_if_free(torch):
                self._changed.wait(0.05)  # in steps, so that a cancellation can land
            if torch.is_grad_enabled():
                self._inside[threading.get_ident()] = time.monotonic() + _LONGEST
        self._thread.casts = True
        self._waited(time.monotonic() - began)

    def _leave(self, torch: Any) -> None:
        thread = self._thread
        with self._changed:
            self._inside.pop(threading.get_ident(), None)
            self._is_stale |= thread.casts or not self._inside
            thread.outermost, thread.casts = None, False
            self._empty_if_free(torch)

    def _empty_if_free(self, torch: Any) -> bool:
        """Return whether it is now free of stale casts."""
        if self._is_stale and max(self._inside.values(), default=0) < time.monotonic():
            torch.clear_autocast_cache()
            self._is_stale = False
            self._changed.notify_all()
        return not self._is_stale


def _depth(torch: Any) -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())
