"""What a worker uses in the place of a part of a module's state that cannot be pickled."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from gpucells.model import forks
from gpucells.model.errors import CannotPlace
from gpucells.model.objects import is_memoised
from gpucells.model.shallow import attributes
from gpucells.serialize.pickler import Stranded
from gpucells.workers.modules.code import BINDERS, is_users, shape, wrapped
from gpucells.workers.modules.members import Address

Steps = tuple[object, ...]  # keys, indices and attributes that lead from a member to a part of it
_LOCKS: dict[str, Callable[[], object]] = {"lock": forks.lock, "RLock": forks.rlock}


class LeftBehind(Stranded):
    def __init__(self, kind: str, name: str) -> None:
        super().__init__(kind)
        self._name = name

    def __repr__(self) -> str:
        return self._refuse()  # type: ignore[no-any-return]

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        raise CannotPlace(
            f"`{self._name}` holds a {self._kind}, which cannot be sent to a worker. Make it inside this "
            "cell, or run the cell with `--backend thread`."
        )

    __call__ = __iter__ = __next__ = __getitem__ = __enter__ = __exit__ = __bool__ = __get__ = _refuse


def _parts(thing: Any) -> dict[Any, Any] | None:
    """None for a library's object, which goes whole or not at all."""
    if issubclass(type(thing), dict):
        return dict(thing)
    if issubclass(type(thing), list | tuple):
        return dict(enumerate(thing))
    cls: Any = type(thing)
    is_record = is_users(cls) and cls.__reduce_ex__ is object.__reduce_ex__
    return dict(attributes(thing)) or None if is_record else None


def is_compiled(thing: object) -> bool:
    """Whether a library has made its own object of the user's function. The worker's import has the like."""
    is_plain = type(thing) in (FunctionType, *BINDERS) or is_memoised(thing) or is_users(type(thing))
    return not is_plain and wrapped(thing) is not None and is_users(thing)


def for_parts_of(address: Address, value: object, can_go: Callable[[object], bool]) -> dict[int, Any]:
    """By id, how to pickle each part that cannot go."""
    found, seen = {}, set()
    pending: list[tuple[Steps, object]] = [((), value)]
    while pending:
        steps, thing = pending.pop()
        if id(thing) not in seen and not can_go(thing):
            seen.add(id(thing))
            if (parts := _parts(thing)) is None:
                found[id(thing)] = reduce(address, steps, thing)
            else:
                pending += [((*steps, step), part) for step, part in parts.items()]
    return found


def reduce(address: Address, steps: Steps, thing: object) -> tuple[Any, ...]:
    # A file or a generator has come some way since the import.
    may_differ = isinstance(thing, Iterator) or not all(type(step) in (str, int) for step in steps)
    steps, expected = ((), None) if may_differ else (steps, shape(thing))
    return _substitute, (address, steps, type(thing).__name__, expected)


def _substitute(address: Address, steps: Steps, kind: str, expected: object) -> object:
    """The like object that the worker's own import has made there, such as a lock or a connection."""
    try:
        thing = address.get()
        for step in steps:
            thing = (_parts(thing) or {})[step]
    except (AttributeError, KeyError):
        thing = None
    if expected is not None and shape(thing) == expected:
        return thing
    return _LOCKS[kind]() if kind in _LOCKS else LeftBehind(kind, str(address))
