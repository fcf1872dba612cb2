"""Telling the user's code from a library's, and one version of it from another, without running any."""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from gpucells.model.modules import is_own_file
from gpucells.model.shallow import SCALARS, attributes
from gpucells.serialize.pickler import cell_contents

# Python's own ways of making a member out of functions, and where each keeps them.
BINDERS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__",),
    property: ("fget", "fset"),
    functools.partial: ("func",),
    functools.partialmethod: ("func",),
}
# Not even when built from source, nor the modules that they generate: their globals describe the process.
_NEVER_OWN = frozenset("__main__ __mp_main__ cupy IPython matplotlib numpy pandas ray torch triton".split())
_WRAPPED = ("__wrapped__", "func", "fn", "py_func")
_DEEPEST = 8


@functools.cache
def may_be_own(name: str, file: str) -> bool:
    return file.endswith(".py") and is_own_file(file) and name.partition(".")[0] not in _NEVER_OWN


def is_own_source(module: object) -> bool:
    """Whether it is one of the user's modules, and written in Python."""
    return issubclass(type(module), ModuleType) and _is_own_scope(attributes(module))


def _is_own_scope(scope: dict[str, Any]) -> bool:
    name, file = scope.get("__name__"), scope.get("__file__")
    return type(name) is str and type(file) is str and may_be_own(name, file)


def is_users(thing: Any, depth: int = 3) -> bool:
    """Whether it is a function or class of the notebook or of the user's modules, or wraps one."""
    cls = type(thing)
    if issubclass(cls, type):
        name = vars(thing).get("__module__")
        return type(name) is str and (name == "__main__" or is_own_source(sys.modules.get(name)))
    if cls is FunctionType and (
        thing.__globals__.get("__name__") == "__main__" or _is_own_scope(thing.__globals__)
    ):
        return True
    return depth > 0 and any(is_users(each, depth - 1) for each in inside(thing))


def inside(thing: Any) -> Iterator[object]:
    for name in BINDERS.get(type(thing), ()):
        yield getattr(thing, name)
    if type(thing) is FunctionType and not str(thing.__globals__.get("__name__")).startswith("gpucells."):
        for cell in thing.__closure__ or ():
            yield from (each for each in cell_contents(cell) if callable(each))
    if (inner := wrapped(thing)) is not None:
        yield inner


def wrapped(thing: object) -> Any:
    """The function that a decorator has hidden."""
    table = {} if issubclass(type(thing), type) else attributes(thing)
    found = (table.get(name) for name in _WRAPPED)
    return next((each for each in found if callable(each)), None)


def shape(thing: Any) -> tuple[object, ...]:
    """What a worker takes from its own import and cannot set. It is equal in every process."""
    if issubclass(type(thing), type):
        members = vars(thing)
        values = [_text(each.value) for each in members.get("_member_map_", {}).values()]
        names = ("__slots__", "__dataclass_fields__", "_fields", "_member_map_")
        fields = [
            sorted(each) for name in names if isinstance(each := members.get(name), dict | list | tuple)
        ]
        return [base.__qualname__ for base in thing.__bases__], fields, values
    found: list[object] = []
    while thing is not None and len(found) < _DEEPEST:
        found.append(type(thing).__qualname__)
        if type(thing) is FunctionType and is_users(thing, 0):
            defaults = [*(thing.__defaults__ or ()), *(thing.__kwdefaults__ or {}).values()]
            found.append(zlib.crc32(repr((_text(thing.__code__), list(map(_text, defaults)))).encode()))
        thing = wrapped(thing)
    return tuple(found)


def _text(constant: Any) -> object:
    if isinstance(constant, CodeType):
        return constant.co_code, constant.co_names, list(map(_text, constant.co_consts))
    if type(constant) in (tuple, frozenset):
        parts = [repr(_text(each)) for each in constant]
        return sorted(parts) if type(constant) is frozenset else parts
    with contextlib.suppress(ValueError):  # an integer with too many digits
        return repr(constant) if type(constant) in SCALARS else None
    return None
