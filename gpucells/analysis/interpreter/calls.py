"""A layer of the tracer: work out what a call runs, and pass it to the layer for that kind of code."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from types import FunctionType

from gpucells.analysis import rules
from gpucells.analysis.interpreter import gradients, reads
from gpucells.analysis.interpreter.members import lacks
from gpucells.analysis.interpreter.own_calls import OwnCalls
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee, catalog
from gpucells.analysis.observations import is_scalar
from gpucells.model.objects import Kind, is_memoised

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, UNKNOWN, Arguments, Atom, Bound, Fresh, Library, Live, Method, Part, Value, join, one,
    part_of, reachable, whole_of,
)  # fmt: skip

_MOST_WITHIN = 8  # objects of one class that are told apart inside another


class Calls(OwnCalls):
    def call(self, callee: Value, arguments: Arguments) -> Value:
        return join(self._call(atom, arguments) for atom in callee) or UNKNOWN

    def call_method(self, receiver: Value, name: str, arguments: Arguments) -> Value:
        """Results of libraries are called together, or each step of a chain would multiply them."""
        alike: dict[tuple[str, ...], tuple[list[Callee], set[Atom]]] = {}
        found = NOTHING
        for atom in receiver:
            is_like = len(receiver) > 1 and _is_result(atom) and name not in ("__call__", "forward")
            callees = self.receivers.methods(atom, name) if is_like else []
            if callees and not self.own_methods_within(atom, name):
                alike.setdefault(tuple(each.name for each in callees), (callees, set()))[1].add(atom)
            else:
                found |= self._call_method(atom, name, arguments)
        return found | join(self.apply_any(c, frozenset(atoms), arguments) for c, atoms in alike.values())

    def _call_method(self, atom: Atom, name: str, arguments: Arguments) -> Value:
        is_built_in = isinstance(atom, Live) and type(atom.alike) in (list, dict, set, deque)
        if is_built_in and name in rules.METHODS_THAT_READ_NOTHING:  # looking it up would count as a read
            return self.call_collection(one(atom), name, arguments) or UNKNOWN
        if known := self.known_attribute(atom, name):
            return self.call(known, arguments)
        if lacks(atom, name):
            return NOTHING
        if name == "apply" and self._is_autograd_function(atom):
            return self._apply_autograd_function(atom, arguments)
        result = self.call_library_method(atom, name, arguments)
        if name == "send":  # a generator's code is not followed with what it is sent
            self.change(arguments.all(), by=".send()")
        elif name == "enter_context":
            entering = join(self.own_member(manager, "__enter__") for manager in arguments.all())
            result |= entering and self.call(entering, Arguments())
        if own := self.own_methods_within(atom, name):
            self.use(one(atom))
            result |= self.call(own, arguments)
        return result or self._call_unfound(atom, name, arguments)

    def _is_autograd_function(self, atom: Atom) -> bool:
        if not self.is_class(atom):
            return False
        bases = list(self.library_bases(one(atom)))
        return bool(bases) and all(base is names.resolve("torch.autograd.Function") for base in bases)

    def _apply_autograd_function(self, cls: Atom, arguments: Arguments) -> Value:
        """torch calls its static methods, with a context that belongs to this call."""
        context = self.fresh_of("torch.autograd.function.FunctionCtx")
        first, setup = Arguments((context,)), self.own_member(cls, "setup_context")
        self.use(arguments.all())
        result = self.call(self.own_member(cls, "forward"), arguments if setup else first.then(arguments))
        self.call(setup, Arguments((context, self.collection(arguments.all()), result)))
        self.call(self.own_member(cls, "vmap"), Arguments(spread=arguments.all()))
        later = join(self.own_member(cls, name) for name in ("backward", "vjp", "jvp"))
        self.call(later, Arguments(first.positional, spread=self.fresh_of("torch.Tensor")))
        return result

    def own_methods_within(self, atom: Atom, name: str) -> Value:
        """A part of an object, or a shallow copy, may be an instance of any class that is in there."""
        if not isinstance(atom, Part) and (not isinstance(atom, Fresh) or atom.classes or atom.role):
            return NOTHING
        found = NOTHING
        for each in reachable(one(atom)):
            if isinstance(each, Fresh) and each.role != "class":
                found |= self.own_member(each, name)
            elif isinstance(each, Live) and not is_scalar(each.alike):
                for cls, instances in self.instances_in(each):
                    found |= join(self._member_of(instance, cls, name) for instance in instances)
        return frozenset(each for each in found if isinstance(each, Bound) or self.functions_in(one(each)))

    def _member_of(self, instance: Atom, cls: Value, name: str) -> Value:
        if not isinstance(instance, Part):
            return self.own_member(instance, name)
        functions = self.functions_in(join(value for value, _ in self.definitions(cls, name)))
        return functions and one(Bound(functions, Arguments((one(instance),))))

    def _call_unfound(self, atom: Atom, name: str, arguments: Arguments) -> Value:
        """No class that the object is known to hold has this method."""
        if attributes := self._attributes_within(atom, name) | self.made_up_attribute(atom, name):
            return self.call(attributes, arguments)
        own = join(self._member_of(Part(self.fresh()), one(cls), name) for cls in list(self.own_classes))
        if own and not name.endswith("__"):
            self.change(one(atom), by=f".{name}()")
            return self.call(own, arguments) | part_of(one(atom))
        return self.call_by_name(atom, name, arguments)

    def _attributes_within(self, atom: Atom, name: str) -> Value:
        """Such as a layer of a module that is one of many."""
        found = NOTHING
        for each in reachable(one(atom)) if isinstance(atom, Part) else ():
            if isinstance(each, Fresh) and not each.role:
                found |= each.fields.get(name, NOTHING)
            elif isinstance(each, Live) and not is_scalar(each.alike):
                survey = self.survey(each)
                holders = itertools.chain(survey.modules.objects.values(), *survey.instances.values())
                values = (self.setting(Live(holder, each.variable), name) for holder in holders)
                found |= join(itertools.islice(filter(None, values), _MOST_WITHIN))
        return found

    def _call(self, atom: Atom, arguments: Arguments) -> Value:
        self.tick()
        if isinstance(atom, Library):
            return self.call_library(atom, arguments)
        if isinstance(atom, Bound):
            return self.call(atom.callee, atom.arguments.then(arguments))
        if isinstance(atom, Method):
            return self._call_method(atom.receiver, atom.name, arguments)
        if functions := self.as_functions(atom):
            return join(self.follow(function, arguments) for function in functions)
        if isinstance(atom, Live) and self.is_own_function(atom.alike):
            return self.call_without_source(atom.alike, atom.variable, arguments)
        if isinstance(atom, Live) and gradients.of_wrapper(atom.alike):  # around one without source
            return self.call(self.wrap(reads.wrapped(atom.thing), atom.variable), arguments)
        if isinstance(atom, Live) and is_memoised(atom.alike):  # it may return what it returned before
            self.use(one(atom))
            inner = self.wrap(reads.wrapped(atom.thing), atom.variable)
            return self.call(inner, arguments) | one(Part(atom))
        if self.is_class(atom):
            return self.instantiate(atom, arguments)
        if isinstance(atom, Part) and atom.attribute:
            return self._call_method(Part(atom.whole, sort=atom.sort), atom.attribute, arguments)
        self._call_hooks(atom, arguments)
        if method := self.own_member(atom, "__call__") or self.own_member(atom, "forward"):
            self.use(one(atom))
            return self.call(method, arguments)
        return self._call_object(atom, arguments)

    def _call_hooks(self, layer: Atom, arguments: Arguments) -> None:
        if isinstance(layer, Live) and self.inspector.kind(layer.alike) is Kind.MODULE:
            tables = (reads.table_of(layer.thing, name) for name in ("_forward_pre_hooks", "_forward_hooks"))
            hooks = join(self.wrap(hook, layer.variable) for table in tables for hook in table.values())
            if own := self.functions_in(hooks):
                self.call(own, Arguments((one(layer), self.row(arguments.positional)), spread=UNKNOWN))

    def _call_object(self, atom: Atom, arguments: Arguments) -> Value:
        """A library's object or closure, or something out of a large collection."""
        if isinstance(atom, Live) and not (self.can_change(atom) or callable(atom.alike)):
            return NOTHING  # None or a flag, on a path that is not taken
        if isinstance(atom, Live) and type(atom.thing) is weakref.ref:
            return self.wrap(atom.thing(), atom.variable)
        if isinstance(atom, Live) and type(atom.thing) is FunctionType:
            return self._call_closure(atom, atom.thing, arguments)
        result = self.call_library_method(atom, "__call__", arguments)
        if isinstance(atom, Part | Fresh) and self.layers_of(atom) is None:
            inner = self._functions_within(atom)
            inner |= self.own_methods_within(atom, "__call__") | self.own_methods_within(atom, "forward")
            if inner and self.first_time("passed on", inner, arguments):
                self.use(one(atom))
                result |= self.call(inner, arguments)
            result |= UNKNOWN if inner else NOTHING
        return result or self.call_by_name(atom, "__call__", arguments)

    def _call_closure(self, atom: Live, function: FunctionType, arguments: Arguments) -> Value:
        """One that a described library made, as `torch.vmap` does, passes the arguments on."""
        module, inner = str(function.__globals__.get("__name__")), self._functions_within(Part(atom))
        if not (inner and catalog.is_described(module)):
            return self.apply(catalog.function(f"{module}.{function.__name__}"), one(atom), arguments)
        self.use(one(atom) | arguments.all())
        return self.call(inner, arguments)

    def _functions_within(self, atom: Atom) -> Value:
        held = frozenset(reachable(one(atom), through_sources=isinstance(atom, Fresh)))
        surveyed = (each for each in held if type(each) is Live and isinstance(atom, Part))
        live = (Live(found, each.variable) for each in surveyed for found in self.survey(each).functions)
        return self.functions_in(held) - one(whole_of(atom)) | frozenset(live)


def _is_result(atom: Atom) -> bool:
    """A part, or a library's object of which no attribute is known."""
    if not isinstance(atom, Fresh):
        return isinstance(atom, Part)
    return atom.fields.keys() <= {ANY_KEY} and atom.is_bare
