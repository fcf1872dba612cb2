"""A layer of the tracer: attributes of values."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import cast

from gpucells.analysis import observations, rules
from gpucells.analysis.interpreter import outside, reads, settings, texts
from gpucells.analysis.interpreter.classes import Classes
from gpucells.analysis.interpreter.effects import Aspect
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.observations import observed
from gpucells.model import paths
from gpucells.model.objects import Kind
from gpucells.model.shallow import class_member

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, NUMBER, UNKNOWN, Arguments, Atom, Bound, Fresh, Library, Live, Method, Module,
    Part, Text, Value, join, matching, one, reachable, whole_of,
)  # fmt: skip

_ITEMS_AS_ATTRIBUTES = {"torch.nn.ModuleDict", "torch.nn.ParameterDict", "torch.nn.Sequential"}


def _has_items_as_attributes(made: Fresh, name: str) -> bool:
    classes = [names.resolve(sort) for sort in made.sorts & _ITEMS_AS_ATTRIBUTES if made.role]
    return bool(classes) and name != "training" and not any(names.has(cls, name) for cls in classes)


def lacks(atom: Atom, name: str) -> bool:
    """As `None.append` does, on a path that is not taken."""
    is_scalar = isinstance(atom, Live) and type(atom.alike) in (type(None), bool, int, float, str)
    return is_scalar and not hasattr(cast(Live, atom).alike, name)


class Members(Classes):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._copies: dict[Atom, Fresh] = {}

    def attribute(self, value: Value, name: str) -> Value:
        if name in rules.NAMESPACE_ACCESS:
            self.looks_up_any_name(f"it uses `{name}`")
        return join(self.known_attribute(atom, name) or self._other_attribute(atom, name) for atom in value)

    def known_attribute(self, atom: Atom, name: str) -> Value:
        """The attribute if it can be seen, or nothing if it is left to a library."""
        if isinstance(atom, Library):
            if atom.dotted == self.world.notebook.namespace.get("__name__"):
                self.looks_up_any_name("it uses the notebook's module")
            self._read_from_library(dotted := f"{atom.dotted}.{name}")
            return one(Library(dotted))
        if name == "__class__" and self.is_instance(atom):
            return self.classes_of(atom)
        if isinstance(atom, Module):
            return self.module_attribute(atom, name)
        if isinstance(atom, Fresh):
            return self._fresh_attribute(atom, name)
        if not isinstance(atom, Live):
            return NOTHING
        if not self.is_plain_holder(atom.alike):
            return self.own_member(atom, name)
        self.glance(atom)
        held = NOTHING if isinstance(atom.thing, type) else self._instance_attribute(atom, name)
        later = join(fields.get(name, NOTHING) for fields in self.stored(atom.thing))
        later |= join(fields.get(ANY_KEY, NOTHING) for fields in self.stored(atom.thing) if held)
        if self.inspector.kind(atom.thing) is Kind.CONTAINER:
            later = NOTHING  # those are its items
        return (held or self.own_member(atom, name)) | later

    def _read_from_library(self, dotted: str) -> None:
        """Any call into an undescribed package may set its variables."""
        settings.note_read(self.claims, dotted, as_a_step=True)
        if not catalog.is_described(dotted):
            thing = names.resolve(dotted)
            if not (callable(thing) or names.is_module(thing)):
                self.claims.packages.add(names.package_of(dotted))

    def made_up_attribute(self, atom: Atom, name: str) -> Value:
        hook = not name.endswith("__") and self.own_method(atom, "__getattr__")
        return self.call(hook, Arguments((one(Live(sys.intern(name))),))) if hook else NOTHING

    def _fresh_attribute(self, atom: Fresh, name: str) -> Value:
        named = NOTHING if atom.role in ("class", "container") else atom.fields.get(name, NOTHING)
        if _has_items_as_attributes(atom, name):
            return matching([atom.fields], ANY_KEY if atom.role == "layers" else name)
        member = NOTHING if named and name in atom.settings else self.own_member(atom, name)
        hows = {how for _, how in self.nearest(atom.classes, name)} if atom.copy_of else None
        if hows == {"property"}:  # it has been worked out for the copy
            return named | member
        for source in atom.copy_of if not self.functions_in(_callees(member)) else ():
            if name not in atom.settings:
                original = self.known_attribute(source, name)
                named |= self.copied(original) if atom.is_deep_copy else original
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
            elif isinstance(each, Live) and not observations.is_scalar(each.alike):
                found |= self._settings_within(each, name) if deep else self._live_setting(each, name)
        return found

    def _live_setting(self, atom: Live, name: str) -> Value:
        if names.is_class(atom.thing):
            return NOTHING
        later = join(fields.get(name, NOTHING) for fields in self.stored(atom.thing))
        return self._instance_attribute(atom, name) | later

    def _settings_within(self, atom: Live, name: str) -> Value:
        present = reads.attributes_within(self.world, atom.thing, name)
        found = join(self.wrap(each, atom.variable) for each in present)
        if not self.stored_within(atom):
            return found
        inside = self.survey(atom).everything.objects
        holders = (
            inside[key] for stores in (self.stores, *self.world.stores) for key in stores if key in inside
        )
        return found | join(self._live_setting(Live(each, atom.variable), name) for each in holders)

    def copied(self, value: Value) -> Value:
        """Deep copies, which have the attributes and methods of the originals."""
        return frozenset(map(self._copy, value))

    def _copy(self, atom: Atom) -> Atom:
        if isinstance(atom, Part):
            whole = self._copy(atom.whole)
            return Part(whole, atom.attribute, atom.sort) if isinstance(whole, Live | Fresh) else whole
        if not isinstance(atom, Live | Fresh) or self.is_class(atom) or self.functions_in(one(atom)):
            return atom
        if isinstance(atom, Live) and self.inspector.kind(atom.alike) is Kind.INERT:
            return atom
        original = next(iter(atom.copy_of), atom) if isinstance(atom, Fresh) and not atom.fields else atom
        if original not in self._copies:
            copy = self._copies[original] = self.made_from(one(original))
            copy.copy_of, copy.classes = one(original), self.classes_of(original)
            copy.sorts = original.sorts if isinstance(original, Fresh) else frozenset()
        return self._copies[original]

    def set_attribute(self, holder: Value, name: Hashable, value: Value | None) -> None:
        for atom in holder:
            if isinstance(atom, Library) and self.set_in_library(atom.dotted, name, value):
                continue
            self.run_setters(atom, one(Live(name)) if isinstance(name, str) else UNKNOWN, value)
            classes = self.classes_of(atom)
            definitions = self.definitions(classes, name) if isinstance(name, str) else ()
            is_property = any(how == "property" for _, how in definitions)
            if is_property or any(self.definitions(classes, "__setattr__")):
                self.change(one(atom))  # a setter may change anything in it
            elif name is ANY_KEY and not isinstance(atom, Module):
                self.change(one(atom), Aspect.MODULES)
            self.change_outside(one(atom), name, value)

    def replace_attribute(self, made: Fresh, name: str, value: Value) -> None:
        """After `cfg.name = "a"`, on an object that nothing has seen yet, the default no longer counts."""
        self._copies = {original: copy for original, copy in self._copies.items() if copy is not made}
        members = (*self.definitions(made.classes, name), *self.definitions(made.classes, "__setattr__"))
        if all(texts.is_text(each) for member, _ in members for each in member):
            made.fields[name] = made.settings[name] = value | self.mutable(made.fields.get(name, NOTHING))

    def set_in_library(self, holder: str, key: Hashable, value: Value | None) -> bool:
        """An attribute, or a variable of the environment. Return False if the cell must run alone for it."""
        is_known = settings.note_assignment(self.claims, holder, key, value, self.certainty)
        return is_known or outside.is_set_already(holder, key, value)

    def _instance_attribute(self, atom: Live, name: str) -> Value:
        found = reads.attribute(atom.thing, name)
        return NOTHING if found is names.MISSING else self.wrap(found, atom.variable)

    def _other_attribute(self, atom: Atom, name: str) -> Value:
        if lacks(atom, name):
            return NOTHING
        if name == "parent" and texts.is_text(atom):
            return texts.combine(texts.parent, one(atom))
        if texts.is_text(atom):
            return self._of_text(atom, name)
        if name in ("__name__", "__qualname__") and self.is_class(atom):
            return UNKNOWN
        with self.gradients(self.recording and name not in rules.METADATA):
            self.use(one(atom))
        if name in rules.BACKEND_TOKENIZER:
            self.change(one(atom))
        whole = whole_of(atom)
        if name in rules.METADATA:
            return NUMBER
        if name in ("__name__", "__class__") or not isinstance(whole, Live | Fresh):
            return UNKNOWN
        if isinstance(atom, Live) and _is_method(type(atom.alike), name):
            return one(Method(atom, name))
        sort = atom.sort if isinstance(atom, Part) else ""
        return one(Part(whole, name, sort)) | self.made_up_attribute(atom, name)

    def _of_text(self, atom: Atom, name: str) -> Value:
        if isinstance(atom, Live) and _is_method(type(atom.alike), name):
            return one(Method(atom, name))
        return one(Text(paths.WILDCARD))


def _callees(value: Value) -> Value:
    return join(atom.callee if isinstance(atom, Bound) else one(atom) for atom in value)


@observed()
def _is_method(cls: type, name: str) -> bool:
    return type(class_member(cls, name)) in (FunctionType, MethodDescriptorType, WrapperDescriptorType)
