"""Pickles in which objects keep their identity from one to the next, and memory travels apart."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import io
import logging
import marshal
import pickle
import pkgutil
import sys
import weakref
from collections.abc import Container, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from gpucells.model.errors import VariableLost
from gpucells.model.objects import is_memoised
from gpucells.model.shallow import SCALARS
from gpucells.patching.stand_ins import random_module_of
from gpucells.serialize import frames, layout, lazy_types
from gpucells.tensors import buffers
from gpucells.tensors.blocks import Extent

_FUNCTION_PARTS = "__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __dict__".split()
# Each process has its own of these.
_FIXTURES = {
    "stdout": ("sys", "stdout"),
    "stderr": ("sys", "stderr"),
    "random": ("random", "_inst"),
    "numpy": ("numpy.random.mtrand", "_rand"),
    "torch": ("torch", "default_generator"),
    "missing": ("dataclasses", "MISSING"),
}
_NAMESPACE = "namespace"


class TravelError(Exception):
    """One variable could not be pickled or unpickled."""

    def __init__(self, name: str, culprit: type | None) -> None:
        self.name = name
        self.culprit = culprit


class Stranded:
    """Takes the place of an object that could not leave its worker."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __repr__(self) -> str:
        return f"<a {self._kind} that stayed in a worker>"

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        raise VariableLost(
            f"This {self._kind} was made in a worker, and cannot leave it. Use it in the cell that makes it, "
            "or run that cell with `--backend thread`."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __call__ = __iter__ = __next__ = __getitem__ = __enter__ = __exit__ = __bool__ = _refuse


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, namespace: dict[str, Any], known: dict[int, int], stay: Container[int] = ()) -> None:
        """By id: the keys of the objects that the other side has already, and the objects to strand."""
        self._file = io.BytesIO()
        super().__init__(self._file, pickle.HIGHEST_PROTOCOL)
        self.extents: list[Extent] = []
        self.codes: list[CodeType] = []  # of the notebook's functions
        self.modules: list[ModuleType] = []
        self.last: type = object  # when pickling fails, this is the type at fault
        self.stranded: list[str] = []
        self._stay = stay
        self._namespace = namespace
        self._known = known
        self._fixtures = {id(thing): name for name, thing in _fixtures(namespace)}

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, value: object) -> None:
        with buffers.without_overrides():
            self.dump(value)

    def close(self) -> tuple[bytes, dict[int, object]]:
        """The pickles, and by their place in the memo, the objects that were not made just for them."""
        table = {at: thing for at, thing in self.memo.copy().values() if type(thing) not in (str, bytes)}
        self.clear_memo()
        size = -1
        while size != len(table):
            size = len(table)
            for at in list(table):
                if sys.getrefcount(table[at]) <= 2:  # the table's reference, and the argument
                    del table[at]
        return self._file.getvalue(), table

    def persistent_id(self, thing: object) -> int | str | None:
        if type(thing) is Extent:
            self.extents.append(thing)
            return -len(self.extents)
        key = self._known.get(id(thing))
        return self._fixtures.get(id(thing)) if key is None else key

    def reducer_override(self, thing: Any) -> Any:
        cls = self.last = type(thing)
        if id(thing) in self._stay:
            self.stranded.append(cls.__name__)
            return Stranded, (cls.__name__,)
        if module := random_module_of(thing):  # a copy of it would not be redirected
            return pkgutil.resolve_name, (f"{module}:{thing.__name__}",)
        if cls is FunctionType:
            return self._reduce_function(thing) or super().reducer_override(thing)
        if issubclass(cls, type):
            return lazy_types.with_annotate(thing, _with_slots(thing, super().reducer_override(thing)))
        frames.mark_shared(thing)
        if issubclass(cls, ModuleType):
            self.modules.append(thing)
        if issubclass(cls, io.TextIOWrapper):  # cloudpickle would send its text instead
            raise TypeError("an open file cannot be pickled")
        if issubclass(cls, logging.Logger):  # cloudpickle would send only the name of one that has no other
            return thing.__reduce__()
        return _reduce_specially(thing) or lazy_types.reduce(thing) or NotImplemented

    def _goes_by_name(self, function: Any) -> bool:
        return is_importable(function)

    def _reduce_function(self, function: FunctionType) -> tuple[Any, ...] | None:
        """It keeps its real globals, where cloudpickle would give it a copy of some."""
        scope: Any = function.__globals__
        if scope is self._namespace:
            self.codes.append(function.__code__)
        elif self._goes_by_name(function):
            return None
        elif getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope:
            scope = function.__globals__["__name__"]
        else:
            return None
        parts = {name: getattr(function, name) for name in _FUNCTION_PARTS} | lazy_types.of(function)
        arguments = function.__code__, scope, lazy_types.closure(function)
        return _new_function, arguments, parts, None, None, _set_parts


def can_pickle(thing: object, namespace: dict[str, Any], known: dict[int, int]) -> bool:
    try:
        Packer(namespace, known).add(thing)
    except Exception:
        return False
    return True


def unable_to_travel(value: object, namespace: dict[str, Any], known: dict[int, int]) -> dict[int, object]:
    """By id, the objects to strand so that the rest can go. A library's object goes whole or not at all."""
    found: dict[int, object] = {}
    pending, seen = [value], {id(value)}
    while pending:
        thing = pending.pop()
        if type(thing) in SCALARS or can_pickle(thing, namespace, known):
            continue
        is_own = type(thing).__module__ == "__main__" and hasattr(thing, "__dict__")
        if isinstance(thing, list | tuple | dict | set):
            parts = gc.get_referents(thing)
        elif is_own and type(thing).__reduce_ex__ is object.__reduce_ex__:
            parts = list(vars(thing).values())
        else:
            found[id(thing)], parts = thing, []
        pending += [part for part in parts if id(part) not in seen]
        seen.update(map(id, parts))
    return found


class Unpacker(pickle.Unpickler):
    def __init__(
        self, data: bytes, namespace: dict[str, Any], known: dict[int, object], extents: list[Extent]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._namespace = namespace
        self._known = known
        self._extents = extents

    def persistent_load(self, key: int | str) -> object:
        if isinstance(key, int):
            return self._extents[-key - 1] if key < 0 else self._known[key]
        if key == _NAMESPACE:
            return self._namespace
        module, name = _FIXTURES[key]
        return _unproxied(getattr(importlib.import_module(module), name))


def _unproxied(thing: Any) -> object:
    return getattr(thing, "real", thing)  # while tasks run, numpy's generator is behind a proxy


def _fixtures(namespace: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield _NAMESPACE, namespace
    for key, (module, name) in _FIXTURES.items():
        if (thing := getattr(sys.modules.get(module), "__dict__", {}).get(name)) is not None:
            yield key, thing
            yield key, _unproxied(thing)


def reduce_plainly(thing: Any) -> Any:
    reducer = Packer.dispatch_table.get(type(thing))
    return reducer(thing) if reducer else thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def reduce_memoised(function: Any) -> tuple[Any, ...]:
    """Without what it remembers."""
    return _memoise, (function.__wrapped__, function.cache_parameters())


def _reduce_specially(thing: Any) -> tuple[Any, ...] | None:
    cls = type(thing)
    if layout.is_plain_tensor(thing):
        return layout.reduce_tensor(thing)
    if layout.is_plain_array(thing):
        return layout.reduce_array(thing)
    if cls is CodeType:  # cloudpickle may drop the filename, by which source and tracebacks go
        return marshal.loads, (marshal.dumps(thing),)
    if cls is CellType:
        return _new_cell, (), cell_contents(thing), None, None, fill_cell
    if cls is weakref.ref and (target := thing()) is not None:
        return weakref.ref, (target,)
    if is_memoised(thing) and not is_importable(thing):
        return reduce_memoised(thing)
    if is_optimizer(thing):  # its own pickle drops hooks, and what schedulers have put on it
        return object.__new__, (cls,), {**vars(thing)}, None, None, _set_attributes
    return None


def _with_slots(cls: type, reduced: Any) -> Any:
    """cloudpickle would give the copy a `__dict__`, and its instances would not fit the original."""
    makes_its_own = NamedTuple in vars(cls).get("__orig_bases__", ())
    if "__slots__" in vars(cls) and isinstance(reduced, tuple) and not makes_its_own:
        for members in reduced[1][3:4]:
            if isinstance(members, dict):
                members["__slots__"] = vars(cls)["__slots__"]
    return reduced


def is_optimizer(thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get("torch.optim"), "Optimizer", ()))


def is_importable(function: Any) -> bool:
    module = sys.modules.get(function.__module__) if function.__module__ != "__main__" else None
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, function.__qualname__.split("."), module) is function
    return False


def _new_function(code: CodeType, scope: Any, closure: Any) -> FunctionType:
    scope = vars(importlib.import_module(scope)) if isinstance(scope, str) else scope
    return FunctionType(code, scope, closure=closure)


def _set_parts(function: FunctionType, parts: dict[str, Any]) -> None:
    for name, value in parts.items():
        setattr(function, name, value)


def _set_attributes(thing: Any, attributes: dict[str, Any]) -> None:
    vars(thing).update(attributes)
    thing._patch_step_function()


def _new_cell() -> CellType:
    return CellType()


def cell_contents(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


def fill_cell(cell: CellType, contents: list[object]) -> None:
    if contents:
        cell.cell_contents = contents[0]
    elif cell_contents(cell):
        del cell.cell_contents


def _memoise(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
