"""The fourth layer of the tracer: work out what a call runs, and follow it into notebook code."""

from __future__ import annotations

import abc
import ast
import inspect
from types import FunctionType

from gpucells.analysis import scopes, sources
from gpucells.analysis.libraries import Libraries
from gpucells.analysis.members import NOTHING, part_of
from gpucells.analysis.values import (
    ANY_KEY,
    UNKNOWN,
    Arguments,
    Atom,
    Bound,
    Fresh,
    Function,
    Library,
    Live,
    Part,
    Scope,
    Value,
    join,
    one,
)
from gpucells.analysis.world import World
from gpucells.model.objects import is_memoised

_RECURSION = 2  # enough to see a function's effect on the arguments that it passes itself


class Calls(Libraries):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._active: list[ast.AST] = []
        self._live_functions: dict[Live, list[Function]] = {}

    @abc.abstractmethod
    def run_function(self, function: Function, scope: Scope) -> Value: ...

    @abc.abstractmethod
    def load_global(self, name: str) -> Value: ...

    @abc.abstractmethod
    def bind_global(self, name: str, value: Value) -> None: ...

    def call(self, callee: Value, arguments: Arguments) -> Value:
        return join(self._call(atom, arguments) for atom in callee) or UNKNOWN

    def call_method(self, receiver: Value, name: str, arguments: Arguments) -> Value:
        return join(self._call_method(atom, name, arguments) for atom in receiver)

    def _call_method(self, atom: Atom, name: str, arguments: Arguments) -> Value:
        if known := self.known_attribute(atom, name):
            return self.call(known, arguments)
        result = self.call_library_method(atom, name, arguments)
        if isinstance(atom, Part):  # it may be an instance of any class that is in there
            for instance in self._instances_within(atom.whole):
                if method := self.own_member(instance, name):
                    result |= self.call(method, arguments)
        return result

    def call_inherited(self, receiver: Value, name: str, arguments: Arguments) -> Value:
        """`super().name(...)`"""
        result = NOTHING
        for atom in receiver:
            inherited = join(value for value, _ in self.definitions(self.classes_of(atom), name))
            functions = [
                f for each in inherited for f in self._as_functions(each) if f.node not in self._active
            ]
            if functions:
                result |= self.call(frozenset(functions), Arguments((one(atom),)).then(arguments))
            elif name == "__init__":
                self.use(arguments.all())
                self.keep_in(atom, ANY_KEY, arguments.all())
            else:
                result |= self.call_library_method(atom, name, arguments)
        return result or UNKNOWN

    def _call(self, atom: Atom, arguments: Arguments) -> Value:
        self.tick()
        if isinstance(atom, Library):
            return self.call_library(atom, arguments)
        if isinstance(atom, Bound):
            return self.call(atom.callee, atom.arguments.then(arguments))
        if functions := self._as_functions(atom):
            return join(self._follow(function, arguments) for function in functions)
        if isinstance(atom, Live) and self.inspector.is_own(atom.thing) and type(atom.thing) is FunctionType:
            return self._guess(atom.thing, atom.variable, arguments)
        if isinstance(atom, Live) and is_memoised(atom.thing):  # it may return what it returned before
            self.use(one(atom))
            return self.call(self.wrap(vars(atom.thing)["__wrapped__"], atom.variable), arguments) | one(
                Part(atom)
            )
        if self.classes_of(atom) == one(atom):
            return self._instantiate(atom, arguments)
        if isinstance(atom, Part) and atom.attribute:
            return self._call_method(Part(atom.whole), atom.attribute, arguments) | self._call_unknown(
                atom, arguments
            )
        if method := self.own_member(atom, "__call__") or self.own_member(atom, "forward"):
            self.use(one(atom))
            return self.call(method, arguments)
        return self._call_unknown(atom, arguments)

    def _call_unknown(self, atom: Atom, arguments: Arguments) -> Value:
        """A library object, or something out of a large collection. It may pass the arguments on."""
        result = self.call_library_method(atom, "__call__", arguments)
        if not self.first_time("passed on", atom, arguments):
            return result
        whole = atom.whole if isinstance(atom, Part) else atom
        if isinstance(whole, Live) and (isinstance(atom, Part) or type(whole.thing) is FunctionType):
            inner = frozenset(Live(function, whole.variable) for function in self.survey(whole).functions)
            result |= self.call(inner, arguments)
        elif isinstance(whole, Fresh):
            held = join([whole.made_from, *whole.fields.values()])
            result |= self.call(self.functions_in(held), arguments)
        return result

    def _instances_within(self, whole: Live | Fresh) -> list[Atom]:
        if isinstance(whole, Fresh):
            return [whole, *(atom for atom in join(whole.fields.values()) if self.classes_of(atom))]
        groups = self.survey(whole).instances.values()
        return [Live(instance, whole.variable) for group in groups for instance in group[:8]]

    def _instantiate(self, cls: Atom, arguments: Arguments) -> Value:
        instance = self.fresh()
        instance.classes = one(cls)
        if initialiser := self.own_member(instance, "__init__"):
            self.call(initialiser, arguments)
        elif names := self._field_names(cls):
            instance.fields.update([*zip(names, arguments.positional, strict=False), *arguments.keywords])
            self.keep_in(instance, ANY_KEY, arguments.spread)
            self.call(self.own_member(instance, "__post_init__"), Arguments())
        else:
            self.use(arguments.all())
            self.keep_in(instance, ANY_KEY, arguments.all())
        return one(instance)

    def _field_names(self, cls: Atom) -> list[str]:
        """Of a data class or named tuple, in the order of its constructor's parameters."""
        names: list[str] = []
        for base in reversed(list(self.ancestry(one(cls)))):
            if isinstance(base, Fresh):
                names += base.field_names
            else:
                members = vars(base.thing)
                names += members.get("__dataclass_fields__") or members.get("_fields") or ()
        return list(dict.fromkeys(names))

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
        closure = Scope(set(code.co_freevars))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            closure.cells[name] = Live(cell, variable)
        given = function.__defaults__ or ()
        positional = code.co_varnames[code.co_argcount - len(given) : code.co_argcount]
        defaults = {**dict(zip(positional, given, strict=False)), **(function.__kwdefaults__ or {})}
        wrapped = {name: self.wrap(value, variable) for name, value in defaults.items()}
        return [Function(node, closure, wrapped) for node in self.world.notebook.sources.definitions(code)]

    def _guess(self, function: FunctionType, variable: str, arguments: Arguments) -> Value:
        """With no source, as for a function defined under `%%time`, assume the worst of all it names."""
        if not self.first_time("guessed", Live(function), arguments):
            return UNKNOWN
        reads, writes, may_change = sources.outline(function.__code__)
        cells = (Live(cell, variable) for cell in function.__closure__ or ())
        reached = join([arguments.all(), frozenset(cells), *map(self.load_global, reads)])
        self.use(reached)
        if may_change or function.__code__.co_flags & inspect.CO_GENERATOR:
            self.change(reached)
        for name in writes:
            self.bind_global(name, part_of(reached) | UNKNOWN)
        return part_of(reached) | UNKNOWN

    def _follow(self, function: Function, arguments: Arguments) -> Value:
        node = function.node
        if self._active.count(node) >= _RECURSION:
            return part_of(arguments.all()) | UNKNOWN
        own, declared_global = scopes.names_of(node)
        scope = Scope(own, function.closure, declared_global=declared_global)
        if not isinstance(node, ast.GeneratorExp):
            self._pass_arguments(node.args, function.defaults, arguments, scope)
        self._active.append(node)
        was_scoped, self.scoped = self.scoped, False
        try:
            result = self.run_function(function, scope)
        finally:
            self._active.pop()
            self.scoped = was_scoped
        if not scope.yields:
            return result
        # Its body runs again whenever it is advanced, perhaps by another cell.
        generator = self.fresh({ANY_KEY: frozenset(scope.yields)})
        generator.made_from = one(Bound(one(function), arguments))
        self.first_time("called", *generator.made_from)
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
