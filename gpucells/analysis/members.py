"""The second layer of the tracer: attributes and items of values."""

from __future__ import annotations

import functools
import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from types import FunctionType, MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, cast

from gpucells.analysis import rules, texts
from gpucells.analysis.effects import Aspect, Effects
from gpucells.analysis.values import (
    ANY_KEY,
    NUMBER,
    SHARED,
    UNKNOWN,
    Arguments,
    Atom,
    Bound,
    Fresh,
    Function,
    Library,
    Live,
    Method,
    Module,
    Part,
    Text,
    Value,
    join,
    one,
    reachable,
)
from gpucells.analysis.world import World
from gpucells.libraries import names
from gpucells.libraries.catalog import catalog
from gpucells.model import bytecode, paths
from gpucells.model.objects import Kind

_FEW = 32  # the items of a larger collection are not told apart
_MISSING = object()
_PROPERTIES = ("property", "cached_property")
_TORCH_TABLES = ("_parameters", "_buffers", "_modules")
_LAYERS = {"torch.Sequential": "_modules", "torchvision.Compose": "transforms"}
_LAYERS |= dict.fromkeys(("torch.OptimizedModule", "torch.DataParallel", "torch.AveragedModel"), "_modules")
_OF_MODULES = ("torch.Sequential", "torch.ModuleList", "torch.ModuleDict")
ITEM = "<item>"  # in a library's dotted name
NOTHING: Value = frozenset()


def _is_loader(sort: str) -> bool:
    cls = names.resolve(sort)
    return names.is_class(cls) and any(entry.kind is Kind.LOADER for entry in catalog.types(cls))


def matching(tables: Iterable[dict[Hashable, Value]], key: Hashable) -> Value:
    return join(
        value for table in tables for at, value in list(table.items()) if ANY_KEY in (key, at) or at == key
    )


def part_of(value: Value) -> Value:
    return frozenset(Part(atom) if isinstance(atom, Live | Fresh) else atom for atom in value)


def lacks(atom: Atom, name: str) -> bool:
    """As `None.append` does, on a path that is not taken."""
    is_scalar = isinstance(atom, Live) and type(atom.thing) in (type(None), bool, int, float, str)
    return is_scalar and not hasattr(cast(Live, atom).thing, name)


class Members(Effects):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._copies: dict[Atom, Fresh] = {}

    # Classes

    def classes_of(self, atom: Atom) -> Value:
        if isinstance(atom, Fresh):
            return one(atom) if atom.role == "class" else atom.classes
        if isinstance(atom, Live):
            cls = atom.thing if isinstance(atom.thing, type) else type(atom.thing)
            if self.inspector.is_own(cls):
                return one(Live(cls, atom.variable))
        return NOTHING

    def ancestry(self, classes: Value) -> Iterator[Live | Fresh]:
        """The user's own classes among these and their bases, nearest first."""
        for cls in classes:
            if isinstance(cls, Fresh) and cls.role == "class":
                yield cls
                yield from self.ancestry(cls.classes)
            elif isinstance(cls, Live) and isinstance(cls.thing, type):
                yield from (
                    Live(base, cls.variable) for base in cls.thing.__mro__ if self.inspector.is_own(base)
                )

    def definitions(self, classes: Value, name: str) -> Iterator[tuple[Value, str]]:
        """Each definition of a member, with the name of the decorator that says how it binds."""
        for cls in self.ancestry(classes):
            if isinstance(cls, Fresh):
                if value := cls.fields.get(name):
                    yield value, next((a.decorated for a in value if isinstance(a, Function)), "")
                continue
            self.glance(cls)
            value, how = self._live_member(vars(cls.thing).get(name, _MISSING), cls.variable)
            if value := value | matching(self.stored(cls.thing), name):
                yield value, how

    def _live_member(self, member: Any, variable: str) -> tuple[Value, str]:
        cls = type(member)
        if cls in (staticmethod, classmethod):
            return self.wrap(member.__func__, variable), cls.__name__
        if cls is property:
            return self.wrap(member.fget, variable), "property"
        if cls is functools.cached_property:
            return self.wrap(member.func, variable), "cached_property"
        if member is _MISSING or _is_field_getter(member) or _is_generated(member):
            return NOTHING, ""
        return self.wrap(member, variable), "method" if cls is FunctionType else ""

    def methods(self, classes: Value) -> dict[str, Value]:
        found: dict[str, Value] = {}
        for cls in self.ancestry(classes):
            for name in list(cls.fields if isinstance(cls, Fresh) else vars(cls.thing)):
                value, how = next(self.definitions(one(cls), str(name)), (NOTHING, ""))
                if how not in ("staticmethod", "classmethod") and (functions := self.functions_in(value)):
                    found[str(name)] = found.get(str(name), NOTHING) | functions
        return found

    def called_by_libraries(self, classes: Value) -> dict[str, Value]:
        """The methods that described code may run on an instance: special ones, properties and overrides."""
        methods, bases = self.methods(classes), list(self._library_bases(classes))
        if not all(names.is_class(base) and catalog.is_described(base.__module__) for base in bases):
            return methods
        return {
            name: method
            for name, method in methods.items()
            if name.endswith("__")
            or catalog.is_called_back(name)
            or any(hasattr(base, name) for base in bases)
            or any(how in _PROPERTIES for _, how in self.definitions(classes, name))
        }

    def _library_bases(self, classes: Value) -> Iterator[Any]:
        for cls in self.ancestry(classes):
            if isinstance(cls, Live):
                yield from (base for base in cls.thing.__bases__ if not self.inspector.is_own(base))  # type: ignore[attr-defined]
            else:
                others = (base for base in cls.classes if not self.classes_of(base))
                yield from (
                    names.resolve(base.dotted) if isinstance(base, Library) else None for base in others
                )

    def functions_in(self, value: Value) -> Value:
        return frozenset(
            atom
            for atom in value
            if isinstance(atom, Function) or (isinstance(atom, Live) and type(atom.thing) is FunctionType)
        )

    def own_member(self, atom: Atom, name: str) -> Value:
        """An attribute that one of the user's classes gives this object."""
        found = (self._bind(atom, *nearest) for nearest in self._nearest(self.classes_of(atom), name))
        return join(found)

    def _nearest(self, classes: Value, name: str) -> Iterator[tuple[Value, str]]:
        for cls in classes:
            if definition := next(self.definitions(one(cls), name), None):
                yield definition

    def _bind(self, atom: Atom, value: Value, how: str) -> Value:
        classes, functions = self.classes_of(atom), self.functions_in(value)
        if how == "method" and not functions:  # a library's function, such as a named tuple's `_replace`
            functions = frozenset(each for each in value if isinstance(each, Library))
        if how == "classmethod":
            return one(Bound(value, Arguments((classes,))))
        if how == "staticmethod" or not functions or classes == one(atom):
            return value
        if how not in _PROPERTIES:
            return (value - functions) | one(Bound(functions, Arguments((one(atom),))))
        if how == "cached_property":
            self.change_outside(one(atom))
        return self.call(value, Arguments((one(atom),)))

    # Attributes

    def attribute(self, value: Value, name: str) -> Value:
        if name in rules.NAMESPACE_ACCESS:
            self.looks_up_any_name(f"it uses `{name}`")
        return join(self.known_attribute(atom, name) or self._other_attribute(atom, name) for atom in value)

    def known_attribute(self, atom: Atom, name: str) -> Value:
        """The attribute if it can be seen, or nothing if it is left to a library."""
        if isinstance(atom, Library):
            if atom.dotted == self.world.notebook.namespace.get("__name__"):
                self.looks_up_any_name("it uses the notebook's module")
            return one(Library(f"{atom.dotted}.{name}"))
        if isinstance(atom, Module):
            return self.module_attribute(atom, name)
        if isinstance(atom, Fresh):
            return self._fresh_attribute(atom, name)
        if not isinstance(atom, Live):
            return NOTHING
        if not self.is_plain_holder(atom.thing):
            return self.own_member(atom, name)
        self.glance(atom)
        held = NOTHING if isinstance(atom.thing, type) else self._instance_attribute(atom, name)
        later = join(fields.get(name, NOTHING) for fields in self.stored(atom.thing))
        later |= join(fields.get(ANY_KEY, NOTHING) for fields in self.stored(atom.thing) if held)
        if self.inspector.kind(atom.thing) is Kind.CONTAINER:
            later = NOTHING  # those are its items
        return (held or self.own_member(atom, name)) | later

    def _fresh_attribute(self, atom: Fresh, name: str) -> Value:
        named = NOTHING if atom.role in ("class", "container") else atom.fields.get(name, NOTHING)
        member = NOTHING if named and name in atom.settings else self.own_member(atom, name)
        for source in atom.copy_of if not self.functions_in(_callees(member)) else ():
            if SHARED not in atom.fields:
                named |= self.copied(self.known_attribute(source, name))
            elif name not in atom.settings:
                named |= self.known_attribute(source, name)
        if named or not self.functions_in(_callees(member)):  # what it was given may be under any name
            named |= atom.fields.get(ANY_KEY, NOTHING) if (named or member) and not atom.role else NOTHING
        return named | member

    def setting(self, atom: Atom, name: str, deep: bool = False) -> Value:
        """A library object's attribute, such as a layer's `inplace`, or that of any object in it."""
        if isinstance(atom, Part):
            return self.setting(atom.whole, name, deep=True) | one(Live(None))
        found = NOTHING
        for each in reachable(one(atom)) if deep else [atom]:
            if isinstance(each, Fresh):
                found |= each.settings.get(name, NOTHING) | each.fields.get(name, NOTHING)
                found |= join(self.setting(source, name, deep) for source in each.copy_of)
            elif isinstance(each, Live):
                inside = self.survey(each).everything.objects.values() if deep else [each.thing]
                for thing in (thing for thing in inside if not names.is_class(thing)):
                    found |= self._instance_attribute(Live(thing, each.variable), name)
                    found |= join(fields.get(name, NOTHING) for fields in self.stored(thing))
        return found

    def copied(self, value: Value) -> Value:
        """Deep copies, which have the attributes and methods of the originals."""
        return frozenset(map(self._copy, value))

    def _copy(self, atom: Atom) -> Atom:
        if isinstance(atom, Part):
            whole = self._copy(atom.whole)
            return Part(whole, atom.attribute, atom.sort) if isinstance(whole, Live | Fresh) else whole
        if (
            not isinstance(atom, Live | Fresh)
            or self.classes_of(atom) == one(atom)
            or self.functions_in(one(atom))
        ):
            return atom
        if isinstance(atom, Live) and self.inspector.kind(atom.thing) is Kind.INERT:
            return atom
        original = (
            next(iter(atom.copy_of)) if isinstance(atom, Fresh) and atom.copy_of and not atom.fields else atom
        )
        if original not in self._copies:
            copy = self._copies[original] = self.made_from(one(original))
            copy.copy_of, copy.classes = one(original), self.classes_of(original)
            copy.sorts = original.sorts if isinstance(original, Fresh) else frozenset()
        return self._copies[original]

    def set_attribute(self, holder: Value, name: Hashable, value: Value | None) -> None:
        for atom in holder:
            classes = self.classes_of(atom)
            definitions = self.definitions(classes, name) if isinstance(name, str) else ()
            if any(how == "property" for _, how in definitions) or next(
                self.definitions(classes, "__setattr__"), None
            ):
                self.change(one(atom))  # a setter may change anything in it
            elif name is ANY_KEY and not isinstance(atom, Module):
                self.change(one(atom), Aspect.MODULES)
            self.change_outside(one(atom), name, value)

    def _instance_attribute(self, atom: Live, name: str) -> Value:
        thing = atom.thing
        try:
            state = object.__getattribute__(thing, "__dict__")
        except AttributeError:
            state = {}
        found = state.get(name, _MISSING)
        for table in _TORCH_TABLES:
            if found is _MISSING and isinstance(state.get(table), dict):
                found = state[table].get(name, _MISSING)
        getter = next((vars(base)[name] for base in type(thing).__mro__ if name in vars(base)), None)
        if found is _MISSING and _is_field_getter(getter):
            found = getattr(thing, name, _MISSING)
        return NOTHING if found is _MISSING else self.wrap(found, atom.variable)

    def _other_attribute(self, atom: Atom, name: str) -> Value:
        if lacks(atom, name):
            return NOTHING
        if name == "parent" and texts.is_text(atom):
            return texts.combine(texts.parent, one(atom))
        if texts.is_text(atom):
            return self._of_text(atom, name)
        self.use(one(atom))
        whole = atom.whole if isinstance(atom, Part) else atom
        if name in rules.METADATA:
            return NUMBER
        if name in ("__name__", "__class__") or not isinstance(whole, Live | Fresh):
            return UNKNOWN
        if isinstance(atom, Live) and _is_method(type(atom.thing), name):
            return one(Method(atom, name))
        return one(Part(whole, name, atom.sort if isinstance(atom, Part) else ""))

    def _of_text(self, atom: Atom, name: str) -> Value:
        if isinstance(atom, Live) and _is_method(type(atom.thing), name):
            return one(Method(atom, name))
        return one(Text(paths.WILDCARD))

    # Items

    def items(self, value: Value, key: Hashable = ANY_KEY) -> Value:
        """What indexing gives."""
        return join(self._items(atom, key) for atom in value) or UNKNOWN

    def elements(self, value: Value) -> Value:
        """What iterating gives."""
        return join(self._keys(atom) or self._items(atom, ANY_KEY) for atom in value) or UNKNOWN

    def _keys(self, atom: Atom) -> Value:
        if isinstance(atom, Live) and isinstance(atom.thing, dict) and len(atom.thing) <= _FEW:
            self.glance(atom)
            known = join(self.wrap(key, atom.variable) for key in list(dict.keys(atom.thing)))
            return known if known and not self.stored(atom.thing) else known | UNKNOWN
        if isinstance(atom, Fresh) and atom.role == "container" and str in map(type, atom.fields):
            return UNKNOWN
        return NOTHING

    def _items(self, atom: Atom, key: Hashable) -> Value:
        if isinstance(atom, Library) and atom.dotted not in ("os.environ", "sys.argv"):
            is_generic = callable(names.resolve(atom.dotted)) or atom.dotted.rpartition(".")[2][:1].isupper()
            return one(atom if is_generic or atom.dotted.endswith(ITEM) else Library(f"{atom.dotted}.{ITEM}"))
        if isinstance(atom, Library) or texts.is_text(atom):
            return one(Text(paths.WILDCARD))
        if isinstance(atom, Fresh) and atom.copy_of and not atom.classes:
            return self.copied(self.items(atom.copy_of, key)) | matching([atom.fields], ANY_KEY)
        if isinstance(atom, Fresh) and atom.role in ("container", "layers"):
            return matching([atom.fields], ANY_KEY if isinstance(key, int) and key < 0 else key)
        if isinstance(atom, Live) and (found := self._live_items(atom, key)) is not None:
            return found | matching(self.stored(atom.thing), key if isinstance(key, str) else ANY_KEY)
        self.use(one(atom))
        return self._own_items(atom) | self._library_items(atom)

    def _own_items(self, atom: Atom) -> Value:
        """A class of the user's may hand out what it does not hold, such as a global."""
        if not self.classes_of(atom) or self.classes_of(atom) == one(atom):
            return NOTHING
        getter = self.own_member(atom, "__getitem__")
        found = self.call(getter, Arguments((UNKNOWN,))) if getter else NOTHING
        for name in ("__iter__", "__next__"):
            if method := self.own_member(atom, name):
                found |= part_of(self.call(method, Arguments()))
        return found

    def _library_items(self, atom: Atom) -> Value:
        if isinstance(atom, Live):
            kind = self.inspector.kind(atom.thing)
            if kind in (Kind.INERT, Kind.LOADER):
                return UNKNOWN
            survey = self.survey(atom)
            if kind is Kind.CONTAINER and not survey.everything.unwalked and not survey.functions:
                if survey.everything.objects.keys() <= {id(atom.thing)}:  # only numbers and strings
                    return UNKNOWN | matching(self.stored(atom.thing), ANY_KEY)
        if isinstance(atom, Fresh) and atom.sorts and all(map(_is_loader, atom.sorts)):
            return UNKNOWN
        if isinstance(atom, Part):
            return one(Part(atom.whole, sort=atom.sort))
        return one(Part(atom)) if isinstance(atom, Live | Fresh) else UNKNOWN

    def _live_items(self, atom: Live, key: Hashable) -> Value | None:
        thing = atom.thing
        if names.qualified(type(thing)) in _OF_MODULES:
            self.glance(atom)
            children = vars(thing)["_modules"]
            chosen = children.get(str(key)) if key is not ANY_KEY and not self.stored(thing) else None
            return join(
                self.wrap(each, atom.variable)
                for each in ([chosen] if chosen is not None else list(children.values()))
            )
        if not isinstance(thing, dict | list | tuple | set | frozenset | deque) or self.methods(
            self.classes_of(atom)
        ):
            return None
        self.glance(atom)
        if isinstance(thing, dict):
            if isinstance(thing, defaultdict) and (key is ANY_KEY or key not in thing):
                self.change_outside(one(atom))  # reading adds the key
            if key is not ANY_KEY:
                found = dict.get(thing, key, _MISSING)
                return UNKNOWN if found is _MISSING else self.wrap(found, atom.variable)
        elif isinstance(thing, list | tuple) and isinstance(key, int) and not self.stored(thing):
            return join(self.wrap(item, atom.variable) for item in thing[key : key + 1 or None])
        if len(thing) > _FEW:
            return None
        everything = list(dict.values(thing) if isinstance(thing, dict) else thing)
        return join(self.wrap(item, atom.variable) for item in everything)

    def layers_of(self, atom: Atom) -> list[Value] | None:
        """What calling it calls in turn, if that is all that it does."""
        if isinstance(atom, Fresh):
            if atom.role == "layers":
                return [atom.fields[key] for key in sorted(atom.fields, key=_place)]
            inner = next((self.layers_of(source) for source in atom.copy_of), None)
            return inner and list(map(self.copied, inner))
        if not isinstance(atom, Live):
            return None
        bases = (base for base in type(atom.thing).__mro__ if not self.inspector.is_own(base))
        table = _LAYERS.get(names.qualified(next(bases)))
        if table is None:
            return None
        held = vars(atom.thing)[table]
        present = [
            self.wrap(each, atom.variable) for each in list(held.values() if isinstance(held, dict) else held)
        ]
        return present + [value for fields in self.stored(atom.thing) for value in fields.values()]

    def collection(self, items: Value) -> Value:
        return one(self.fresh({ANY_KEY: items}, "container"))

    def row(self, values: Iterable[Value]) -> Value:
        return one(self.fresh(dict(enumerate(values)), "container"))


def _place(key: Hashable) -> float:
    return key if isinstance(key, int) else math.inf


def _callees(value: Value) -> Value:
    return join(atom.callee if isinstance(atom, Bound) else one(atom) for atom in value)


def _is_method(cls: type, name: str) -> bool:
    member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    return type(member) in (FunctionType, MethodDescriptorType, WrapperDescriptorType)


def _is_field_getter(member: object) -> bool:
    return type(member) is MemberDescriptorType or type(member).__name__ == "_tuplegetter"


def _is_generated(member: Any) -> bool:
    """Data classes' methods have no source, and only do what the fields imply. Annotations are no method."""
    if bytecode.is_annotate(member):
        return True
    function = getattr(member, "__wrapped__", member) if type(member) is FunctionType else None
    return type(function) is FunctionType and function.__code__.co_filename == "<string>"
