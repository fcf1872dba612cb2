"""A layer of the tracer: the values that stand for objects, and what can be told by looking at them."""

from __future__ import annotations

import functools
import sys
import weakref
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from gpucells.analysis import observations
from gpucells.analysis.interpreter import gradients, on_gpu, reads, undescribed
from gpucells.analysis.interpreter.base import Base
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.observations import Symbol, observed
from gpucells.model.objects import Kind, Survey, is_memoised
from gpucells.model.shallow import referent
from gpucells.patching import stand_ins

from gpucells.analysis.interpreter.values import (  # isort: skip
    UNKNOWN, Arguments, Atom, Bound, Fresh, Library, Live, Method, Module, Parameter, Part, Value, one,
)  # fmt: skip

_LIBRARY_CALLABLES = ("ufunc", "_ArrayFunctionDispatcher", "cython_function_or_method", "_lru_cache_wrapper")


class LiveObjects(Base):
    def survey(self, atom: Live) -> Survey:
        return reads.survey(self.world, atom.thing)

    def can_change(self, atom: Atom) -> bool:
        return isinstance(atom, Live) and self.inspector.kind(atom.alike) is not Kind.INERT

    def is_immutable(self, atom: Atom) -> bool:
        if isinstance(atom, Live):
            return isinstance(atom.alike, tuple | frozenset) or not self.can_change(atom)
        return not isinstance(atom, Fresh | Part)

    def mutable(self, value: Value) -> Value:
        """A tuple counts, for what it may hold."""
        return frozenset(
            atom
            for atom in value
            if not self.is_immutable(atom) or (isinstance(atom, Live) and type(atom.alike) is tuple)
        )

    def is_plain_holder(self, thing: object) -> bool:
        kind = self.inspector.kind(thing)
        own = self.inspector.is_own(thing) or (kind is Kind.SEALED and self.inspector.is_own(type(thing)))
        return own or kind in (Kind.CONTAINER, Kind.RECORD, Kind.MODULE)

    def wrap(self, thing: Any, variable: str) -> Value:
        """The value that stands for a live object."""
        if type(thing) is Symbol:
            return one(Parameter(thing, variable))
        if observations.is_scalar(thing):
            return one(Live(thing, variable))
        if self.log:
            self.log.expect(thing)
        return self._wrap(thing, variable)

    def _wrap(self, thing: Any, variable: str) -> Value:
        if type(thing) in weakref.ProxyTypes:
            thing = referent(thing)
        if type(thing) in (MethodType, stand_ins.StandIn) and (drawing := _redirected(thing)):
            return one(Library(drawing))
        cls = type(thing := stand_ins.original(thing))
        if thing is self.world.notebook.namespace:
            self.looks_up_any_name(f"`{variable}` is the notebook's namespace")
            return UNKNOWN
        if issubclass(cls, ModuleType):
            members = names.members(thing)
            name = members.get("__name__", "")
            return one(Module(name, members) if self.inspector.is_own_module(members) else Library(name))
        if self.inspector.is_own(thing):
            return one(Live(thing, variable))
        if cls is functools.partial:
            given = tuple(self.wrap(argument, variable) for argument in thing.args)
            named = tuple((key, self.wrap(value, variable)) for key, value in thing.keywords.items())
            return one(Bound(self.wrap(thing.func, variable), Arguments(given, named)))
        is_bound = cls in (MethodType, BuiltinFunctionType)
        if is_bound and not isinstance(thing.__self__, ModuleType | type | None):
            return self._wrap_method(thing, variable)
        is_wrapper = cls.__name__ in _LIBRARY_CALLABLES or names.is_patch(thing)
        if cls in (FunctionType, BuiltinFunctionType) or is_wrapper:
            return self._wrap_library_function(thing, variable)
        if issubclass(cls, type):
            return one(Library(_library_name(thing)))
        if cls is MethodType and issubclass(type(thing.__self__), type):
            return self._wrap_class_method(thing, variable)
        if self.inspector.kind(thing) is Kind.SETTINGS:
            return one(Library(_module_of(thing) or _named_after(cls, variable)))
        return one(Live(thing, variable))

    def _wrap_method(self, method: Any, variable: str) -> Value:
        if self.inspector.is_own(function := getattr(method, "__func__", None)):
            receiver = self.wrap(method.__self__, variable)
            return one(Bound(one(Live(function, variable)), Arguments((receiver,))))
        name = getattr(method, "__name__", "")
        if family := _global_generator(self.world, method.__self__):  # `from random import shuffle`
            if not _is_rebound(self.world, variable, method):
                self.holds_global_generator(variable)
            return one(Library(f"{family}.{name}"))
        return one(Method(Live(method.__self__, variable), name))

    def _wrap_class_method(self, method: Any, variable: str) -> Value:
        if self.inspector.is_own(method.__func__) or self.inspector.is_own(method.__self__):
            return self._wrap_method(method, variable)
        return one(Library(f"{_library_name(method.__self__)}.{method.__name__}"))

    def holds_global_generator(self, variable: str) -> None:
        self.run_alone(
            f"`{variable}` holds a global random generator itself, so a task's own cannot replace it"
        )

    def _wrap_library_function(self, function: Any, variable: str) -> Value:
        if type(function) is FunctionType:
            if _captures_graphs(self.world, function):
                on_gpu.uses_graph_in(self.claims, variable)
            self.claims.compiled_graphs |= on_gpu.is_compiled_to_capture(function)
        if gradients.of_wrapper(function) == "off" and self.inspector.is_own(function.__wrapped__):
            return one(Live(function, variable))
        inner = wrapper_function = function
        while (inner := reads.wrapped(inner)) is not None:
            self.tick()
            if gradients.of_wrapper(wrapper_function) == "on":
                self.may_record_anywhere()
            wrapper_function = inner
            if self.inspector.is_own(inner):
                wrapper = getattr(function, "__globals__", {}).get("__name__", "functools")
                unknown = () if catalog.is_described(wrapper) else [Library(f"{wrapper}.{inner.__name__}")]
                variants = filter(self.inspector.is_own, reads.variants(function))
                own = [function if is_memoised(function) else inner, *variants]
                return frozenset([*(Live(each, variable) for each in own), *unknown])
        if "<locals>" in getattr(function, "__qualname__", "") and getattr(function, "__closure__", None):
            return one(Live(function, variable))
        return one(Library(_library_name(function)))


@observed()
def _redirected(thing: Any) -> str | None:
    """The name of a function that draws from the generator of the cell that calls it."""
    return f"{stand_ins.random_module_of(thing)}.{thing.__name__}" if stand_ins.is_redirected(thing) else None


@observed()
def _global_generator(world: World, thing: object) -> str | None:
    return world.notebook.inspector.global_generator(thing)


@observed()
def _is_rebound(world: World, variable: str, method: object) -> bool:
    """Whether the variable will hold a stand-in for this method of a global generator while tasks run."""
    module, _, key = variable.rpartition(".")
    scope = getattr(sys.modules.get(module), "__dict__", world.notebook.namespace)
    return scope.get(key) is method and type(method) is not MethodType


@observed()
def _captures_graphs(world: World, function: FunctionType) -> bool:
    return world.notebook.inspector.captures_graphs(function)


@observed()
def _library_name(thing: Any) -> str:
    """What a description calls a function or class, or else where it says that it is from."""
    defined_in = getattr(thing, "__globals__", {}).get("__name__") if type(thing) is FunctionType else None
    module = getattr(thing, "__module__", None) or defined_in or type(thing).__module__
    if type(thing) is FunctionType and (defined_in is None or defined_in == "builtins"):
        module = undescribed.NO_MODULE
    if defined_in == "collections" and thing.__code__.co_qualname.startswith("namedtuple."):
        return f"collections.NamedTuple.{thing.__name__}"  # each such class has its own copies
    name = getattr(thing, "__qualname__", None) or thing.__name__
    return catalog.name_of(thing, str(module)) or f"{module}.{name}"


def _named_after(cls: type, variable: str) -> str:
    observations.spoil()  # a cell that is alike may call it otherwise
    return f"{cls.__module__}.{variable}"


@observed()
def _module_of(settings: object) -> str | None:
    """Such as `os.environ`."""
    module = str(type(settings).__module__)
    found = names.resolve(module)
    held = list(names.members(found).items()) if names.is_module(found) else []
    return next((f"{module}.{name}" for name, thing in held if thing is settings), None)
