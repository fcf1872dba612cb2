"""A layer of the tracer: work out what a call runs, and follow it into the user's code."""

from __future__ import annotations

import abc
import ast
import itertools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from types import FunctionType

from gpucells.analysis import scopes
from gpucells.analysis.interpreter import sources
from gpucells.analysis.interpreter.library_calls import LibraryCalls
from gpucells.analysis.interpreter.members import lacks, part_of
from gpucells.analysis.interpreter.shapes import shapes
from gpucells.analysis.interpreter.values import (
    ANY_KEY,
    NOTHING,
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
    Scope,
    Value,
    join,
    one,
    reachable,
    serials,
)
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee, catalog
from gpucells.model.objects import Kind, is_memoised

_MOST_WITHIN = 8  # objects of one class that are told apart inside another


@dataclass(slots=True)
class _Outcome:
    """Of following a function. It holds until something older than the call is given something new."""

    result: Value
    began: int  # a serial
    checked: int  # how much of `grown`


class Calls(LibraryCalls):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._active: list[tuple[Function, Arguments]] = []
        self._returned: dict[ast.AST, Value] = {}  # so far, by functions that call themselves
        self._outcomes: dict[Hashable, _Outcome] = {}
        self._live_functions: dict[Live, list[Function]] = {}

    @abc.abstractmethod
    def run_function(self, function: Function, scope: Scope) -> Value: ...

    @abc.abstractmethod
    def load_global(self, name: str) -> Value: ...

    @abc.abstractmethod
    def bind_global(self, name: str, value: Value) -> None: ...

    @abc.abstractmethod
    def scope_of(self, module: Module) -> Scope: ...

    @abc.abstractmethod
    def instantiate(self, cls: Atom, arguments: Arguments) -> Value: ...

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
        return found | join(self._apply_any(c, frozenset(atoms), arguments) for c, atoms in alike.values())

    def _call_method(self, atom: Atom, name: str, arguments: Arguments) -> Value:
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
        if self.classes_of(atom) != one(atom):
            return False
        bases = list(self._library_bases(one(atom)))
        return bool(bases) and all(base is names.resolve("torch.autograd.Function") for base in bases)

    def _apply_autograd_function(self, cls: Atom, arguments: Arguments) -> Value:
        """torch calls its static methods, with a context that belongs to this call."""
        context = self.fresh()
        context.sorts = frozenset(["torch.autograd.function.FunctionCtx"])
        first, setup = Arguments((one(context),)), self.own_member(cls, "setup_context")
        self.use(arguments.all())
        result = self.call(self.own_member(cls, "forward"), arguments if setup else first.then(arguments))
        self.call(setup, Arguments((one(context), self.collection(arguments.all()), result)))
        self.call(self.own_member(cls, "vmap"), Arguments(spread=arguments.all()))
        gradient = self.fresh()
        gradient.sorts = frozenset(["torch.Tensor"])
        later = join(self.own_member(cls, name) for name in ("backward", "vjp", "jvp"))
        self.call(later, Arguments(first.positional, spread=one(gradient)))
        return result

    def own_methods_within(self, atom: Atom, name: str) -> Value:
        """A part of an object, or a shallow copy, may be an instance of any class that is in there."""
        if not isinstance(atom, Part) and (not isinstance(atom, Fresh) or atom.classes or atom.role):
            return NOTHING
        found = NOTHING
        for each in reachable(one(atom)):
            if isinstance(each, Fresh) and each.role != "class":
                found |= self.own_member(each, name)
            elif isinstance(each, Live):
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
            elif isinstance(each, Live):
                survey = self.survey(each)
                holders = [
                    *survey.modules.objects.values(),
                    *(x for xs in survey.instances.values() for x in xs),
                ]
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
        if functions := self._as_functions(atom):
            return join(self._follow(function, arguments) for function in functions)
        if isinstance(atom, Live) and self.inspector.is_own(atom.thing) and type(atom.thing) is FunctionType:
            return self._call_without_source(atom.thing, atom.variable, arguments)
        if isinstance(atom, Live) and is_memoised(atom.thing):  # it may return what it returned before
            self.use(one(atom))
            return self.call(self.wrap(vars(atom.thing)["__wrapped__"], atom.variable), arguments) | one(
                Part(atom)
            )
        if self.classes_of(atom) == one(atom):
            return self.instantiate(atom, arguments)
        if isinstance(atom, Part) and atom.attribute:
            return self._call_method(Part(atom.whole, sort=atom.sort), atom.attribute, arguments)
        self._call_hooks(atom, arguments)
        if method := self.own_member(atom, "__call__") or self.own_member(atom, "forward"):
            self.use(one(atom))
            return self.call(method, arguments)
        return self._call_object(atom, arguments)

    def _call_hooks(self, layer: Atom, arguments: Arguments) -> None:
        if isinstance(layer, Live) and self.inspector.kind(layer.thing) is Kind.MODULE:
            tables = (vars(layer.thing).get(name) or {} for name in ("_forward_pre_hooks", "_forward_hooks"))
            hooks = join(self.wrap(hook, layer.variable) for table in tables for hook in list(table.values()))
            if own := self.functions_in(hooks):
                self.call(own, Arguments((one(layer), self.row(arguments.positional)), spread=UNKNOWN))

    def _call_object(self, atom: Atom, arguments: Arguments) -> Value:
        """A library's object or closure, or something out of a large collection."""
        if (
            isinstance(atom, Live)
            and self.inspector.kind(atom.thing) is Kind.INERT
            and not callable(atom.thing)
        ):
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
        surveyed = (each for each in held if isinstance(each, Live) and isinstance(atom, Part))
        live = (
            Live(function, each.variable) for each in surveyed for function in self.survey(each).functions
        )
        return self.functions_in(held) - one(getattr(atom, "whole", atom)) | frozenset(live)

    def _as_functions(self, atom: Atom) -> list[Function]:
        if isinstance(atom, Function):
            return [atom]
        if not (
            isinstance(atom, Live) and type(atom.thing) is FunctionType and self.inspector.is_own(atom.thing)
        ):
            return []
        if atom not in self._live_functions:
            self._live_functions[atom] = self._from_live(atom.thing, atom.variable)
        return self._live_functions[atom]

    def _from_live(self, function: FunctionType, variable: str) -> list[Function]:
        code = function.__code__
        module = self._module_of(function)
        closure = Scope(set(code.co_freevars), self.scope_of(module) if module else None, is_live=True)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            closure.cells[name] = Live(cell, variable)
        given = function.__defaults__ or ()
        positional = code.co_varnames[code.co_argcount - len(given) : code.co_argcount]
        defaults = {**dict(zip(positional, given, strict=False)), **(function.__kwdefaults__ or {})}
        wrapped = {name: self._default(value, variable) for name, value in defaults.items()}
        known = self.world.notebook.sources
        nodes = known.in_module(code) if module else known.definitions(code)
        return [Function(node, closure, wrapped) for node in nodes]

    def _default(self, thing: object, variable: str) -> Value:
        return self.wrap(thing, "" if self.inspector.kind(thing) is Kind.INERT else variable)

    def _module_of(self, function: FunctionType) -> Module | None:
        namespace = function.__globals__
        return (
            None if namespace is self.world.notebook.namespace else Module(namespace["__name__"], namespace)
        )

    def _call_without_source(self, function: FunctionType, variable: str, arguments: Arguments) -> Value:
        """As for a function whose file has been edited. All that it names counts as an argument."""
        if not self.first_time("guessed", Live(function), arguments):
            return part_of(arguments.all()) | UNKNOWN
        reads, writes, strings = sources.outline(function.__code__)
        module = self._module_of(function)
        named = join(
            self.module_attribute(module, name) if module else self.load_global(name) for name in reads
        )
        cells = frozenset(Live(cell, variable) for cell in function.__closure__ or ())
        if sources.only_reads(function.__code__):
            self.use(read := arguments.all() | named | cells)
            return part_of(read) | UNKNOWN
        what = f"{function.__qualname__}, whose source cannot be found,"
        for atom in named:
            if isinstance(atom, Library) and not catalog.is_described(atom.dotted):
                self.call_undescribed(what, names.package_of(atom.dotted), NOTHING, Arguments())
        reached = join([arguments.all(), named - UNKNOWN, cells, frozenset(map(Live, strings))])
        result = self.call_undescribed(what, "", NOTHING, Arguments(spread=reached))
        for name in writes:
            if module:
                self.set_module_attribute(module, name, result)
            else:
                self.bind_global(name, result)
        return result

    def _follow(self, function: Function, arguments: Arguments) -> Value:
        if self._adds_nothing(function, arguments):
            return part_of(arguments.all() | self._returned.setdefault(function.node, NOTHING)) | UNKNOWN
        closure = function.closure
        if closure and not (closure.is_live or closure.module):  # its variables change as the trace goes on
            return self._trace_call(function, arguments)
        key = function, _summary(arguments)
        known = self._outcomes.get(key)
        if known is None or any(serial < known.began for serial in self.grown[known.checked :]):
            known = _Outcome(NOTHING, next(serials), len(self.grown))
            known.result = self._trace_call(function, arguments)
            if not any(map(_is_plain, reachable(known.result) & arguments.all())):
                self._outcomes[key] = known
        else:
            known.checked = len(self.grown)
        return known.result

    def _adds_nothing(self, function: Function, arguments: Arguments) -> bool:
        """Whether the function is calling itself, with nothing that it has not been given before."""
        earlier = [_shapes_by_place(*call) for call in self._active if call[0].node is function.node]
        return bool(earlier) and _shapes_by_place(function, arguments) <= set().union(*earlier)

    def _is_active(self, node: ast.AST) -> bool:
        return any(function.node is node for function, _ in self._active)

    def is_running(self, callee: Atom) -> bool:
        return any(function in self._as_functions(callee) for function, _ in self._active)

    def _trace_call(self, function: Function, arguments: Arguments) -> Value:
        node = function.node
        own, declared_global = scopes.names_of(node)
        scope = Scope(own, function.closure, declared_global=declared_global)
        if isinstance(node, ast.GeneratorExp):
            scope.receiver = arguments.all()  # what it walks over
        else:
            self._pass_arguments(node.args, function.defaults, arguments, scope)
            if not self._is_active(node):
                fixed = scopes.fixed_parameters(node)
                scope.constants = {
                    name: scope.names[name] for name in fixed if _is_literal(scope.names[name])
                }
        self._active.append((function, arguments))
        was_scoped, self.scoped = self.scoped, False
        try:
            result = self.run_function(function, scope)
        finally:
            self._active.pop()
            self.scoped = was_scoped
        before = self._returned.get(node)
        if before is not None and not shapes(result) <= shapes(before) and not self._is_active(node):
            self._returned[node] = before | result  # it calls itself, and that may return this too
            return self._trace_call(function, arguments)
        if not scope.yields:
            return result
        # Its body runs again whenever it is advanced, perhaps by another cell.
        generator = self.fresh({ANY_KEY: frozenset(scope.yields)})
        generator.made_from = one(Bound(one(function), arguments))
        self.first_time("called", *generator.made_from)
        self.may_run_later(one(function), arguments)
        return one(generator)

    def _pass_arguments(
        self, spec: ast.arguments, defaults: dict[str, Value], arguments: Arguments, scope: Scope
    ) -> None:
        positional = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args)]
        named = {*positional, *(parameter.arg for parameter in spec.kwonlyargs)}
        given = dict(zip(positional, arguments.positional, strict=False))
        given.update((name, value) for name, value in arguments.keywords if name in named)
        for name in named:
            scope.names[name] = given.get(name) or (defaults.get(name, UNKNOWN) | arguments.spread)
        if spec.vararg:
            rest = self.fresh(dict(enumerate(arguments.positional[len(positional) :])), "container")
            self.keep_in(rest, ANY_KEY, arguments.spread)
            scope.names[spec.vararg.arg] = one(rest)
        if spec.kwarg:
            others = self.fresh({k: v for k, v in arguments.keywords if k not in named}, "container")
            self.keep_in(others, ANY_KEY, arguments.spread)
            scope.names[spec.kwarg.arg] = one(others)
        scope.receiver = scope.names[positional[0]] if positional else None


def _is_plain(atom: Atom) -> bool:
    """A library's result that holds nothing, such as a new tensor. One is as good as another."""
    return isinstance(atom, Fresh) and not (
        atom.fields or atom.classes or atom.role or atom.copy_of or atom.settings
    )


def _is_result(atom: Atom) -> bool:
    """A part, or a library's object of which no attribute is known."""
    if not isinstance(atom, Fresh):
        return isinstance(atom, Part)
    return atom.fields.keys() <= {ANY_KEY} and not (
        atom.classes or atom.role or atom.copy_of or atom.settings
    )


def _summary(arguments: Arguments) -> Hashable:
    def of(value: Value) -> Hashable:
        plain = {atom for atom in value if isinstance(atom, Fresh) and _is_plain(atom)}
        return value - plain, frozenset((atom.sorts, atom.made_from, atom.maker) for atom in plain)

    keywords = tuple((name, of(value)) for name, value in arguments.keywords)
    return tuple(map(of, arguments.positional)), keywords, of(arguments.spread), _is_all_literal(arguments)


def _is_all_literal(arguments: Arguments) -> tuple[bool, ...]:
    return tuple(map(_is_literal, (*arguments.positional, *(value for _, value in arguments.keywords))))


def _is_literal(value: Value) -> bool:
    """Written in the code, so that nothing can have changed it unseen."""
    return all(isinstance(atom, Live) and not atom.variable for atom in value)


def _shapes_by_place(function: Function, arguments: Arguments) -> set[Hashable]:
    """The function counts too: the wrappers that one decorator makes differ only in their closures."""
    places = [
        (-1, one(function)),
        *enumerate(arguments.positional),
        *arguments.keywords,
        (None, arguments.spread),
    ]
    return {(place, shape) for place, value in places for shape in shapes(value)}
