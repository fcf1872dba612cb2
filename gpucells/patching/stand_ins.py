"""What takes the place of a library's function while tasks run."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any

_MODULES = ("random", "numpy.random")


class StandIn:
    """It equals the original, because compilers such as numba and Dynamo look functions up in tables.

    Unlike a function, it does not become a method when a class holds it.
    """

    __slots__ = ("__call__", "__dict__", "__weakref__")  # a method would add a frame to every draw

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self.__doc__ = original.__doc__
        self.__module__ = getattr(original, "__module__", None)  # type: ignore[assignment]
        self.__call__ = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        if isinstance(self.__wrapped__, BuiltinFunctionType):
            return self.__wrapped__.__reduce__()
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)


def original(thing: Any) -> Any:
    return thing.__wrapped__ if type(thing) is StandIn else thing


def is_redirected(thing: Any) -> bool:
    """Whether it draws from the generator of the cell that calls it, wherever it is kept."""
    module = random_module_of(thing) if type(thing) in (MethodType, StandIn) else None
    return module is not None and (
        type(thing) is StandIn or getattr(sys.modules[module], thing.__name__) is thing
    )


def random_module_of(thing: Any) -> str | None:
    """The module, if this is one of its functions that draw from its hidden generator."""
    if type(thing) in (MethodType, BuiltinFunctionType, StandIn) and hasattr(thing, "__self__"):
        name = getattr(thing, "__name__", None)
        for module in _MODULES:
            if getattr(sys.modules.get(module), "__dict__", {}).get(name) == thing:
                return module
    return None
