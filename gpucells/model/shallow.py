"""One level of an object's state, read and compared without running any of the object's code."""

from __future__ import annotations

import weakref
from types import MappingProxyType
from typing import Any

SCALARS = (bool, int, float, complex, str, bytes, type(None))
_TABLES = (dict, MappingProxyType)  # a class can put anything under the name `__dict__`


def attributes(thing: object) -> dict[str, Any]:
    """Unlike `vars`, this wakes no lazy module and asks no proxy. It is the table itself, not a copy."""
    try:
        found: dict[str, Any] = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if issubclass(type(found), _TABLES) else {}


def class_member(cls: type, name: str) -> Any:
    """As the class or its nearest base stores it, and so not bound. None if there is none."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


def is_same(old: Any, new: Any) -> bool:
    """Scalars count by value, and all else by identity."""
    if old is new or type(old) is not type(new) or type(old) not in SCALARS:
        return old is new
    return bool(old == new) and (type(old) not in (float, complex) or repr(old) == repr(new))  # -0.0


def referent(weak: Any) -> object:
    """Of a weak reference or proxy. None once it is gone."""
    if type(weak) not in weakref.ProxyTypes:
        return weakref.ref.__call__(weak)
    try:
        return weak.__sizeof__.__self__  # a proxy passes every lookup on
    except (ReferenceError, AttributeError):  # the latter for a class
        return None
