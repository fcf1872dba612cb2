"""A layer of the tracer: what the user's classes define, and how it binds to an object."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType
from typing import Any

from gpucells.analysis.interpreter import reads
from gpucells.analysis.interpreter.effects import Effects
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.model import bytecode
from gpucells.model.objects import is_memoised

from gpucells.analysis.interpreter.values import (  # isort: skip
    NOTHING, Arguments, Atom, Bound, Fresh, Function, Library, Live, Value, constant, join, matching, one,
)  # fmt: skip

_PROPERTIES = ("property", "cached_property")
_OF_ASSIGNMENTS = {  # reading an object does not run these
    f"__{name}__"
    for name in "setattr delattr setitem delitem set delete iadd isub imul itruediv ior iand".split()
}
_ACCESSORS = {"setter": "fset", "deleter": "fdel"}  # a property's are members too, named as `size.setter`


class Classes(Effects):
    def classes_of(self, atom: Atom) -> Value:
        if isinstance(atom, Fresh):
            return one(atom) if atom.role == "class" else atom.classes
        if isinstance(atom, Live):
            cls = atom.alike if isinstance(atom.alike, type) else type(atom.alike)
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
            attribute, _, accessor = name.partition(".")
            member = reads.members(cls.thing).get(attribute, names.MISSING)
            if accessor:
                is_property = type(member) is property and accessor in _ACCESSORS
                member = (is_property and getattr(member, _ACCESSORS[accessor])) or names.MISSING
            value, how = self._live_member(member, cls.variable)
            tables = self.stored(cls.thing)
            # What was set under an unknown name must not hide a base's member.
            value |= matching(tables, name) if value else join(t.get(name, NOTHING) for t in tables)
            if value:
                yield value, how

    def _live_member(self, member: Any, variable: str) -> tuple[Value, str]:
        cls = type(member)
        if cls in (staticmethod, classmethod):
            return self.wrap(member.__func__, variable), cls.__name__
        if cls is property:
            return self.wrap(member.fget, variable), "property"
        if cls is functools.cached_property:
            return self.wrap(member.func, variable), "cached_property"
        if (
            member is names.MISSING
            or cls is GetSetDescriptorType
            or reads.is_field_getter(member)
            or _is_generated(member)
        ):
            return NOTHING, ""
        return self.wrap(member, variable), "method" if cls is FunctionType or is_memoised(member) else ""

    def methods(self, classes: Value) -> dict[str, Value]:
        found: dict[str, Value] = {}
        for cls in self.ancestry(classes) if classes else ():
            for name in list(cls.fields if isinstance(cls, Fresh) else reads.members(cls.thing)):
                value, how = next(self.definitions(one(cls), str(name)), (NOTHING, ""))
                if how not in ("staticmethod", "classmethod") and (functions := self.functions_in(value)):
                    found[str(name)] = found.get(str(name), NOTHING) | functions
        return found

    def called_by_libraries(self, classes: Value) -> dict[str, Value]:
        """The methods that described code may run on an instance: special ones, properties and overrides."""
        methods, bases = self.methods(classes), list(self.library_bases(classes))
        if not all(names.is_class(base) and catalog.is_described(base.__module__) for base in bases):
            return methods
        return {
            name: method
            for name, method in methods.items()
            if (name.endswith("__") and name not in _OF_ASSIGNMENTS)
            or name in catalog.called_back(names.PYTHON)
            or (any(names.has(base, name) for base in bases) and name not in _OF_ASSIGNMENTS)
            or any(how in _PROPERTIES for _, how in self.definitions(classes, name))
        }

    def library_bases(self, classes: Value) -> Iterator[Any]:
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
            if isinstance(atom, Function) or (isinstance(atom, Live) and type(atom.alike) is FunctionType)
        )

    def own_member(self, atom: Atom, name: str) -> Value:
        """An attribute that one of the user's classes gives this object."""
        if not (classes := self.classes_of(atom)):
            return NOTHING
        return join(self.bind_member(atom, *nearest) for nearest in self.nearest(classes, name))

    def _of_descriptors(self, members: Value, name: str) -> Value:
        return join(self.own_method(each, name) for each in members)

    def own_method(self, atom: Atom, name: str) -> Value:
        """A special method of an instance, if the user wrote it."""
        found = self.own_member(atom, name) if self.is_instance(atom) else NOTHING
        return frozenset(each for each in found if isinstance(each, Bound))

    def is_class(self, atom: Atom) -> bool:
        """One of the user's."""
        return self.classes_of(atom) == one(atom)

    def is_instance(self, atom: Atom) -> bool:
        """Of one of the user's classes."""
        return self.classes_of(atom) not in (NOTHING, one(atom))

    def run_setters(self, atom: Atom, name: Value, value: Value | None) -> None:
        """The user's code that runs when an attribute is set, or with None deleted."""
        if not self.is_instance(atom):
            return
        hook, accessor, special = (
            ("__setattr__", "setter", "__set__") if value else ("__delattr__", "deleter", "__delete__")
        )
        given = (value,) if value else ()
        self.call(self.own_method(atom, hook), Arguments((name, *given)))
        if isinstance(known := constant(name), str):
            self.call(self.own_member(atom, f"{known}.{accessor}"), Arguments(given))
            members = join(member for member, _ in self.nearest(self.classes_of(atom), known))
            self.call(self._of_descriptors(members, special), Arguments((one(atom), *given)))

    def nearest(self, classes: Value, name: str) -> Iterator[tuple[Value, str]]:
        """The bases of a class that has yet to be made are in no order, so each may be the one."""
        for cls in classes:
            if isinstance(cls, Fresh) and not cls.fields.get(name):
                yield from self.nearest(cls.classes, name)
            elif definition := next(self.definitions(one(cls), name), None):
                yield definition

    def bind_member(self, atom: Atom, value: Value, how: str) -> Value:
        classes, functions = self.classes_of(atom), self.functions_in(value)
        if how == "method" and not functions:  # a memoised one, or such as a named tuple's `_replace`
            functions = value
        if not (how or functions) and (getters := self._of_descriptors(value, "__get__")):
            return self.call(getters, Arguments((one(atom), classes)))
        if how == "classmethod":
            return one(Bound(value, Arguments((classes,))))
        if how == "staticmethod" or not functions or classes == one(atom):
            return value
        if how not in _PROPERTIES:
            return (value - functions) | one(Bound(functions, Arguments((one(atom),))))
        if how == "cached_property":
            self.change_outside(one(atom))
        return self.call(value, Arguments((one(atom),)))


def _is_generated(member: Any) -> bool:
    """Data classes' methods have no source, and only do what the fields imply. Annotations are no method."""
    if bytecode.is_annotate(member):
        return True
    function = getattr(member, "__wrapped__", member) if type(member) is FunctionType else None
    return type(function) is FunctionType and function.__code__.co_filename == "<string>"
