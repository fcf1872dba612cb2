"""A finished trace with numbers in place of live objects and symbols, from which others are made."""

from __future__ import annotations

import ast
import dataclasses
import enum
import io
import pickle
import re
from collections.abc import Hashable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from gpucells.analysis.interpreter.world import Stores, Trace
from gpucells.analysis.observations import Log, Symbol, is_scalar
from gpucells.model.claims import Claims, Setting, Touch
from gpucells.model.objects import Region

from gpucells.analysis.interpreter.values import (  # isort: skip
    NOTHING, NUMBER, UNBOUND, UNKNOWN, Arguments, Bound, DerivedText, Fresh, Function, GlobalVariable,
    Library, Live, Method, Module, Parameter, Part, Scope, Text, Value, join, reachable,
)  # fmt: skip

_MARKERS = frozenset(map(id, NUMBER | UNBOUND | UNKNOWN))
_IMMUTABLE = (Arguments, Bound, Library, Method, Part, Text)  # hashed, and so made whole
_AS_USUAL = (Fresh, Function, Scope, Trace, object)
_FILES = ("files_read", "files_written", "folders")


class Template(NamedTuple):
    pickled: bytes
    constants: list[object]  # syntax trees and markers


@dataclasses.dataclass(slots=True)
class _Place:
    number: int


def make(trace: Trace, log: Log, names: dict[str, Symbol], maker: object) -> Template | None:
    """None if the trace holds something that was not observed. `names` are the cell's variables."""
    pickler = _Pickler(file := io.BytesIO(), log, names, maker)
    try:
        pickler.dump(pickler.prepared(trace))
    except (pickle.PicklingError, RecursionError):
        return None
    return Template(file.getvalue(), pickler.constants)


def fill(template: Template, things: list[object]) -> Trace:
    unpickler = _Unpickler(io.BytesIO(template.pickled))
    unpickler.places = [*things, *reversed(template.constants)]
    trace, stores = unpickler.load()
    trace.stores = {id(thing): _merged(pairs) for thing, pairs in stores}
    return trace  # type: ignore[no-any-return]


def settle(trace: Trace) -> None:
    """Put the values in place of the symbols among its files and keys."""
    for claims in (trace.total, *trace.steps):
        for name in _FILES:
            setattr(claims, name, set(map(_value, getattr(claims, name))))
        claims.files_assumed = {_value(path): by for path, by in claims.files_assumed.items()}
    stores: Stores = trace.stores
    for at, table in stores.items():
        stores[at] = _merged((_value(key), value) for key, value in table.items())


def _value(thing: Any) -> Any:
    return thing.value if type(thing) is Symbol else thing


def _merged(pairs: Iterable[tuple[Hashable, Value]]) -> dict[Hashable, Value]:
    table: dict[Hashable, Value] = {}
    for key, value in pairs:
        table[key] = table.get(key, NOTHING) | value
    return table


def words_in_reasons(trace: Trace) -> set[str]:
    """A variable that a message speaks of must keep its name."""
    texts: list[object] = []
    for claims in trace.steps:
        texts += (touch.by for touch in claims.changes)
        for value in _fields(claims):
            texts += value.values() if isinstance(value, dict) else [value]
    return {word for text in texts if isinstance(text, str) for word in re.findall(r"\w+", text)}


def _fields(thing: Any) -> tuple[Any, ...]:
    return tuple(getattr(thing, field.name) for field in dataclasses.fields(thing))


def _region(things: list[object], types: list[type]) -> Region:
    return Region({id(thing): thing for thing in things}, types=set(types))


class _Unpickler(pickle.Unpickler):
    places: list[object]

    def persistent_load(self, number: int) -> object:
        return self.places[number]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, log: Log, names: dict[str, Symbol], maker: object) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.constants: list[object] = []
        self._log, self._names = log, names
        self._its_own = {id(maker)}  # markers of which each trace has new ones

    def prepared(self, trace: Trace) -> object:
        given: dict[str, list[Value]] = {}
        for name, value in trace.calls:
            given.setdefault(name, []).append(value)
        stores = [(self._numbered(at), list(table.items())) for at, table in trace.stores.items()]
        return dataclasses.replace(
            trace,
            outputs={self._name(name): value for name, value in trace.outputs.items()},
            stores={},
            doubtful=set(map(self._name, trace.doubtful)),
            deleted=set(map(self._name, trace.deleted)),
            calls=[(name, _objects_in(join(values))) for name, values in given.items()],
        ), stores

    def _name(self, name: str) -> Any:
        return self._names.get(name, name)

    def _numbered(self, key: int) -> _Place:
        if (number := self._log.numbers.get(key)) is None:
            raise pickle.PicklingError
        return _Place(number)

    def _constant(self, thing: object) -> _Place:
        self.constants.append(thing)
        return _Place(-len(self.constants))

    def _live(self, thing: object) -> object:
        if type(thing) is GlobalVariable:
            return self._constant(thing)
        return thing if is_scalar(thing) else self._numbered(id(thing))

    def persistent_id(self, thing: Any) -> int | None:
        cls = type(thing)
        if cls is _Place or cls is Symbol:
            return int(thing.number)
        if cls is Region or (is_node := isinstance(thing, ast.AST)):
            if (number := self._log.numbers.get(id(thing))) is not None or cls is Region:
                return number
        is_marker = id(thing) in _MARKERS or (cls is object and id(thing) not in self._its_own)
        # A node with no line was made up by the tracer, from parts of this cell.
        if is_marker or (is_node and hasattr(thing, "lineno")):
            return self._constant(thing).number
        return None

    def reducer_override(self, thing: Any) -> Any:
        cls = type(thing)
        if cls is Live:
            return Live, (self._live(thing.thing), self._name(thing.variable))
        if cls is Parameter:
            return Live, (thing.symbol, self._name(thing.variable))
        if cls is DerivedText:
            return Text, (thing.symbol,)
        if cls in _IMMUTABLE:
            return cls, _fields(thing)
        if cls is Module:
            return Module, (thing.name, self._live(thing.namespace))
        if cls is Touch:
            return Touch, (self._name(thing.variable), *_fields(thing)[1:])
        if cls is Region and not (thing.spans or thing.unwalked or thing.private):
            return _region, (
                list(map(self._live, thing.objects.values())),
                list(map(self._live, thing.types)),
            )
        if cls is Setting:
            self._its_own.add(id(thing.value))
            return Setting, (thing.name, thing.value, thing.seen_by, self._constant(thing.holds))
        if cls is Claims:
            reads, binds = (set(map(self._name, names)) for names in (thing.reads, thing.binds))
            return Claims, _fields(dataclasses.replace(thing, reads=reads, binds=binds))
        if cls in _AS_USUAL or isinstance(thing, type | FunctionType | enum.Enum):  # the latter are ours
            return NotImplemented
        raise pickle.PicklingError


def _objects_in(value: Value) -> Value:
    """All that the backstop wants to know of a call."""
    found = (atom for atom in reachable(value) if type(atom) is Live)
    return frozenset(atom for atom in found if not is_scalar(atom.thing))
