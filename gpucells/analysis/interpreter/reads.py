"""The tracer's reads of live objects. Each is observed, or a trace could be used again after a change."""

from __future__ import annotations

import dataclasses
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType
from typing import Any, NamedTuple

from gpucells.analysis.interpreter.values import ANY_KEY, Value
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.observations import observed
from gpucells.model.objects import Region, Survey
from gpucells.model.shallow import attributes, class_member

_TORCH_TABLES = ("_parameters", "_buffers", "_modules")
_SURVEY_FIELDS = [field.name for field in dataclasses.fields(Survey)]

_MOST_ITEMS = 1000  # of a collection or a string that may hold queries


def listed(found: Iterable[object] | None) -> Iterable[object]:
    return (None,) if found is None else (True, *found)


def _pairs(table: Mapping[Any, object] | None) -> Iterable[object]:
    return listed(None if table is None else (*table, *table.values()))


# Variables


class Unsettled(NamedTuple):
    """A variable that an unfinished task may bind."""

    things: list[object]
    pending: Value


@observed(symbolic=True)
def variable(world: World, name: str) -> Any:
    things, pending = world.lookup(name)
    return Unsettled(things, pending) if pending or things[1:] else things[0] if things else names.MISSING


@observed(listed)
def stored_by_others(world: World, thing: object) -> list[dict[Hashable, Value]]:
    return [stores[id(thing)] for stores in world.stores if id(thing) in stores]


@observed(listed)
def stored_by_others_within(world: World, found: Survey) -> list[dict[Hashable, Value]]:
    inside = found.everything.objects
    return [stores[key] for stores in world.stores for key in stores if key in inside]


@observed(_pairs)
def own_classes(world: World) -> dict[str, type]:
    namespace, inspector = world.notebook.namespace, world.notebook.inspector
    return {k: v for k, v in list(namespace.items()) if names.is_class(v) and inspector.is_own(v)}


@observed(lambda found: found)
def strings_with(world: World, part: str) -> list[str]:
    """Among the notebook's variables and their items, two levels deep, apart from IPython's history."""
    level: list[Any] = [v for k, v in world.notebook.namespace.copy().items() if k != "In" and k[:1] != "_"]
    found = set[str]()
    for depth in range(3):
        if depth:
            collections = {id(each): each for each in level if type(each) in (list, tuple, set, dict)}
            level = gc.get_referents(*(each for each in collections.values() if len(each) <= _MOST_ITEMS))
        found.update(each for each in level if type(each) is str and part in each[:_MOST_ITEMS])
    return sorted(found)


@observed(symbolic=True)
def in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet filled
        return names.MISSING


# Surveys


def _of_survey(found: Survey) -> Iterator[object]:
    yield found
    for name in _SURVEY_FIELDS:
        value = getattr(found, name)
        if isinstance(value, Region):
            yield from (value, bool(value))
            groups: list[Any] = [value.objects.values(), value.unwalked]
        elif isinstance(value, dict):
            groups = [value, *(each if type(each) is list else [each] for each in value.values())]
        else:
            groups = [value if isinstance(value, list | set) else [value]]
        for group in groups:
            yield len(group)
            yield from sorted(group, key=_in_any_order) if type(group) is set else group


def _in_any_order(thing: object) -> tuple[str, int]:
    return (thing, 0) if type(thing) is str else ("", id(thing))


@observed(_of_survey)
def survey(world: World, thing: object) -> Survey:
    if id(thing) not in world.surveys:
        world.surveys[id(thing)] = thing, world.notebook.inspector.survey(thing)
    return world.surveys[id(thing)][1]


@observed(sorted)
def paths_within(world: World, thing: object) -> set[str]:
    found = world.notebook.inspector.paths_within(survey(world, thing))
    return found.union(each for each in thing[:64] if type(each) is str) if type(thing) is tuple else found


@observed(lambda region: (region, bool(region)))
def lacking(found: Survey, key: Hashable) -> Region:
    """The `defaultdict`s in there that do not have the key."""
    inside = found.containers
    if defaultdict not in inside.types:
        return Region()
    tables: dict[int, object] = {
        at: each for at, each in inside.objects.items() if type(each) is defaultdict and key not in each
    }
    return Region(tables, types={defaultdict}, unwalked=inside.unwalked & {defaultdict})


@observed()
def has_switch(found: Survey, key: str) -> bool:
    """Whether a dict in there has True or an array under this key."""
    values = (dict.get(each, key) for each in found.containers.objects.values() if isinstance(each, dict))
    return any(value is True or id(value) in found.buffers.objects for value in values)


@observed()
def without(region: Region, other: Region) -> Region:
    return region.without(other)


# Attributes


@observed(symbolic=True)
def attribute(thing: object, name: str) -> Any:
    """One that the instance has itself, or MISSING."""
    found = _in_tables(thing, name)
    if found is names.MISSING and is_field_getter(class_member(type(thing), name)):
        return getattr(thing, name, names.MISSING)
    return found


def _in_tables(thing: object, name: str) -> Any:
    state = attributes(thing)
    found = state.get(name, names.MISSING)
    for table in _TORCH_TABLES if state else ():
        if found is names.MISSING and isinstance(held := state.get(table), dict):
            found = held.get(name, names.MISSING)
    return found


@observed(listed)
def attributes_within(world: World, thing: object, name: str) -> list[object]:
    """The different values that all objects in there have for one attribute."""
    if (known := world.attributes.get((id(thing), name))) is None:
        inside = survey(world, thing).everything.objects.values()
        classes = {id(cls): cls for cls in map(type, inside) if not issubclass(cls, type)}
        readers = {key: _reader(cls, name) for key, cls in classes.items()}
        values = [read(each, name) for each in inside if (read := readers.get(id(type(each))))]
        known = list({id(each): each for each in values if each is not names.MISSING}.values())
        world.attributes[id(thing), name] = known
    return known


def _reader(cls: type, name: str) -> Callable[[object, str], object]:
    return attribute if is_field_getter(class_member(cls, name)) else _in_tables


def is_field_getter(member: object) -> bool:
    return type(member) is MemberDescriptorType or type(member).__name__ == "_tuplegetter"


@observed(_pairs)
def table_of(thing: object, name: str) -> dict[Any, object]:
    """A copy of a dict or a list that is an attribute, such as a module's layers."""
    held = vars(thing).get(name) or {}
    return dict(held) if isinstance(held, dict) else dict(enumerate(held))


# Collections


@observed(symbolic=True)
def item(table: Any, key: Hashable) -> Any:
    return dict.get(table, key, names.MISSING)


@observed(listed)
def item_at(sequence: Any, position: int) -> Any:
    """In a slice, which is empty if there is none."""
    return sequence[position : position + 1 or None]


@observed(listed)
def keys(table: Any, most: float) -> list[Any] | None:
    return list(dict.keys(table)) if len(table) <= most else None


@observed(listed)
def values(collection: Any, most: int, most_with_classes: int) -> list[object] | None:
    """None if there are too many."""
    if len(collection) > most_with_classes:
        return None
    found = list(dict.values(collection) if isinstance(collection, dict) else collection)
    return found if len(found) <= most or any(map(names.is_class, found)) else None


@observed()
def may_lack(table: dict[Any, Any], key: Hashable) -> bool:
    return key is ANY_KEY or key not in table


# Code


@observed(_pairs)
def members(cls: Any) -> dict[str, Any]:
    table: MappingProxyType[str, Any] = vars(cls)
    return table.copy()


@observed(_pairs)
def fields(cls: Any) -> dict[str, object]:
    """Those that a data class or a named tuple declares, each with its default factory or None."""
    if declared := vars(cls).get("__dataclass_fields__"):
        factories = ((name, field.default_factory) for name, field in declared.items())
        return {name: None if each is dataclasses.MISSING else each for name, each in factories}
    return dict.fromkeys(vars(cls).get("_fields") or ())


class Innards(NamedTuple):
    code: CodeType
    namespace: dict[str, Any]
    cells: tuple[CellType, ...]
    defaults: dict[str, object]


@observed(lambda found: itertools.chain((found.code, found.namespace), found.cells, _pairs(found.defaults)))
def innards(function: FunctionType) -> Innards:
    code, given = function.__code__, function.__defaults__ or ()
    positional = code.co_varnames[code.co_argcount - len(given) : code.co_argcount]
    defaults = {**dict(zip(positional, given, strict=False)), **(function.__kwdefaults__ or {})}
    return Innards(code, function.__globals__, function.__closure__ or (), defaults)


@observed(listed)
def variants(function: Any) -> list[object]:
    """Those that are registered with a `functools.singledispatch` function."""
    registry = vars(function).get("registry")
    return list(registry.values()) if type(registry) is MappingProxyType else []


@observed()
def wrapped(function: Any) -> Any:
    return getattr(function, "__dict__", {}).get("__wrapped__")
