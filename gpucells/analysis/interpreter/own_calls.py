"""A layer of the tracer: follow a call into one of the user's functions."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import TypeGuard

from gpucells.analysis import scopes
from gpucells.analysis.interpreter import gradients, reads, sources
from gpucells.analysis.interpreter.library_calls import LibraryCalls
from gpucells.analysis.interpreter.shapes import shapes
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.model.objects import Kind

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, UNKNOWN, Arguments, Atom, Bound, Fresh, Function, Library, Live, Module, Scope, Value,
    join, one, part_of, reachable, serials,
)  # fmt: skip


@dataclass(slots=True)
class _Outcome:
    """Of following a function. It holds until something older than the call is given something new."""

    result: Value
    began: int  # a serial
    checked: int  # how much of `grown`


class OwnCalls(LibraryCalls):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._active: list[tuple[Function, Arguments]] = []
        self._returned: dict[ast.AST, Value] = {}  # so far, by functions that call themselves
        self._outcomes: dict[Hashable, _Outcome] = {}
        self.own_code: set[ast.AST] = set()  # the cell's nodes, if it has private definitions
        self._live_functions: dict[Live, list[Function]] = {}

    def is_own_function(self, thing: object) -> TypeGuard[FunctionType]:
        return type(thing) is FunctionType and self.inspector.is_own(thing)

    def as_functions(self, atom: Atom) -> list[Function]:
        if isinstance(atom, Function):
            return [atom]
        if not isinstance(atom, Live):
            return []
        stops = gradients.of_wrapper(atom.alike) == "off"
        if not self.is_own_function(function := reads.wrapped(atom.thing) if stops else atom.alike):
            return []
        if atom not in self._live_functions:
            self._live_functions[atom] = self._from_live(function, atom.variable, stops)
        return self._live_functions[atom]

    def _from_live(self, function: FunctionType, variable: str, stops_gradients: bool) -> list[Function]:
        code, _, cells, defaults = reads.innards(function)
        module = self._module_of(function)
        closure = Scope(set(code.co_freevars), self.scope_of(module) if module else None, is_live=True)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            closure.cells[name] = Live(cell, variable)
        wrapped = {name: self._default(value, variable) for name, value in defaults.items()}
        known = self.world.notebook.sources
        nodes = known.in_module(code) if module else known.definitions(code)
        return [Function(node, closure, wrapped, stops_gradients=stops_gradients) for node in nodes]

    def _default(self, thing: object, variable: str) -> Value:
        return self.wrap(thing, "" if self.inspector.kind(thing) is Kind.INERT else variable)

    def _module_of(self, function: FunctionType) -> Module | None:
        namespace = function.__globals__
        is_notebook = namespace is self.world.notebook.namespace
        return None if is_notebook else Module(namespace["__name__"], namespace)

    def call_without_source(self, function: FunctionType, variable: str, arguments: Arguments) -> Value:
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

    def follow(self, function: Function, arguments: Arguments) -> Value:
        if self._adds_nothing(function, arguments):
            return part_of(arguments.all() | self._returned.setdefault(function.node, NOTHING)) | UNKNOWN
        closure = function.closure
        if closure and not (closure.is_live or closure.module):  # its variables change as the trace goes on
            return self._trace_call(function, arguments)
        key = function, self.recording, _summary(arguments)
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

    def is_in_foreign_function(self) -> bool:
        return bool(self._active) and self._active[-1][0].node not in self.own_code

    def is_running(self, callee: Atom) -> bool:
        return any(function in self.as_functions(callee) for function, _ in self._active)

    def _trace_call(self, function: Function, arguments: Arguments) -> Value:
        node = function.node
        own, declared_global = scopes.names_of(node)
        scope = Scope(own, function.closure, declared_global=declared_global)
        if isinstance(node, ast.GeneratorExp):
            scope.receiver = arguments.all()  # what it walks over
        else:
            self._pass_arguments(node.args, function.defaults, arguments, scope)
            if not self._is_active(node):
                fixed = ((name, scope.names[name]) for name in scopes.fixed_parameters(node))
                scope.constants = {name: value for name, value in fixed if _is_literal(value)}
        self._active.append((function, arguments))
        try:
            with self.scoping(False), self.gradients(self.recording and not function.stops_gradients):
                result = self.run_function(function, scope)
        finally:
            self._active.pop()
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


def _is_plain(atom: Atom) -> TypeGuard[Fresh]:
    """A library's result that holds nothing, such as a new tensor. One is as good as another."""
    return isinstance(atom, Fresh) and atom.is_bare and not atom.fields


def _summary(arguments: Arguments) -> Hashable:
    def of(value: Value) -> Hashable:
        plain = set(filter(_is_plain, value))
        return value - plain, frozenset(
            (atom.sorts, atom.made_from, atom.maker, atom.detached) for atom in plain
        )

    keywords = tuple((name, of(value)) for name, value in arguments.keywords)
    return tuple(map(of, arguments.positional)), keywords, of(arguments.spread), _is_all_literal(arguments)


def _is_all_literal(arguments: Arguments) -> tuple[bool, ...]:
    return tuple(map(_is_literal, (*arguments.positional, *(value for _, value in arguments.keywords))))


def _is_literal(value: Value) -> bool:
    """Written in the code, so that nothing can have changed it unseen."""
    return all(isinstance(atom, Live) and not atom.variable for atom in value)


def _shapes_by_place(function: Function, arguments: Arguments) -> set[Hashable]:
    """The function counts too: the wrappers that one decorator makes differ only in their closures."""
    places = [*enumerate(arguments.positional), *arguments.keywords, (None, arguments.spread)]
    return {(place, shape) for place, value in [(-1, one(function)), *places] for shape in shapes(value)}
