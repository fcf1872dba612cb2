"""Pickles for a worker. A name may mean something else there, so the user's functions go as they are now."""

from __future__ import annotations

import functools
import marshal
import sys
from collections.abc import Container, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gpucells.model.modules import is_own_file
from gpucells.model.objects import is_memoised
from gpucells.model.shallow import attributes
from gpucells.serialize import layout
from gpucells.serialize.pickler import Packer, can_pickle, is_importable, reduce_memoised
from gpucells.workers import library_objects, memos
from gpucells.workers.modules.code import inside, is_users
from gpucells.workers.modules.libraries import is_gpucells
from gpucells.workers.modules.members import Address

displaced: dict[Address, object] = {}  # in a worker: what the kernel's patches have taken the place of


class LivePacker(Packer):
    def __init__(
        self,
        namespace: dict[str, Any],
        known: dict[int, int],
        stay: Container[int] = (),
        substitutes: Mapping[int, Any] | None = None,
    ) -> None:
        """`substitutes` says, by id, how to pickle some objects."""
        super().__init__(namespace, known, stay)
        self.files: set[str] = set()  # of the functions from the user's modules
        self._substitutes = substitutes or {}

    def reducer_override(self, thing: Any) -> Any:
        if id(thing) in self._stay:
            return super().reducer_override(thing)
        if (substitute := self._substitutes.get(id(thing))) is not None:
            return substitute
        if layout.is_plain_tensor(thing):
            self.last = type(thing)
            return layout.reduce_tensor(thing, live=True)
        if type(thing) is CodeType and is_own_file(thing.co_filename):
            self.files.add(thing.co_filename)
            return _code, (marshal.dumps(thing),)
        if is_memoised(thing) and is_users(thing) and not self._goes_by_name(thing):
            self.last = type(thing)
            entries = [entry for entry in memos.remembered(thing) if self.can_go(entry)]
            return *reduce_memoised(thing), entries, None, None, memos.teach
        if type(thing) is functools.cached_property:  # up to Python 3.11 it holds a lock
            return functools.cached_property, (thing.func,), {"attrname": thing.attrname}
        if reduced := library_objects.reduce(thing, self.can_go):
            self.last = type(thing)
            return reduced
        if callable(thing) and (address := _patched_over(thing)):
            return _original, (address,)
        return super().reducer_override(thing)

    def can_go(self, thing: object) -> bool:
        return can_pickle(thing, self._namespace, self._known)

    def _goes_by_name(self, function: Any) -> bool:
        if not is_importable(function):
            return False
        if not is_users(function) or hasattr(function, "_torchdynamo_orig_callable"):
            return True
        if is_memoised(function):
            return not self.can_go(function.__wrapped__)
        held = function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)
        return any(held) and not self.can_go(held)


def _name_of(thing: Any) -> Address | None:
    """Of a library's function or class."""
    try:
        is_global = isinstance(getattr(thing, "__self__", None), ModuleType | None)
        address = Address(thing.__module__ or type(thing).__module__, (thing.__name__,))
    except Exception:
        return None
    is_named = is_global and type(address.module) is type(address.path[0]) is str
    return address if is_named and not (is_users(thing) or is_users(type(thing))) else None


def _patched_over(thing: Any) -> Address | None:
    """The name of a library's built-in function or class, if that now gives a patch."""
    if (type(thing) is FunctionType and not is_gpucells(thing)) or (address := _name_of(thing)) is None:
        return None  # the former can go by value
    now = attributes(sys.modules.get(address.module)).get(address.path[0], thing)
    return address if now is not thing and (is_users(now) or type(now) is functools.partial) else None


def as_unpatched(address: Address, thing: object) -> tuple[Any, ...] | None:
    """How to pickle a library's member that is back in its place. In a worker, an import's patch may be."""
    return (_original, (address,)) if callable(thing) and _name_of(thing) == address else None


def _original(address: Address) -> object:
    """If a module of the user's has patched it here too, on import, then that patch holds it."""
    found = [displaced[address] if address in displaced else address.resolve()]
    for thing in found:
        if _name_of(thing) == address:
            return thing
        held = list(inside(thing))
        if type(thing) is FunctionType:
            held += [*map(thing.__globals__.get, thing.__code__.co_names), *(thing.__defaults__ or ())]
        found += [each for each in held if callable(each) and not any(each is old for old in found)]
    raise LookupError(f"`{address}` has been replaced")


@functools.lru_cache(maxsize=1 << 14)
def _code(data: bytes) -> Any:
    """The same object for every task, since `torch.compile` keeps its work there."""
    return marshal.loads(data)
