"""Compiled code finds its streams and events in a table of Dynamo's, which each call fills anew.

The process has one such table, so a task would get another's streams, or none. Each task gets its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpucells.isolation.compiled import never_compiled
from gpucells.model.context import current_task
from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

_TABLE = "index_to_external_object_weakref"  # a dict, or from torch 2.16 a list
_PASSED_ON = "__iter__", "__len__", "__setitem__", "append", "clear", "items"


class _Objects:
    def __init__(self, references: Any, made: list[Any]) -> None:
        self.references = references
        self.made = made  # by compiled code, for which Dynamo keeps them alive

    def hold(self) -> None:
        """The shared table is left as it is without gpucells."""


class _OfATask(_Objects):
    """torch 2.11 frees a stream without clearing its weak references, so these must go before it does."""

    def hold(self) -> None:
        self._held = [reference() for reference in self.references.values()]

    def __del__(self) -> None:
        self.references.clear()


class _Tables:
    def __init__(self, shared: _Objects) -> None:
        self._shared = self._latest = shared

    def own(self) -> _Objects:
        if not (task := current_task()) or task.foreground:
            return self._shared
        task.compiled_objects = own = task.compiled_objects or _OfATask(type(self._shared.references)(), [])
        return own

    def to_look_in(self) -> Any:
        """In torch 2.11 a backward pass reads what the forward pass left, which may be another cell's."""
        return self.own().references or self._latest.references

    def update(self, references: Any) -> None:
        self._latest = own = self.own()
        own.references.update(references)
        own.hold()


def keep_apart(patches: Patches) -> None:
    patches.when_supported(table.COMPILED_OBJECTS, functools.partial(_replace, patches))


def _replace(patches: Patches, inputs: Any) -> None:
    shared = getattr(inputs, _TABLE)
    tables = _Tables(_Objects(shared, inputs.keep_alive))
    references = _proxy(
        dict.fromkeys(_PASSED_ON, lambda: tables.own().references)
        | {"__contains__": tables.to_look_in, "__getitem__": tables.to_look_in, "update": lambda: tables}
    )
    patches.set(inputs, _TABLE, references)
    patches.set(inputs, "keep_alive", _proxy(dict.fromkeys(_PASSED_ON, lambda: tables.own().made)))

    def rebind(to: object) -> None:
        """From torch 2.14 this module imports the table by name, before now or later."""
        if hasattr(wrappers := loaded("torch._functorch._aot_autograd.runtime_wrappers"), _TABLE):
            setattr(wrappers, _TABLE, to)

    rebind(references)
    patches.on_undo(lambda: rebind(shared))


def _proxy(targets: dict[str, Callable[[], object]]) -> object:
    """Each of its methods is that of whatever the method's target gives at the time."""

    def method(name: str) -> Callable[..., Any]:
        return never_compiled(lambda _, *args: getattr(targets[name](), name)(*args))

    return type("PerTask", (), {name: method(name) for name in targets})()
