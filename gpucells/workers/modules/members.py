"""The attributes of modules and of their classes: which they are, where they are, and how to set them."""

from __future__ import annotations

import abc
import contextlib
import enum
import functools
import importlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpucells.execute.namespace import ABSENT
from gpucells.model.shallow import SCALARS, attributes
from gpucells.tensors import buffers
from gpucells.workers.modules.code import BINDERS, is_users

CONTAINERS = (dict, list, set, tuple, frozenset, OrderedDict, defaultdict, Counter, deque)
_DEEPEST = 8


class Address(NamedTuple):
    module: str
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.module, *self.path))

    def child(self, name: str) -> Address:
        return Address(self.module, (*self.path, name))

    def resolve(self) -> Any:
        return functools.reduce(getattr, self.path, importlib.import_module(self.module))

    @property
    def holder(self) -> Any:
        return Address(self.module, self.path[:-1]).resolve()

    def get(self) -> Any:
        """As it is stored, or ABSENT. A class's inherited members are not its own."""
        holder, name = self.holder, self.path[-1]
        if name in (table := table_of(holder)) or isinstance(holder, type):
            return table.get(name, ABSENT)
        return ABSENT if type(holder) is ModuleType else getattr(holder, name, ABSENT)

    def set(self, value: object) -> None:
        holder, name = self.holder, self.path[-1]
        if value is ABSENT:
            with contextlib.suppress(AttributeError):
                delattr(holder, name)
        elif name in attributes(holder) and not isinstance(holder, type):
            attributes(holder)[name] = value
        else:
            setattr(holder, name, value)

    def remove(self) -> None:
        self.set(ABSENT)

    def refill(self, value: Any) -> None:
        refill(self.get(), items_of(value))


def table_of(holder: object) -> Any:
    return vars(holder) if issubclass(type(holder), type) else attributes(holder)


def is_mutable_container(thing: object) -> bool:
    return issubclass(type(thing), dict | list | set | deque)


def items_of(container: Any) -> list[Any]:
    """A dict's are pairs."""
    return list(container.items() if isinstance(container, dict) else container)


def refill(container: Any, items: list[Any]) -> None:
    """Give a mutable container these items in the place of its own."""
    if isinstance(container, list):
        container[:] = items
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in items:  # a Counter's `update` would count the pairs
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def is_data(thing: Any, depth: int = _DEEPEST) -> bool:
    """Whether a copy in another process means the same: it holds no object of a library's making."""
    cls = type(thing)
    if cls in CONTAINERS:
        items = [*thing.keys(), *thing.values()] if isinstance(thing, dict) else list(thing)
        return depth > 0 and all(type(each) in SCALARS or is_data(each, depth - 1) for each in items)
    if cls in SCALARS or issubclass(cls, PurePath | enum.Enum | type | FunctionType | BuiltinFunctionType):
        return True
    return buffers.is_tensor(thing) or buffers.is_array(thing, "numpy") or is_users(cls) or is_users(thing)


def classes_of(address: Address, holder: object) -> Iterator[tuple[Address, type]]:
    """Those that are defined in it, nested ones included."""
    for name, value in list(table_of(holder).items()):
        if issubclass(type(value), type) and vars(value).get("__module__") == address.module:
            if value.__qualname__ == ".".join((inner := address.child(name)).path):
                yield inner, value
                yield from classes_of(inner, value)


def of_own_holder(holder: object) -> dict[str, Any]:
    """The state of one of the user's modules or classes, less what Python and metaclasses keep there."""
    table = dict(table_of(holder))
    if not isinstance(holder, type):
        return {name: value for name, value in table.items() if not name.startswith(("__", "@"))}
    return {name: value for name, value in table.items() if _is_state(holder, name, value)}


def _is_state(cls: type, name: str, value: object) -> bool:
    is_generated = issubclass(cls, enum.Enum | tuple)
    if type(value) is FunctionType or type(value) in BINDERS:
        return not name.startswith("__annotate") and (is_users(value) or not is_generated)
    if is_generated or name.startswith("__") or name == "_abc_impl":
        return False
    if hasattr(type(value), "__get__"):
        return is_users(value) or is_users(type(value))
    return type(cls) in (type, abc.ABCMeta) or is_data(value)
