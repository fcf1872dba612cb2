"""A layer of the tracer: which function or method of a library a call means."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from types import ClassMethodDescriptorType

from gpucells.analysis.interpreter import texts
from gpucells.analysis.interpreter.arguments import Given
from gpucells.analysis.interpreter.described_calls import DescribedCalls
from gpucells.analysis.interpreter.items import ITEM
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee, catalog

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, ANY_SORT, NOTHING, UNKNOWN, Arguments, Atom, Fresh, Library, Live, Value, join, one, whole_of,
)  # fmt: skip

_NOT_OF_AN_INSTANCE = (staticmethod, classmethod, ClassMethodDescriptorType, type)


class LibraryCalls(DescribedCalls):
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
        return self.apply_any(self.receivers.methods(receiver, name), value, arguments)

    def call_by_name(self, receiver: Atom, name: str, arguments: Arguments) -> Value:
        """A method of an object of which nothing is known."""
        whole = whole_of(receiver)
        is_anything = isinstance(whole, Fresh) and ANY_SORT in whole.sorts
        callees = [] if name == "__call__" or is_anything else catalog.methods_named(name)
        result = self.apply_any(_likeliest(callees, _is_worth_guessing), one(receiver), arguments)
        what = "" if name == "__call__" else f".{name}()"
        return result or self.call_undescribed(what, "", one(receiver), arguments)

    def apply_any(self, callees: list[Callee], receiver: Value, arguments: Arguments) -> Value:
        def fits(callee: Callee) -> bool:
            return Given(callee, receiver, arguments, self.setting).fits

        likeliest = _likeliest(callees, _is_no_attribute, fits, _does_not_block)
        return join(self.apply(callee, receiver, arguments) for callee in likeliest)


def _likeliest(callees: list[Callee], *tests: Callable[[Callee], bool]) -> list[Callee]:
    """Narrow them down by each test in turn, unless none of those that are left passes it."""
    for test in tests:
        if len(callees) > 1:
            callees = list(filter(test, callees)) or callees
    return callees


def _is_worth_guessing(callee: Callee) -> bool:
    """Or `.copy()` would make any object a PIL image, of which most uses are undescribed."""
    has_effects = any(c.changes or c.reads or c.writes or c.opens or c.draws for c in callee.calls)
    return has_effects or catalog.is_described(callee.name)


def _is_no_attribute(callee: Callee) -> bool:
    return not inspect.isgetsetdescriptor(callee.thing)


def _does_not_block(callee: Callee) -> bool:
    """Or `.set()` and `.start()` of an unknown object would always be the rare ones that do."""
    return not any(call.alone or call.thread or call.state or call.gpu for call in callee.calls)
