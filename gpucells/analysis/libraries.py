"""The third layer of the tracer: calls into code that it cannot see, judged by the rule tables."""

from __future__ import annotations

import contextvars
import sys
from collections.abc import MutableMapping, MutableSequence, MutableSet
from types import ModuleType

from gpucells.analysis import on_gpu, outside, rules, texts
from gpucells.analysis.effects import Aspect
from gpucells.analysis.members import NOTHING, Members, part_of
from gpucells.analysis.values import (
    ANY_KEY,
    UNKNOWN,
    Arguments,
    Atom,
    Bound,
    Fresh,
    Library,
    Live,
    Part,
    Value,
    constant,
    join,
    one,
)
from gpucells.model.objects import Kind


class Libraries(Members):
    scoped = False  # the call being traced is a `with` item or a decorator

    def call_library(self, function: Library, arguments: Arguments) -> Value:
        key, (owner, _, name) = function.key, function.dotted.rpartition(".")
        if (result := self._call_transparent(key, arguments)) is not None:
            return result
        outside.claim_for_function(self.claims, function, arguments, self.scoped)
        on_gpu.claim_for_function(self.claims, function, arguments)
        if name in rules.FILE_METHODS and key not in rules.FILE_FUNCTIONS:
            outside.claim_for_method(self.claims, UNKNOWN, name, arguments)
        if name in rules.CONTAINER_MUTATORS and _is_module_level_collection(owner):
            self.change_outside(one(Library(owner)))
        if key in rules.PICKLERS:
            self._need_classes_by_name(arguments.all())
        self._hand_over(arguments, NOTHING)
        first = arguments.get(0, "tensor", "input", "x", "a") or UNKNOWN
        if key in rules.CHANGE_FIRST_ARGUMENT:
            self._change_and_keep(first, join(arguments.positional[1:]), key)
        elif key in rules.TRAINABLE_ALIASES or (
            key.startswith("torch.") and _is_in_place(name) and key not in rules.ONLY_CHANGE_GRADIENTS
        ):
            self.change(first, Aspect.BUFFERS)
        changed = self._apply_keywords(name, first, arguments)
        return changed | self._result_of_function(key, name, first, arguments)

    def _call_transparent(self, key: str, arguments: Arguments) -> Value | None:
        """Functions that do not really use their arguments."""
        first = arguments.get(0) or UNKNOWN
        if key in rules.IGNORE_ARGUMENTS:
            return one(Library("functools.wraps")) if key == "functools.wraps" else first
        if key == "functools.partial":
            return one(
                Bound(first, Arguments(arguments.positional[1:], arguments.keywords, arguments.spread))
            )
        if key == "builtins.getattr" and isinstance(name := constant(arguments.get(1) or UNKNOWN), str):
            return self.attribute(first, name) | (arguments.get(2) or NOTHING)
        if key in rules.LOOK_ONLY_AT_THE_OUTSIDE:
            for atom in first:
                if isinstance(atom, Live) and type(atom.thing) in (list, dict, set, tuple):
                    self.glance(atom)
                elif not (isinstance(atom, Fresh) and atom.role == "container"):
                    self.use(one(atom))
            return join(map(self.classes_of, first)) | UNKNOWN if key == "builtins.type" else UNKNOWN
        return None

    def _need_classes_by_name(self, value: Value) -> None:
        """Pickle finds a class by its name, which must not have been rebound meanwhile."""
        namespace = self.world.notebook.namespace
        if any(isinstance(atom, Live | Fresh | Part) for atom in value):
            own = (name for name, thing in list(namespace.items()) if isinstance(thing, type))
            self.claims.globals.update(name for name in own if self.inspector.is_own(namespace.get(name)))

    def _hand_over(self, arguments: Arguments, receiver: Value) -> None:
        """The library reads its arguments, and may call those that are functions with the others."""
        everything = arguments.all()
        callbacks = self.functions_in(everything) | {atom for atom in everything if isinstance(atom, Bound)}
        callbacks |= {atom for atom in everything if isinstance(atom, Part) and atom.attribute}
        data = everything - callbacks
        self.use(data | receiver)
        self.read_annotations(callbacks)
        for callback in callbacks:
            if isinstance(callback, Part) and not _may_mutate(callback.attribute or ""):
                self.use(one(callback))
            else:
                self.use(self.call(one(callback), Arguments(spread=part_of(data | receiver) | UNKNOWN)))

    def _change_and_keep(self, target: Value, kept: Value, key: str) -> None:
        if key in ("builtins.setattr", "builtins.delattr"):
            self.change(target, Aspect.MODULES)
        self.change_outside(target, ANY_KEY, kept or None)

    def _apply_keywords(self, name: str, target: Value, arguments: Arguments) -> Value:
        """Handle `out=` and `inplace=`. Return what the call may give back because of them."""
        changed = NOTHING
        for keyword, value in arguments.keywords:
            if keyword == "out":
                changed |= value
            elif keyword in rules.IN_PLACE_KEYWORDS and name not in rules.CONVERSIONS:
                if constant(value) in (ANY_KEY, rules.IN_PLACE_KEYWORDS[keyword]) and not name[:1].isupper():
                    changed |= target
        self.change(changed)
        return changed

    def _result_of_function(self, key: str, name: str, first: Value, arguments: Arguments) -> Value:
        if key in rules.PATH_JOINERS:
            return texts.combine(texts.join_path, *arguments.positional, *filter(None, [arguments.spread]))
        if key in rules.PATH_KEEPERS:
            return texts.combine(str, first)
        if key in rules.OPENERS | rules.STREAMS:
            return one(self.fresh(role="stream"))
        if key in rules.VIEW_FUNCTIONS or key in ("builtins.vars", "builtins.getattr") or _is_in_place(name):
            return self.functions_in(first) or part_of(first)
        if key in rules.ITEM_PICKERS:
            return self.elements(first) | join(arguments.positional[1:])
        if (collected := self._collected(key, arguments)) is not None:
            return self.collection(collected)
        result = self.made_from(arguments.all())
        if key in rules.HOLDERS or (name[:1].isupper() and key not in rules.COPYING_CLASSES):
            result.fields.update(arguments.keywords)
            if held := join([*arguments.positional, arguments.spread]):
                result.fields[ANY_KEY] = held
        return one(result)

    def _collected(self, key: str, arguments: Arguments) -> Value | None:
        given = [*arguments.positional, *filter(None, [arguments.spread])]
        if key == "builtins.enumerate":
            return self.row([UNKNOWN, self.elements(arguments.get(0, "iterable") or UNKNOWN)])
        if key in ("builtins.zip", "itertools.product", "itertools.zip_longest"):
            if arguments.spread:
                return self.collection(self.elements(join(given)))
            return self.row(map(self.elements, given))
        if key in rules.COLLECTORS:
            return self.elements(join(given))
        return None

    def call_library_method(self, receiver: Atom, name: str, arguments: Arguments) -> Value:
        value = one(receiver)
        outside.claim_for_method(self.claims, value, name, arguments)
        on_gpu.claim_for_method(self.claims, name, arguments)
        if texts.is_text(receiver):
            self.use(arguments.all())
            how = texts.METHODS.get(name)
            return texts.combine(how, value, *arguments.positional) if how else UNKNOWN
        if self.is_collection(receiver) and (result := self._call_collection(value, name, arguments)):
            return result
        if (
            isinstance(receiver, Live)
            and isinstance(receiver.thing, contextvars.ContextVar)
            and name == "set"
        ):
            self.claims.foreground = f"it sets the context variable `{receiver.variable}`"
        self._hand_over(arguments, value)
        if not self._is_harmless(receiver, name):
            self._apply_mutators(value, name, arguments)
        changed = self._apply_keywords(name, value, arguments)
        if name in rules.VIEW_METHODS or _is_in_place(name):
            return part_of(value)
        return changed | one(self.made_from(arguments.all() | value))

    def is_collection(self, atom: Atom) -> bool:
        if isinstance(atom, Live):
            return self.inspector.kind(atom.thing) is Kind.CONTAINER
        return isinstance(atom, Fresh) and atom.role == "container"

    def _call_collection(self, collection: Value, name: str, arguments: Arguments) -> Value | None:
        """A method of a list, dict or set, which moves items about without looking into them."""
        key = constant(arguments.get(0) or UNKNOWN)
        key = key if isinstance(key, str) else ANY_KEY
        if name in rules.STORING_METHODS and arguments.positional:
            self.change_outside(
                collection, key if name == "setdefault" else ANY_KEY, arguments.positional[-1]
            )
        elif name in rules.MERGING_METHODS:
            merged = self.items(join(arguments.positional)) | join(value for _, value in arguments.keywords)
            self.change_outside(collection, ANY_KEY, merged)
        elif name in rules.CONTAINER_MUTATORS:
            if name == "sort":
                self._hand_over(arguments, collection)
            self.change_outside(collection)
        if name in ("get", "pop", "popleft", "popitem", "setdefault"):
            return self.items(collection, key) | (arguments.get(1) or UNKNOWN)
        if name in ("values", "copy"):
            return self.collection(self.items(collection))
        if name == "keys":
            return self.collection(self.elements(collection))
        if name == "items":
            return self.collection(self.row([self.elements(collection), self.items(collection)]))
        return UNKNOWN if name in rules.CONTAINER_MUTATORS else None

    def _is_harmless(self, receiver: Atom, name: str) -> bool:
        whole = receiver.whole if isinstance(receiver, Part) else receiver
        if not isinstance(whole, Live):
            return False
        package = type(whole.thing).__module__.partition(".")[0]
        return f"{package}.{name}" in rules.HARMLESS_METHODS

    def _apply_mutators(self, receiver: Value, name: str, arguments: Arguments) -> None:
        if name in rules.METHODS_CHANGING_FIRST_ARGUMENT:
            self.change_outside(arguments.get(0) or UNKNOWN)
        if name in rules.MODULE_MUTATORS:
            self.change(receiver, Aspect.MODULES, only_if_training=name == "eval")
        if name in rules.BUFFER_MUTATORS or _is_in_place(name):
            self.change(receiver, Aspect.BUFFERS)
        if name in rules.CONTAINER_MUTATORS:
            self.change(receiver, Aspect.CONTAINERS)
        if name in rules.STORING_METHODS | rules.MERGING_METHODS or name.startswith("register_"):
            for atom in receiver:
                whole = atom.whole if isinstance(atom, Part) else atom
                self.keep_in(whole, ANY_KEY, arguments.all())


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")


def _may_mutate(name: str) -> bool:
    return _is_in_place(name) or name in rules.CONTAINER_MUTATORS or name in rules.BUFFER_MUTATORS


def _is_module_level_collection(dotted: str) -> bool:
    """True of `sys.path` and `os.environ`; false of a module, whose `sort` or `remove` is a function."""
    root, *steps = dotted.split(".")
    thing = sys.modules.get(root)
    if thing is None:
        return dotted.endswith(("rcParams", "environ"))
    for step in steps:
        thing = vars(thing).get(step) if isinstance(thing, ModuleType) else None
    return isinstance(thing, MutableMapping | MutableSequence | MutableSet) or dotted.endswith("rcParams")
