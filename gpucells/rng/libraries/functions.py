"""Redirect a library's functions for everyone who holds them, as after `from random import shuffle`."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.patching.stand_ins import StandIn

_identity: Callable[[Any], int] = object.__hash__  # `id` would call every audit hook


class Functions:
    """A bound method stays the same object, with a stand-in inside.

    A built-in one has no inside, so it is replaced wherever a module or the notebook has a name for it.
    """

    def __init__(self, calls: list[tuple[Any, Callable[..., Any]]], namespace: dict[str, Any]) -> None:
        """`calls` pairs each function with what to call instead."""
        self._methods = [(f, f.__func__, _inside(f, call)) for f, call in calls if _can_be_changed(f)]
        pairs = [(f, StandIn(f, call)) for f, call in calls if not _can_be_changed(f)]
        self._there = _Rebinding(pairs, namespace)
        self._back = _Rebinding([(stand_in, f) for f, stand_in in pairs], namespace)

    def redirect(self, patches: Patches) -> None:
        for method, _, stand_in in self._methods:
            _set_function(method, stand_in)
        self._there.apply()
        self._back.expect(self._there.holders)
        patches.on_undo(self._restore)

    def _restore(self) -> None:
        for method, function, _ in self._methods:
            _set_function(method, function)
        self._back.apply()


def _inside(method: MethodType, call: Callable[..., Any]) -> StandIn:
    function, real = method.__func__, method.__self__

    def unless_copied(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if owner is real else function(owner, *args, **kwargs)

    return StandIn(function, unless_copied)


def _can_be_changed(function: Any) -> bool:
    return type(function) is MethodType and table.BOUND_METHODS.holds()


def _set_function(method: MethodType, function: object) -> None:
    """`__func__` is read-only. The method owns a reference to it."""
    before = method.__func__
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
    ctypes.c_void_p.from_address(id(method) + object.__basicsize__).value = id(function)
    ctypes.pythonapi.Py_DecRef(ctypes.py_object(before))


class _Rebinding:
    def __init__(self, pairs: list[tuple[Any, Any]], namespace: dict[str, Any]) -> None:
        self._old = [old for old, _ in pairs]
        self._new = {_identity(old): new for old, new in pairs}
        self._namespace = namespace
        self.holders: list[dict[str, Any]] = []
        self._searched_at: list[int] = []

    def apply(self) -> None:
        if not self._new:
            return
        # Searching all modules takes milliseconds, and a new holder shows in the count of references.
        if (counts := self._counts()) != self._searched_at:
            modules = (each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType))
            scopes = (object.__getattribute__(each, "__dict__") for each in modules)  # wakes no lazy one
            self.holders, self._searched_at = list(filter(self._holds, scopes)), counts
        for scope in filter(self._holds, (*self.holders, self._namespace)):
            scope.update(
                {k: self._new[key] for k, v in scope.copy().items() if (key := _identity(v)) in self._new}
            )

    def expect(self, holders: list[dict[str, Any]]) -> None:
        """The functions have just been put into these. That spares the first search."""
        if not self._searched_at:
            self.holders, self._searched_at = holders, self._counts()

    def _counts(self) -> list[int]:
        return [len(sys.modules), *map(sys.getrefcount, self._old)]

    def _holds(self, scope: dict[str, Any]) -> bool:
        return not self._new.keys().isdisjoint(map(_identity, list(scope.values())))
