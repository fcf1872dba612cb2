"""A layer of the tracer: calls into code that it does not follow, judged by descriptions."""

from __future__ import annotations

import abc
import dataclasses
import inspect
import io
import logging
import sys
import weakref
from types import ClassMethodDescriptorType
from typing import Any

from gpucells.analysis.interpreter import on_gpu, outside, texts, undescribed
from gpucells.analysis.interpreter.arguments import Given, may_be
from gpucells.analysis.interpreter.effects import Aspect
from gpucells.analysis.interpreter.items import ITEM
from gpucells.analysis.interpreter.members import part_of
from gpucells.analysis.interpreter.receivers import Receivers
from gpucells.analysis.interpreter.results import Results, views
from gpucells.analysis.interpreter.values import (
    ANY_KEY,
    ANY_SORT,
    NOTHING,
    UNKNOWN,
    Arguments,
    Atom,
    Bound,
    Fresh,
    Library,
    Live,
    Method,
    Module,
    Part,
    Value,
    constant,
    join,
    one,
    reachable,
)
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee, catalog
from gpucells.analysis.libraries.descriptions import Call
from gpucells.model.objects import Kind
from gpucells.model.paths import WILDCARD

_NOT_OF_AN_INSTANCE = (staticmethod, classmethod, ClassMethodDescriptorType, type)


class LibraryCalls(Results):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.scoped = False  # the call being traced is a `with` item or a decorator
        tracer = weakref.proxy(self)  # a cycle would keep the cell's inputs alive until a collection
        self.receivers = Receivers(self.inspector, lambda atom: tracer.survey(atom))
        self.library_calls: list[tuple[str, Value]] = []

    @abc.abstractmethod
    def call_method(self, receiver: Value, name: str, arguments: Arguments) -> Value: ...

    @abc.abstractmethod
    def own_methods_within(self, atom: Atom, name: str) -> Value: ...

    # Finding the callee

    def call_library(self, function: Library, arguments: Arguments) -> Value:
        owner, _, name = function.dotted.rpartition(".")
        holder = names.resolve(owner)
        if names.is_class(holder):
            return self._call_on_class(holder, name, arguments)
        callee = catalog.function(function.dotted)
        if self.inspector.is_own(callee.thing):  # the user has put it there
            return self.call(one(Live(callee.thing, function.dotted)), arguments)
        if (result := self.call_builtin(callee.name, arguments)) is not None:
            return result
        is_object = not (callee.calls or names.is_class(callee.thing) or inspect.isroutine(callee.thing))
        if is_object and (of_object := catalog.method(type(callee.thing), "__call__")).calls:
            return self.apply(of_object, one(function), arguments)
        if callee.calls or names.is_module(holder):
            return self.apply(callee, NOTHING, arguments)
        if holder is not names.MISSING:
            return self.apply(catalog.method(type(holder), name), one(Library(owner)), arguments)
        if owner.endswith(ITEM) and catalog.is_described(owner):
            return self.call_by_name(Library(owner), name, arguments)
        return self.apply(callee, NOTHING, arguments)

    def _call_on_class(self, cls: type, name: str, arguments: Arguments) -> Value:
        callee = catalog.method(cls, name)
        if not callee.calls and (static := catalog.function(f"{cls.__module__}.{cls.__name__}.{name}")).calls:
            callee = static
        if isinstance(callee.thing, _NOT_OF_AN_INSTANCE) or not arguments.positional:
            return self.apply(callee, NOTHING, arguments)
        receiver, *rest = arguments.positional  # as in `list.append(log, 1)`
        arguments = dataclasses.replace(arguments, positional=tuple(rest))
        if name == "__init__":
            return self.initialise(callee, receiver, arguments)
        return self.apply(callee, receiver, arguments)

    def initialise(self, base: Callee, instance: Value, arguments: Arguments) -> Value:
        """A library's class sets up an instance of the user's subclass, as its own constructor would."""
        name = base.name.removesuffix(".__init__")
        cls = getattr(base.thing, "__qualname__", "").rpartition(".")[0]
        module = getattr(base.thing, "__module__", None)
        made = self.apply(catalog.function(f"{module}.{cls}" if module and cls else name), NOTHING, arguments)
        for atom in instance:
            self.keep_in(atom, ANY_KEY, arguments.all())
            if isinstance(atom, Fresh):
                self.inherit(atom, made)
        return UNKNOWN

    def inherit(self, instance: Fresh, made: Value) -> None:
        for each in made:
            if isinstance(each, Fresh):
                instance.settings |= each.settings
                if each.role == "layers":
                    instance.role = each.role
                    instance.fields.update(each.fields)
                    self.forget_uses()

    def call_library_method(self, receiver: Atom, name: str, arguments: Arguments) -> Value:
        """Nothing if no library is known to give the object such a method."""
        value = one(receiver)
        if texts.is_text(receiver) and (how := texts.METHODS.get(name)):
            self.use(arguments.all())
            return texts.combine(how, value, *arguments.positional)
        if self.is_collection(receiver) and (result := self.call_collection(value, name, arguments)):
            return result
        if name in ("__call__", "forward") and (layers := self.layers_of(receiver)) is not None:
            self.use(value)
            passed = arguments.all()
            for layer in layers:
                passed = self.call(layer, Arguments((passed,)))
            return passed
        return self._apply_any(self.receivers.methods(receiver, name), value, arguments)

    def call_by_name(self, receiver: Atom, name: str, arguments: Arguments) -> Value:
        """A method of an object of which nothing is known."""
        whole = receiver.whole if isinstance(receiver, Part) else receiver
        is_anything = isinstance(whole, Fresh) and ANY_SORT in whole.sorts
        callees = [] if name == "__call__" or is_anything else catalog.methods_named(name)
        callees = list(filter(_is_worth_guessing, callees)) or callees
        result = self._apply_any(callees, one(receiver), arguments)
        return result or self.call_undescribed(
            f".{name}()" if name != "__call__" else "", "", one(receiver), arguments
        )

    def _apply_any(self, callees: list[Callee], receiver: Value, arguments: Arguments) -> Value:
        if len(callees) > 1:
            callees = [each for each in callees if not inspect.isgetsetdescriptor(each.thing)] or callees
            callees = [each for each in callees if self._given(each, receiver, arguments).fits] or callees
            # Or `.set()` and `.start()` of an unknown object would always be the rare ones that block.
            callees = [each for each in callees if not any(map(_blocks, each.calls))] or callees
        return join(self.apply(callee, receiver, arguments) for callee in callees)

    # Described calls

    def _given(self, callee: Callee, receiver: Value, arguments: Arguments) -> Given:
        return Given(callee, receiver, arguments, self.setting)

    def apply(self, callee: Callee, receiver: Value, arguments: Arguments) -> Value:
        package = names.package_of(callee.name)
        if self.inspector.is_own(callee.thing):
            with_self = Arguments((receiver,)).then(arguments) if receiver else arguments
            return self.call(one(Live(callee.thing, callee.name)), with_self)
        if not callee.calls:
            return self.call_undescribed(callee.name, package, receiver, arguments)
        scoped, given = self.scoped, self._given(callee, receiver, arguments)
        self.claims.packages.add(package)
        self.claims.may_use_gpu |= not undescribed.is_on_host(callee.name)
        self.library_calls.append((callee.name, arguments.all() | receiver))
        from_callbacks = self._hand_over(arguments, receiver)
        if not any(call.returns == "layers" for call in callee.calls):
            from_callbacks |= self._call_objects(arguments.all(), receiver, names.described_in(callee.name))
        if callee.name in catalog.caught:
            self.change(arguments.all() | receiver, by=callee.name)
        calls = [call for call in callee.calls if given.applies(call)]
        for call in calls:
            outside.claim_for_call(self.claims, callee.name, call, given, scoped)
            on_gpu.claim_for_call(self.claims, callee.name, call, given)
            self._apply_to_objects(callee, call, given)
        deciding = [call for call in calls if call.returns or call.gives] or [Call(callee.calls[0].package)]
        results = (self.result_of(callee, call, given, from_callbacks) for call in deciding)
        return join([*results, self._apply_keywords(callee, given)]) or UNKNOWN

    def _apply_to_objects(self, callee: Callee, call: Call, given: Given) -> None:
        if call.pickles:
            self._need_classes_by_name(given.arguments.all())
        if call.logs:
            self._write_to_handlers(given.receiver)
        target, kept = given.all_of(call.changes), given.all_of(call.keeps)
        for atom in target:
            if isinstance(atom, Library):
                self._change_shared(atom)
            elif isinstance(atom, Live) and self.inspector.kind(atom.thing) in (Kind.STATEFUL, Kind.UNKNOWN):
                self.keep_in(atom, ANY_KEY, kept)  # any use counts as a change already
            elif call.part == "outside" and isinstance(atom, Part) and _is_of_collection(callee, given):
                self.change(one(atom), Aspect.CONTAINERS)
                self.keep_in(atom.whole, ANY_KEY, kept)
            elif call.part == "outside":
                key = constant(given.all_of(call.under) or UNKNOWN)
                self.change_outside(one(atom), key, kept or None)
            else:
                aspect = Aspect("modules" if call.part == "mode" else call.part)
                self.change(one(atom), aspect, only_if_training=call.part == "mode")
                self.keep_in(atom.whole if isinstance(atom, Part) else atom, ANY_KEY, kept)

    def _change_shared(self, atom: Library) -> None:
        """Something that a library's module holds, such as `sys.path`."""
        thing = names.resolve(atom.dotted.removesuffix(f".{ITEM}"))
        if thing is not names.MISSING and not isinstance(thing, io.IOBase):
            if self.inspector.kind(thing) is not Kind.INERT:
                self.change_outside(one(atom))

    def _apply_keywords(self, callee: Callee, given: Given) -> Value:
        """What libraries agree on. Return what the call may give back because of it."""
        changed = given.named.get("out", NOTHING)
        if not (names.is_class(callee.thing) or callee.name.rpartition(".")[2][:1].isupper()):
            flags = (
                v for name, v in given.named.items() if name == "inplace" or name.startswith("overwrite_")
            )
            if may_be(join(flags), None):
                changed |= given.first if "inplace" in given.named else given.arguments.all()
        self.change(changed)
        changed = frozenset(atom for atom in changed if not self.is_immutable(atom))
        return changed | (
            views(given.first) if may_be(given.named.get("copy", NOTHING), "False") else NOTHING
        )

    def _need_classes_by_name(self, value: Value) -> None:
        """Pickle finds a class by its name, which must not have been rebound meanwhile."""
        namespace = self.world.notebook.namespace
        classes = {k: v for k, v in list(namespace.items()) if names.is_class(v) and self.inspector.is_own(v)}
        if any(isinstance(atom, Live | Fresh | Part) for atom in value):
            self.claims.globals.update(classes)
        self.own_classes.update(Live(cls, name) for name, cls in classes.items())

    def _write_to_handlers(self, logger: Value) -> None:
        everyone = [logging.root, *list(logging.Logger.manager.loggerDict.values())]
        known = [
            atom.thing for atom in logger if isinstance(atom, Live) and isinstance(atom.thing, logging.Logger)
        ]
        consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        for each in known if logger and len(known) == len(logger) else everyone if logger else [logging.root]:
            outside.write(self.claims, frozenset(map(Live, undescribed.log_files(each))))
            streams = (vars(handler).get("stream") for handler in undescribed.handlers(each))
            self.use(
                frozenset(Live(s, "a log's stream") for s in streams if _is_kept(s) and s not in consoles)
            )

    def _hand_over(self, arguments: Arguments, receiver: Value) -> Value:
        """The library reads its arguments, and may call those that are functions with the others."""
        everything = arguments.all()
        own = self.functions_in(everything) | {atom for atom in everything if isinstance(atom, Bound)}
        theirs = frozenset(filter(self._is_callback, everything))
        data = everything - own - theirs
        self.use(everything - own | receiver)
        self.read_annotations(own)
        passed = part_of(data | receiver) | UNKNOWN
        for atom in data:
            if isinstance(atom, Part) and atom.attribute:
                own |= self.own_methods_within(atom, atom.attribute)
        was_scoped, self.scoped = self.scoped, False
        results = join(self.call(one(callback), Arguments(spread=passed)) for callback in own)
        results |= join(self.call(one(callback), Arguments((passed,))) for callback in theirs)
        self.scoped = was_scoped
        self.use(results)
        return results

    def _call_objects(self, given: Value, receiver: Value, package: str) -> Value:
        """The user's objects may be called with the other arguments, as by `map`, or fitted to them."""
        plain = (atom for atom in given if not self.classes_of(atom))
        data = frozenset(atom for atom in plain if any(map(self._can_change, reachable(one(atom)))))
        wanted = catalog.called_back(package) | catalog.called_back(names.PYTHON)
        if not data and package == names.PYTHON:
            return NOTHING
        callees = frozenset(atom for atom in given if data and self.classes_of(atom) == one(atom))
        for atom in filter(self.is_instance, given if data else ()):
            callees |= self.own_member(atom, "__call__") or self.own_member(atom, "forward")
        for atom in reachable(given | receiver):
            within = self.instances_in(atom) if isinstance(atom, Live) and self._can_change(atom) else ()
            for classes, instances in [(atom.classes, one(atom))] if isinstance(atom, Fresh) else within:
                methods = (each for name, each in self.methods(classes).items() if name in wanted)
                if found := join(methods):
                    callees |= one(Bound(found, Arguments((instances,))))
        was_scoped, self.scoped = self.scoped, False
        results = join(
            self.call(one(callee), Arguments(spread=part_of(data) | UNKNOWN)) for callee in callees
        )
        self.scoped = was_scoped
        return results

    def _is_callback(self, atom: Atom) -> bool:
        if isinstance(atom, Part) and atom.attribute:
            callees = self.receivers.methods(Part(atom.whole), atom.attribute)
            return any(call.changes or call.draws for callee in callees for call in callee.calls)
        if not isinstance(atom, Library):
            return isinstance(atom, Method)
        thing = names.resolve(atom.dotted)
        if thing is names.MISSING:
            return bool(catalog.function(atom.dotted).calls)
        return callable(thing) and not (names.is_class(thing) and catalog.is_described(atom.dotted))

    # Undescribed calls

    def call_undescribed(self, name: str, package: str, receiver: Value, arguments: Arguments) -> Value:
        """It may do anything with what it is given. `package` is empty if it cannot be told."""
        what = name or next(
            (f"{a.variable}()" for a in receiver if isinstance(a, Live)), "an unknown function"
        )
        everything = arguments.all() | receiver
        undescribed.claim_package(self.claims, package, what)
        held = everything | self._hand_over(arguments, receiver)
        self.change(everything, by=what)
        for atom in reachable(held):
            self._expose(atom, what, is_receiver=atom in receiver)
        for atom in receiver:
            if isinstance(atom, Live | Fresh):
                self.keep_in(atom, ANY_KEY, self.mutable(arguments.all()))
        result = self.made_from(everything)
        result.sorts = frozenset([name if _is_class_name(name) else package] if package else [])
        if kept := self.mutable(held):
            result.fields[ANY_KEY] = kept
        return one(result)

    def _expose(self, atom: Atom, what: str, is_receiver: bool) -> None:
        """Undescribed code may call any method of the user's, and touch any path."""
        paths: set[str] = set()
        if texts.is_text(atom):
            paths = set() if is_receiver else texts.patterns(one(atom))
        elif isinstance(atom, Live) and self.first_time("exposed", atom):
            paths = self.inspector.paths_within(self.survey(atom))
            if type(atom.thing) is tuple:
                paths.update(each for each in atom.thing[:64] if type(each) is str)
            for cls, instances in self.instances_in(atom):
                self.call_each(self.methods(cls), instances)
            found = self.survey(atom)
            for each in found.classes:
                if not any(each in other.__mro__ for other in found.instances):
                    self._expose_class(one(Live(each, atom.variable)))
        elif isinstance(atom, Fresh) and atom.role == "class":
            self._expose_class(one(atom))
        elif isinstance(atom, Module):
            self.set_module_attribute(atom, ANY_KEY, UNKNOWN)
        elif isinstance(atom, Fresh) and atom.classes and atom.role != "class":
            self.call_each(self.methods(atom.classes), one(atom))
        elif not is_receiver and _may_be_any_text(atom):
            paths = {WILDCARD}
        undescribed.claim_paths(self.claims, paths, what)

    def _expose_class(self, cls: Value) -> None:
        if self.first_time("exposed class", cls):
            self.call_each(self.methods(cls), self.call(cls, Arguments(spread=UNKNOWN)))


def _may_be_any_text(atom: Atom) -> bool:
    if isinstance(atom, Fresh):
        return not (atom.role or atom.classes or atom.copy_of) and atom.sorts == {names.PYTHON}
    return one(atom) == UNKNOWN or (isinstance(atom, Library) and atom.dotted.endswith(ITEM))


def _is_of_collection(callee: Callee, given: Given) -> bool:
    return bool(given.receiver) and names.package_of(callee.name) in ("builtins", "collections")


def _is_class_name(name: str) -> bool:
    return names.is_class(names.resolve(name))


def _is_kept(stream: Any) -> bool:
    return isinstance(stream, io.StringIO) or isinstance(getattr(stream, "name", None), str)


def _is_worth_guessing(callee: Callee) -> bool:
    """Or `.copy()` would make any object a PIL image, of which most uses are undescribed."""
    has_effects = any(c.changes or c.reads or c.writes or c.opens or c.draws for c in callee.calls)
    return has_effects or catalog.is_described(callee.name)


def _blocks(call: Call) -> bool:
    return bool(call.alone or call.thread or call.state or call.gpu)
