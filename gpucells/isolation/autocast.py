"""Autocast's cache of cast weights, which the process shares and whoever leaves `autocast` empties.

A weight that is used twice gets other gradients if its cast is lost in between. So a thread that may record
gradients holds the cache until it leaves. Until then nobody enters anew, who could find casts of weights that
have since changed.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpucells.isolation.compiled import is_compiling_here, never_compiled
from gpucells.model import forks
from gpucells.model.context import current_task
from gpucells.model.errors import GPUCellsError
from gpucells.patching.patches import Patches

Owner = int | None  # a task's number, or None for the plain cells
Wait = Callable[[threading.Event, Owner], object]  # until the event is set, because of this holder
# Seconds, for a thread of no cell, which the holder may be waiting for. It would then empty the cache anyway.
_PATIENCE = 5.0
# `no_grad` goes through the first. It cannot be patched itself, since TorchScript compiles it.
_GRAD_MODES = {
    "set_grad_enabled": ("__init__", "__enter__", "__exit__"),
    "enable_grad": ("__enter__", "__exit__"),
    "inference_mode": ("__enter__", "__exit__"),
}


class _Thread(threading.local):
    outermost: tuple[Any, int] | None = None  # the block that it is in, and torch's nesting there
    first_node: int | None = None  # if that block uses the cache: autograd's count of nodes at its start
    has_entered = False  # since its last task ended, so it may well do so again


class _Reservation(NamedTuple):
    owner: Owner
    ended: threading.Event


class SharedCache:
    def __init__(self) -> None:
        # To wait now for what could not be waited for inside.
        self.before_holding: Callable[[], object] = bool
        self._lock = forks.rlock()
        self._holders: dict[int, Owner] = {}  # by thread
        self._paused: Counter[Owner] = Counter()  # cells that wait for others, and so cannot hold them up
        self._is_stale = False  # it holds casts of a thread that has left
        self._emptied = threading.Event()  # replaced each time
        self._reservation: _Reservation | None = None  # meanwhile no other cell enters
        self._entering: set[int] = set()  # threads
        self._wait: Wait = lambda event, _: event.wait()
        self._thread = _Thread()

    def is_held_here(self) -> bool:
        """Whether this thread may keep others waiting."""
        return threading.get_ident() in self._holders

    def holds_up(self, thread: int) -> bool:
        return thread in self._entering

    def reserve(self) -> None:
        """Wait now, so that this cell can enter again and again without waiting, until `release`."""
        thread, owner = self._thread, _owner()
        if not thread.has_entered or thread.first_node is not None or not _is_of_a_cell():
            return
        with self._not_holding(sys.modules["torch"]):
            while True:
                with self._lock:
                    if self._reservation is None:
                        self._reservation = _Reservation(owner, threading.Event())
                    if self._reservation.owner != owner:
                        holder, event = self._reservation
                    elif holding := self._holding():
                        holder, event, self._is_stale = holding[0], self._emptied, True
                    else:
                        return
                self._wait(event, holder)

    def release(self) -> None:
        with self._lock:
            if (reservation := self._reservation) and reservation.owner == _owner():
                self._reservation = None
                reservation.ended.set()

    def guard(self, patches: Patches, wait: Wait) -> None:
        self._wait = wait
        patches.when_imported("torch", lambda torch: self._guard(patches, torch))

    def _guard(self, patches: Patches, torch: Any) -> None:
        enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

        @functools.wraps(enter)
        @never_compiled
        def enter_in_turn(manager: Any) -> Any:
            thread = self._thread
            if forks.in_child():
                return enter(manager)
            uses_cache = getattr(manager, "_enabled", True) and getattr(manager, "_cache_enabled", True)
            shares_model = bool((task := current_task()) and task.shares_model)
            if (
                uses_cache and not shares_model and thread.first_node is None and not is_compiling_here()
            ):  # it has no real weights
                self._enter(torch)
            entered = enter(manager)
            if shares_model:
                torch.set_autocast_cache_enabled(False)  # leaving puts it back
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
        for mode, methods in _GRAD_MODES.items():
            for name in methods:
                cls = getattr(torch, mode)
                patches.set(cls, name, self._following_grad_mode(torch, getattr(cls, name)))

    def _following_grad_mode(self, torch: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        """So that a long evaluation under `autocast` and then `no_grad` holds nobody up."""

        @functools.wraps(method)
        @never_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if self._thread.first_node is not None and not forks.in_child():
                self._update_hold(torch)
            return result

        return call

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """While this cell waits for an earlier one, which may need the cache emptied in order to go on."""
        self.release()
        if not self._holders:
            yield
            return
        torch, emptied = sys.modules["torch"], self._emptied
        with self._not_holding(torch):
            yield
        if emptied.is_set() and self._has_recorded(torch):
            raise GPUCellsError(
                "This cell had to wait for an earlier task inside `autocast`, and meanwhile lost its cast "
                "weights, so its gradients could differ from top to bottom. Add `--after` with that task, or "
                "call `gpucells.wait()` before the block."
            )

    def begin_plain_cell(self) -> None:
        """An earlier cell may have entered a block for good, as some models' notebooks do."""
        if self._thread.first_node is not None:
            self._update_hold(sys.modules["torch"])

    def end_plain_cell(self) -> None:
        if self._thread.first_node is not None:
            torch = sys.modules["torch"]
            with self._lock:
                self._thread.first_node = torch.autograd._get_sequence_nr()
                self._holders.pop(threading.get_ident(), None)
                self._empty_if_free(torch)

    def leave_open_blocks(self) -> None:
        """At the end of a task, whose thread will serve others."""
        self._thread.has_entered = False
        if self._thread.outermost or self._thread.first_node is not None:
            torch = sys.modules["torch"]
            for _ in range(_depth(torch)):
                torch.autocast_decrement_nesting()
            self._leave(torch)

    def _enter(self, torch: Any) -> None:
        self._thread.has_entered = True
        if torch.is_grad_enabled():
            self.before_holding()
        with self._not_holding(torch):  # its cell's other threads may be waiting for this one
            while True:
                with self._lock:
                    if self._reservation and self._reservation.owner != _owner() and _is_of_a_cell():
                        holder, event = self._reservation
                    elif self._is_stale:
                        holder, event = next(iter(self._holding()), None), self._emptied
                    else:
                        self._thread.first_node = torch.autograd._get_sequence_nr()
                        return self._update_hold(torch)
                try:
                    self._entering.add(threading.get_ident())
                    if _is_of_a_cell():
                        self._wait(event, holder)
                    elif not event.wait(_PATIENCE):
                        self._empty(torch)
                finally:
                    self._entering.discard(threading.get_ident())

    def _has_recorded(self, torch: Any) -> bool:
        return self._thread.first_node not in (None, torch.autograd._get_sequence_nr())

    def _update_hold(self, torch: Any) -> None:
        with self._lock:
            if torch.is_grad_enabled() or self._has_recorded(torch):
                self._holders[threading.get_ident()] = _owner()
            elif self._holders.pop(threading.get_ident(), False) is not False:
                self._empty_if_free(torch)

    @contextlib.contextmanager
    def _not_holding(self, torch: Any) -> Iterator[None]:
        owner = _owner()
        with self._lock:
            self._paused[owner] += 1
        try:
            self._empty_if_free(torch)
            yield
        finally:
            with self._lock:
                self._paused -= Counter([owner])

    def _leave(self, torch: Any) -> None:
        thread = self._thread
        with self._lock:
            self._holders.pop(threading.get_ident(), None)
            self._is_stale |= thread.first_node is not None or not self._holders
            thread.outermost = thread.first_node = None
            self._empty_if_free(torch)

    def _holding(self) -> list[Owner]:
        return [owner for owner in self._holders.values() if owner not in self._paused]

    def _empty_if_free(self, torch: Any) -> None:
        with self._lock:
            if self._is_stale and not self._holding():
                self._empty(torch)

    def _empty(self, torch: Any) -> None:
        with self._lock:
            torch.clear_autocast_cache()
            self._is_stale = False
            self._emptied.set()
            self._emptied = threading.Event()


def _owner() -> Owner:
    return task.number if (task := current_task()) else None


def _is_of_a_cell() -> bool:
    return bool(current_task()) or threading.current_thread() is threading.main_thread()


def _depth(torch: Any) -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())
