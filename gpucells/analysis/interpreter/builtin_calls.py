"""A layer of the tracer: Python's own calls that move values about without looking into them."""

from __future__ import annotations

import sys

from gpucells.analysis import observations, rules
from gpucells.analysis.interpreter import reads, texts
from gpucells.analysis.interpreter.items import Items
from gpucells.analysis.libraries import names
from gpucells.analysis.observations import observed
from gpucells.model.objects import Kind
from gpucells.model.paths import WILDCARD

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, ANY_SORT, NOTHING, NUMBER, SHARED, UNKNOWN, Arguments, Atom, Bound, Fresh, Library, Live, Module,
    Part, Value, constant, join, one, part_of,
)  # fmt: skip

_MOST_MEMBERS = 64  # of a library's module, each of which is tried for a name that is not known


@observed(reads.listed)
def _callables_in(dotted: str) -> list[str]:
    module = names.resolve(dotted)
    members = list(names.members(module).items()) if names.is_module(module) else []
    found = [name for name, thing in members if callable(thing) and not name.startswith("_")]
    return found if 0 < len(found) <= _MOST_MEMBERS else ["<any>"]


class BuiltinCalls(Items):
    def call_builtin(self, name: str, arguments: Arguments) -> Value | None:
        """None if it is left to the description."""
        first = arguments.get(0) or UNKNOWN
        if name in rules.DYNAMIC_NAMES or (
            name in rules.DYNAMIC_WITHOUT_ARGUMENTS and not arguments.positional
        ):
            self.looks_up_any_name(
                f"it calls `{name.removeprefix('builtins.')}()`, which can reach any variable"
            )
            return UNKNOWN
        if name in ("functools.wraps", "functools.update_wrapper"):
            return one(Library("functools.update_wrapper")) if name == "functools.wraps" else first
        if name in rules.LOOK_ONLY_AT_THE_OUTSIDE:
            self._look_at_outside(first)
            return join(map(self.classes_of, first)) or UNKNOWN if name == "builtins.type" else NUMBER
        if name in rules.ATTRIBUTE_ACCESS:
            return self._access_attribute(name.removeprefix("builtins."), first, arguments)
        if name in rules.IMPORTERS:
            return join(self.import_by_name(name, constant(one(atom))) for atom in first)
        return self._make(name, first, arguments) or self._in_rows(name, arguments)

    def import_by_name(self, how: str, module: object) -> Value:
        if not isinstance(module, str) or module.startswith("."):
            observations.spoil()
            modules = (self.wrap(each, "") for each in list(sys.modules.values()) if names.is_module(each))
            own = (atom for atom in join(modules) if isinstance(atom, Module))
            return frozenset([*own, Library(ANY_SORT)])
        return self.import_module(module if how.startswith("importlib") else module.partition(".")[0])

    def _make(self, name: str, first: Value, arguments: Arguments) -> Value | None:
        if name == "builtins.range":
            self.use(arguments.all())
            return self.collection(NUMBER)
        if name == "builtins.dict" and not arguments.spread and all(map(self.entries, arguments.positional)):
            result = self.new_dict()
            for other in arguments.positional:
                self.merge_into(result, other)
            result.fields.update(arguments.keywords)
            return one(result)
        if name == "collections.defaultdict" and len(arguments.positional) == 1:
            return one(self.fresh({"": NOTHING, ANY_KEY: self.call(first, Arguments())}, "container"))
        if name == "dataclasses.field":
            factory = arguments.get(None, "default_factory")
            return self.call(factory, Arguments()) if factory else arguments.get(None, "default")
        if name == "builtins.next" and len(arguments.positional) == 1 and all(map(self._is_in_module, first)):
            return first  # `next(model.parameters()).device`
        if name == "functools.singledispatch":
            return first
        if name in ("functools.partial", "builtins.staticmethod"):
            return one(
                Bound(first, Arguments(arguments.positional[1:], arguments.keywords, arguments.spread))
            )
        if name == "os.path.dirname":
            return texts.combine(texts.parent, first)
        if name in rules.SHALLOW_COPIES and all(map(self.classes_of, first)) and not arguments.spread:
            return one(self._shallow_copy(first, arguments))
        return None

    def _is_in_module(self, atom: Atom) -> bool:
        whole = atom.whole if isinstance(atom, Part) and not atom.attribute else None
        return isinstance(whole, Live) and self.inspector.kind(whole.thing) is Kind.MODULE

    def _shallow_copy(self, original: Value, arguments: Arguments) -> Fresh:
        self.use(original)
        copy = self.fresh({SHARED: part_of(original), **dict(arguments.keywords)})
        copy.classes, copy.copy_of = join(map(self.classes_of, original)), original
        copy.settings = dict(arguments.keywords)
        self.call(self.own_member(copy, "__post_init__"), Arguments())
        return copy

    def _look_at_outside(self, value: Value) -> None:
        for atom in value:
            if isinstance(atom, Live) and type(atom.alike) in (list, dict, set, tuple):
                self.glance(atom)
            elif not (isinstance(atom, Module) or (isinstance(atom, Fresh) and atom.role == "container")):
                self.use(one(atom))

    def _access_attribute(self, how: str, holder: Value, arguments: Arguments) -> Value:
        keys = [constant(one(atom)) for atom in arguments.get(1) or UNKNOWN]
        if how in ("setattr", "delattr"):
            for name in keys:
                self.set_attribute(holder, name, arguments.get(2))
            return NUMBER
        if how == "getattr" and all(isinstance(name, str) for name in keys):
            return join(self.attribute(holder, str(name)) for name in keys) | (arguments.get(2) or NOTHING)
        self.use(holder)
        starts = tuple(each.partition(WILDCARD)[0] for each in texts.patterns(arguments.get(1) or UNKNOWN))
        found = join(self._any_attribute(atom, starts) for atom in holder) | (arguments.get(2) or NOTHING)
        return found if how == "getattr" else part_of(holder)

    def _any_attribute(self, atom: Atom, starts: tuple[str, ...]) -> Value:
        """Its name is known to begin with one of `starts`."""
        if isinstance(atom, Module):
            return self.module_attribute(atom, ANY_KEY)
        if isinstance(atom, Library):
            return frozenset(Library(f"{atom.dotted}.{name}") for name in _callables_in(atom.dotted))
        named = (name for name in self.methods(self.classes_of(atom)) if name.startswith(starts))
        methods = join(self.own_member(atom, name) for name in named)
        return part_of(one(atom)) | methods

    def _in_rows(self, name: str, arguments: Arguments) -> Value | None:
        given = [*arguments.positional, *filter(None, [arguments.spread])]
        if name == "builtins.enumerate":
            row = self.row([NUMBER, self.elements(arguments.get(0, "iterable") or UNKNOWN)])
        elif name not in rules.MAKE_ROWS:
            return None
        elif arguments.spread:
            row = self.collection(self.elements(join(given)))
        else:
            row = self.row(map(self.elements, given))
        return self.collection(row)

    def remove_from(self, collection: Value) -> None:
        self.change_outside(collection)
        for atom in collection:
            if isinstance(atom, Fresh):
                atom.fields.setdefault(ANY_KEY, NOTHING)  # so that no key counts as surely there

    def call_collection(self, collection: Value, name: str, arguments: Arguments) -> Value | None:
        """A method of a list, dict or set. None if it is left to the description."""
        is_keyed = name in ("get", "pop", "popleft", "popitem", "setdefault")
        key = constant(arguments.get(0) or UNKNOWN) if is_keyed else ANY_KEY
        key = key if isinstance(key, str) else ANY_KEY
        if name in rules.STORING_METHODS and arguments.positional:
            at = key if name == "setdefault" else ANY_KEY
            self.change_outside(collection, at, arguments.positional[-1])
            for atom in collection if name == "setdefault" else ():
                self.keep_keys(atom, arguments.positional[0])
        elif name in rules.MERGING_METHODS:
            merged = self.items(join(arguments.positional)) | join(value for _, value in arguments.keywords)
            listed = frozenset(atom for atom in join(arguments.positional) if not self.keys_of(atom))
            if name == "update" and (pairs := frozenset(filter(self.is_collection, self.items(listed)))):
                merged |= self.items(pairs, 1)
            self.change_outside(collection, ANY_KEY, merged)
        elif name in rules.REMOVING_METHODS:
            self.remove_from(collection)
        if is_keyed:
            return self.items(collection, key) | (arguments.get(1) or UNKNOWN)
        if name in ("values", "copy"):
            return self.collection(self.items(collection))
        if name == "keys":
            return self.collection(self.elements(collection))
        if name == "items":
            return self.collection(self.row([self.elements(collection), self.items(collection)]))
        handled = rules.STORING_METHODS | rules.MERGING_METHODS | rules.REMOVING_METHODS
        return UNKNOWN if name in handled else None
