"""A layer of the tracer: what indexing a value, or iterating over it, gives."""

from __future__ import annotations

import ast
import math
from collections import UserDict, defaultdict, deque
from collections.abc import Hashable, Iterable

from gpucells.analysis.interpreter import reads, settings, texts
from gpucells.analysis.interpreter.members import Members
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.model import paths
from gpucells.model.claims import Touch
from gpucells.model.objects import Kind

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, KEYS, NOTHING, UNKNOWN, Arguments, Atom, Bound, Fresh, Function, Library, Live, Module, Part,
    Parameter, Text, Value, join, matching, one, only_constant, part_of, unread,
)  # fmt: skip

_FEW = 32  # the items of a larger collection are not told apart
_MOST_CLASSES = 1000  # unless it is a registry of classes, whose constructors have to be followed
_MOST_ENTRIES = 256  # of a dict that is copied key by key
_COLLECTIONS = (dict, list, tuple, set, frozenset, deque)
_LAYERS = {"torch.Sequential": "_modules", "torchvision.Compose": "transforms"}
_LAYERS |= dict.fromkeys(("torch.OptimizedModule", "torch.DataParallel", "torch.AveragedModel"), "_modules")
_OF_MODULES = ("torch.Sequential", "torch.ModuleList", "torch.ModuleDict")
ITEM = "<item>"  # in a library's dotted name


def _is_loader(sort: str) -> bool:
    cls = names.resolve(sort)
    return names.is_class(cls) and any(entry.kind is Kind.LOADER for entry in catalog.types(cls))


class Items(Members):
    def items(self, value: Value, key: Hashable = ANY_KEY) -> Value:
        """What indexing gives."""
        return join(self._items(atom, key) for atom in value) or UNKNOWN

    def items_under(self, value: Value, key: Value) -> Value:
        """The same. Which item it is does not matter to a record, so `runs[1]` is like `runs[0]`."""
        known, (holder, *others) = only_constant(key), value
        if type(known) is Parameter and not others and type(holder) is Live and not self.stored(holder.thing):
            if type(holder.thing) is dict:
                self.glance(holder)
                found = reads.item(holder.thing, unread(known))
                return UNKNOWN if found is names.MISSING else self.wrap(found, holder.variable)
            if type(holder.thing) in (list, tuple) and type(known.alike) is int:
                self.glance(holder)
                found = reads.item_at(holder.thing, unread(known))
                return join(self.wrap(each, holder.variable) for each in found) or UNKNOWN
        return self.items(value, known.thing if known else ANY_KEY)

    def elements(self, value: Value) -> Value:
        """What iterating gives."""
        return join(self.keys_of(atom) or self._items(atom, ANY_KEY) for atom in value) or UNKNOWN

    def keys_of(self, atom: Atom) -> Value:
        is_dict = isinstance(atom, Live) and isinstance(atom.alike, dict)
        if isinstance(atom, Live) and is_dict and (keys := reads.keys(atom.thing, _FEW)) is not None:
            self.glance(atom)
            known = join(self.wrap(key, atom.variable) for key in keys)
            later = [fields.get(KEYS, NOTHING) for fields in self.stored(atom.thing)]
            return known if known and not later else join([known, UNKNOWN, *later])
        if isinstance(atom, Fresh) and atom.role == "container" and str in map(type, atom.fields):
            return UNKNOWN | atom.fields.get(KEYS, NOTHING)
        return NOTHING

    def keep_keys(self, mapping: Atom, keys: Value) -> None:
        if self.is_collection(mapping) and (mutable := self.mutable(keys)):
            self.keep_in(mapping, KEYS, mutable)

    def _items(self, atom: Atom, key: Hashable) -> Value:
        if isinstance(atom, Module):  # which stands for its `__dict__` too
            return self.module_attribute(atom, key)
        if isinstance(atom, Library) and atom.dotted not in ("os.environ", "sys.argv"):
            is_generic = callable(names.resolve(atom.dotted)) or atom.dotted.rpartition(".")[2][:1].isupper()
            return one(atom if is_generic or atom.dotted.endswith(ITEM) else Library(f"{atom.dotted}.{ITEM}"))
        if isinstance(atom, Library):
            settings.note_read(self.claims, atom.dotted)
        if isinstance(atom, Fresh) and atom.role == "container" and self.recording:
            self.use(frozenset(filter(_is_generator_expression, atom.made_from)))  # if made under `no_grad`
        if isinstance(atom, Library) or texts.is_text(atom):
            return one(Text(paths.WILDCARD))
        if isinstance(atom, Fresh) and atom.copy_of and not atom.classes:
            return self.copied(self.items(atom.copy_of, key)) | matching([atom.fields], ANY_KEY)
        if isinstance(atom, Fresh) and atom.role in ("container", "layers"):
            return matching([atom.fields], ANY_KEY if isinstance(key, int) and key < 0 else key)
        if isinstance(atom, Live) and (found := self._live_items(atom, key)) is not None:
            return found | matching(self.stored(atom.thing), key if isinstance(key, str) else ANY_KEY)
        self.use(one(atom))
        if isinstance(atom, Part) and isinstance(atom.whole, Live) and self.is_collection(atom.whole):
            self._add_missing_keys(atom.whole, key)
        return self._own_items(atom) | self._library_items(atom)

    def _add_missing_keys(self, holder: Live, key: Hashable) -> None:
        """Reading from any `defaultdict` in there may add to it."""
        if self.first_time("missing", holder, key) and (region := reads.lacking(self.survey(holder), key)):
            self.claims.changes.append(Touch(holder.variable, region))

    def _own_items(self, atom: Atom) -> Value:
        """A class of the user's may hand out what it does not hold, such as a global."""
        if not self.is_instance(atom):
            return NOTHING
        getter = self.own_member(atom, "__getitem__")
        found = self.call(getter, Arguments((UNKNOWN,))) if getter else NOTHING
        for name in ("__iter__", "__next__"):
            if method := self.own_member(atom, name):
                found |= part_of(self.call(method, Arguments()))
        return found

    def _library_items(self, atom: Atom) -> Value:
        if isinstance(atom, Live):
            kind = self.inspector.kind(atom.alike)
            if kind in (Kind.INERT, Kind.LOADER):
                return UNKNOWN if kind is Kind.INERT else self._batches(atom)
            survey = self.survey(atom)
            if kind is Kind.CONTAINER and not survey.everything.unwalked and not survey.functions:
                if survey.everything.objects.keys() <= {id(atom.thing)}:  # only numbers and strings
                    return UNKNOWN | matching(self.stored(atom.thing), ANY_KEY)
        if isinstance(atom, Fresh) and atom.sorts and all(map(_is_loader, atom.sorts)):
            return self._batches(atom)
        if isinstance(atom, Part):
            return one(Part(atom.whole, sort=atom.sort))
        return one(Part(atom)) if isinstance(atom, Live | Fresh) else UNKNOWN

    def _batches(self, loader: Live | Fresh) -> Value:
        """They are copies only if the items are stacked, as they are by default."""
        if isinstance(loader, Fresh) and Live(None) in self.setting(loader, "batch_size"):
            return one(Part(loader))
        custom = frozenset(
            atom
            for atom in self.setting(loader, "collate_fn") - one(Live(None))
            if not (isinstance(atom, Library) and atom.dotted.endswith(".default_collate"))
        )
        own = frozenset(atom for atom in custom if isinstance(atom, Function | Bound | Live))
        collated = self.call(own, Arguments((self.collection(one(Part(loader))),)))
        return collated if own == custom else collated | one(Part(loader))

    def _live_items(self, atom: Live, key: Hashable) -> Value | None:
        thing = atom.alike
        if names.qualified(type(thing)) in _OF_MODULES:
            self.glance(atom)
            children = reads.table_of(thing, "_modules")
            chosen = children.get(str(key)) if key is not ANY_KEY and not self.stored(thing) else None
            layers = list(children.values()) if chosen is None else [chosen]
            return join(self.wrap(each, atom.variable) for each in layers)
        if isinstance(thing, UserDict) and not self.classes_of(atom):
            if (data := reads.attribute(thing, "data")) is not names.MISSING:
                self.glance(atom)
                return self.items(self.wrap(data, atom.variable), key)
        if not isinstance(thing, _COLLECTIONS) or self.methods(self.classes_of(atom)):
            return None
        self.glance(atom)
        if isinstance(thing, dict):
            if isinstance(thing, defaultdict) and reads.may_lack(thing, key):
                self.change_outside(one(atom))  # reading adds the key
            if key is not ANY_KEY:
                found = reads.item(thing, key)
                return UNKNOWN if found is names.MISSING else self.wrap(found, atom.variable)
        elif isinstance(thing, list | tuple) and isinstance(key, int) and not self.stored(thing):
            return join(self.wrap(item, atom.variable) for item in reads.item_at(thing, key))
        if (everything := reads.values(thing, _FEW, _MOST_CLASSES)) is None:
            return None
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
        bases = (base for base in type(atom.alike).__mro__ if not self.inspector.is_own(base))
        table = _LAYERS.get(names.qualified(next(bases)))
        if table is None:
            return None
        present = [self.wrap(each, atom.variable) for each in reads.table_of(atom.thing, table).values()]
        return present + [value for fields in self.stored(atom.thing) for value in fields.values()]

    def is_collection(self, atom: Atom) -> bool:
        if isinstance(atom, Live):
            return self.inspector.kind(atom.alike) is Kind.CONTAINER
        return isinstance(atom, Fresh) and atom.role == "container"

    def entries(self, value: Value) -> dict[Hashable, Value] | None:
        """The items of what is surely one dict, by key as far as that is known."""
        (atom, *others) = value
        if not others and isinstance(atom, Fresh) and atom.role == "container" and "" in atom.fields:
            return atom.fields
        return self.live_entries(value, few_names=True)

    def live_entries(self, value: Value, few_names: bool = False) -> dict[Hashable, Value] | None:
        """The same for a dict that exists, and that no cell will have added to."""
        (atom, *others) = value
        if others or not isinstance(atom, Live) or type(atom.alike) is not dict:
            return None
        keys = (
            None
            if self.stored(atom.thing)
            else reads.keys(atom.thing, _MOST_ENTRIES if few_names else math.inf)
        )
        if keys is None or (few_names and any(type(key) is not str for key in keys)):
            return None
        self.glance(atom)
        held = ((key, reads.item(atom.thing, key)) for key in keys)
        return {key: self.wrap(each, atom.variable) for key, each in held if each is not names.MISSING}

    def new_dict(self) -> Fresh:
        return self.fresh({"": NOTHING}, "container")  # a string key marks it as a dict

    def merge_into(self, result: Fresh, other: Value) -> None:
        for key, held in list((self.entries(other) or {ANY_KEY: self.items(other)}).items()):
            self.keep_in(result, key, held)

    def collection(self, items: Value) -> Value:
        return one(self.fresh({ANY_KEY: items}, "container"))

    def row(self, values: Iterable[Value]) -> Value:
        return one(self.fresh(dict(enumerate(values)), "container"))


def _is_generator_expression(atom: Atom) -> bool:
    return isinstance(atom, Function) and isinstance(atom.node, ast.GeneratorExp)


def _place(key: Hashable) -> float:
    return key if isinstance(key, int) else math.inf
