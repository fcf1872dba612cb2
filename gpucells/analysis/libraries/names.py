"""From dotted names to objects and back, importing nothing and running none of the objects' code."""

from __future__ import annotations

import functools
import inspect
import sys
from types import FunctionType, ModuleType
from typing import Any

from gpucells.analysis.observations import observed

MISSING: Any = object()
PYTHON = "python"  # the standard library, which has one description
_exports: dict[str, tuple[int, dict[str, Any]]] = {}  # by package, and how many modules there were
_PUBLIC_NAMES = {"posix": "os", "nt": "os", "posixpath": "os", "ntpath": "os", "genericpath": "os"}


@functools.lru_cache(maxsize=4096)
def package_of(dotted: str) -> str:
    root = dotted.partition(".")[0]
    return _PUBLIC_NAMES.get(root) or (root.lstrip("_") if root in sys.stdlib_module_names else root)


@functools.lru_cache(maxsize=4096)
def described_in(dotted: str) -> str:
    """The name of the description that would cover it."""
    root = dotted.partition(".")[0]
    return PYTHON if root in sys.stdlib_module_names or f"_{root}" in sys.stdlib_module_names else root


def qualified(cls: type) -> str:
    """Package and class, which stay the same when a class moves between submodules."""
    return f"{package_of(str(cls.__module__))}.{cls.__name__}"


def is_module(thing: object) -> bool:
    return issubclass(type(thing), ModuleType)  # isinstance would wake a lazy one


def is_class(thing: object) -> bool:
    return issubclass(type(thing), type)


def is_patch(thing: Any) -> bool:
    """Whether gpucells has put it in the place of a library's function."""
    module = thing.__globals__.get("__name__") if type(thing) is FunctionType else type(thing).__module__
    return str(module).startswith("gpucells.") and hasattr(thing, "__wrapped__")


def members(module: object) -> dict[str, Any]:
    found: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return found


def exports(module: object) -> dict[str, Any]:
    """With what a lazy package would give without an import. It may never have been asked for that."""
    own = members(module)
    if not (hasattr(type(module), "__getattr__") and "__all__" in own):
        return own
    then, found = _exports.get(package := own["__name__"], (0, {}))
    if then != (now := len(sys.modules)):
        inside = {name: imported(name) for name in list(sys.modules) if name.startswith(f"{package}.")}
        wanted = set(own["__all__"])
        found = {
            key: thing
            for name, each in inside.items()
            for key, thing in (list(members(each).items()) if each else ())
            if key in wanted and (is_class(thing) or type(thing) is FunctionType) and thing.__module__ == name
        }
        _exports[package] = now if all(inside.values()) else 0, found
    return found | own


@observed()
def imported(name: str) -> object | None:
    """The module, once its import has ended."""
    module = sys.modules.get(name)
    return (
        None
        if not is_module(module) or getattr(members(module).get("__spec__"), "_initializing", False)
        else module
    )


@observed()
def has(cls: object, name: str) -> bool:
    return hasattr(cls, name)


@observed()
def resolve(dotted: str) -> Any:
    """The object of that name, or MISSING if it has yet to be imported."""
    path, *steps = dotted.split(".")
    thing = sys.modules.get(path) or MISSING
    for step in steps:
        path = f"{path}.{step}"
        if is_module(thing):
            found = (members if step in members(thing) else exports)(thing).get(step, MISSING)
            thing = sys.modules.get(path) or MISSING if found is MISSING else found
        elif thing is not MISSING:
            thing = inspect.getattr_static(thing, step, MISSING)
    return thing


def signature(function: Any, is_method: bool) -> inspect.Signature | None:
    """Without a method's `self`. None where the library does not say."""
    try:
        return _signature(function, is_method)
    except (TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=4096)
def _signature(function: Any, is_method: bool) -> inspect.Signature | None:
    takes_self = isinstance(function, classmethod) or (is_method and not isinstance(function, staticmethod))
    try:
        found = inspect.signature(getattr(function, "__func__", function) if takes_self else function)
    except (TypeError, ValueError):
        return None
    parameters = list(found.parameters.values())
    if takes_self and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        return found.replace(parameters=parameters[1:])
    return found
