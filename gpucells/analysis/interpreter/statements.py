"""The last layer of the tracer: statements."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import replace

from gpucells.analysis import rules, scopes
from gpucells.analysis.interpreter import gradients, texts
from gpucells.analysis.interpreter.expressions import Expressions
from gpucells.analysis.interpreter.protocols import METACLASS, operator_name
from gpucells.analysis.interpreter.shapes import Shape, shapes
from gpucells.analysis.interpreter.variables import REBOUND
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NUMBER, UNBOUND, UNKNOWN, Arguments, Atom, Fresh, Function, Library, Live, Scope, Value,
    join, one, part_of, reachable, serials,
)  # fmt: skip

_MAKERS = frozenset(
    map(Library, rules.SHALLOW_COPIES | {"copy.deepcopy", "argparse.Namespace", "types.SimpleNamespace"})
)


class Statements(Expressions):
    def __init__(self, world: World, from_outside: Container[str]) -> None:
        super().__init__(world, from_outside)
        self.reassigned: set[str] = set()  # bound by something other than an import
        self.deleted: set[str] = set()
        self._raised: Value = frozenset()
        self._newest: tuple[str, Fresh] | None = None  # made by the last line, but for its attributes since
        self._trying = 0
        self.uses_autocast = False

    def run(self, statements: list[ast.stmt]) -> bool:
        """Return True if the block never reaches its end."""
        for statement in statements:
            self.tick()
            if not isinstance(statement, ast.Assign):
                self._newest = None
            ended = getattr(self, f"_run_{type(statement).__name__}", self._run_other)(statement)
            if not isinstance(statement, ast.Assign):
                self._newest = None
            if ended:
                return True
        return False

    def run_function(self, function: Function, scope: Scope) -> Value:
        with self.inside(scope):
            if isinstance(function.node, ast.GeneratorExp):
                return self.comprehend(function.node, scope.receiver or UNKNOWN)
            self._newest = None
            self.run(scopes.body_of(function.node))
        for name, value in scope.at_returns:  # for the closures that outlive the call
            scope.names[name] = scope.names.get(name, UNBOUND) | value
        return frozenset(scope.results) or UNKNOWN

    def run_in(self, scope: Scope, statements: list[ast.stmt]) -> None:
        with self.inside(scope):
            self.run(statements)

    def bind(self, name: str, value: Value) -> None:
        if self.scope is self.top:
            self.reassigned.add(name)
        super().bind(name, value)

    def _run_other(self, node: ast.stmt) -> bool:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                value = self.test(child)
                self._raised |= value if isinstance(node, ast.Raise) else frozenset()
        self.may_have_returned |= isinstance(node, ast.Break | ast.Continue)
        return isinstance(node, ast.Raise | ast.Break | ast.Continue)

    def _run_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _run_Return(self, node: ast.Return) -> bool:
        self.scope.results |= self.evaluate(node.value)
        self.scope.at_returns.update(self.scope.names.items())
        self.may_have_returned |= self.unsure > 0
        return True

    def _run_Assign(self, node: ast.Assign) -> None:
        newest, began, value = self._newest, next(serials), self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)
        (atom, *others), self._newest = value, None
        match node:
            case ast.Assign([ast.Name(id=name)], ast.Call(func=callee)) if isinstance(atom, Fresh):
                if not (others or self._trying) and atom.serial > began and self._makes_one_object(callee):
                    self._newest = name, atom
            case ast.Assign([ast.Attribute(ast.Name(id=name), attribute)]) if newest and name == newest[0]:
                if newest[1] not in reachable(value, through_sources=True):
                    self.replace_attribute(newest[1], attribute, value)
                    self._newest = newest

    def _makes_one_object(self, callee: ast.expr) -> bool:
        """Any other call's result may stand for many objects."""
        match callee:
            case ast.Name(id=name):
                return all(self.is_class(atom) or atom in _MAKERS for atom in self.load(name))
            case ast.Attribute(ast.Name(id=module), name) if Library(f"{module}.{name}") in _MAKERS:
                return self.load(module) == one(Library(module))
        return False

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if self.scope.is_class and scopes.LAZY_ANNOTATIONS:
            self._evaluate_annotations(node)
        elif (self.scope is self.top or self.scope.is_class) and not scopes.LAZY_ANNOTATIONS:
            self.evaluate(node.annotation)
        if node.value is not None:
            self.assign(node.target, self.evaluate(node.value))

    def _run_TypeAlias(self, node: ast.AST) -> None:
        self._evaluate_annotations(node)
        alias = self.fresh()
        alias.made_from = self._deferred(node)
        for name in scopes.bound_names([node]):
            self.bind(name, one(alias))

    def _evaluate_annotations(self, node: ast.AST) -> dict[ast.expr, Value]:
        """As if at once, for a decorator or a metaclass may ask for them. Their variables are globals."""
        with self.inside(Scope(scopes.type_parameters(node), self.scope)):
            return {part: self.evaluate(part) for part in scopes.annotation_parts(node)}

    def _deferred(self, node: ast.AST) -> Value:
        """A function that evaluates an alias, for whichever cell turns out to ask first."""
        spec = ast.arguments([], list(map(ast.arg, scopes.type_parameters(node))), None, [], [], None, [])
        return one(self.define(ast.Lambda(spec, ast.Tuple(scopes.annotation_parts(node), ast.Load()))))

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        old = self.load_now(target.id) if isinstance(target, ast.Name) else self.evaluate(target)
        operand = self.evaluate(node.value)
        mutable = frozenset(atom for atom in old if not self.is_immutable(atom))
        collections = frozenset(filter(self.is_collection, mutable))
        if collections:
            self.change_outside(collections, ANY_KEY, self.items(operand))
        self.change_outside(mutable - collections)
        self.use(mutable - collections)
        special = self.operate(f"i{operator_name(node.op)}", mutable, operand)
        special |= self.operate(operator_name(node.op), mutable, operand)
        self.assign(target, mutable | special | self.combine(node.op, old - mutable or UNKNOWN, operand))

    def _run_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            match target:
                case ast.Name(id=name):
                    self.load_now(name)
                    self._unbind(name)
                case ast.Tuple(elts=elements) | ast.List(elts=elements):
                    self._run_Delete(ast.Delete(elements))
                case ast.Subscript(value=owner, slice=key):
                    self.set_item(self.evaluate(owner), self.test(key), None)
                case ast.Attribute(value=owner, attr=name):
                    self.set_attribute(self.evaluate(owner), name, None)

    def _unbind(self, name: str) -> None:
        self.bind(name, UNKNOWN)
        if self.scope is self.top:
            self.deleted.add(name)

    def _run_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            root, value = alias.name.partition(".")[0], self.import_module(alias.name)
            if alias.asname:
                self._import(alias.asname, alias.name, value)
            else:
                self._import(root, root, self.import_module(root))

    def _run_ImportFrom(self, node: ast.ImportFrom) -> None:
        source = self.import_from(node, self.scope)
        module = self.import_module(source)
        for alias in node.names:
            if alias.name != "*":
                value = self.attribute(module, alias.name)
                if names.imported(source) and names.resolve(f"{source}.{alias.name}") is names.MISSING:
                    self.unimported.add(f"{source}.{alias.name}")  # by a lazy package
                self._import(alias.asname or alias.name, f"{source}.{alias.name}", value)
            elif self.scope.module:
                self.import_everything(self.scope.module, module)
            else:
                self.looks_up_any_name(f"it runs `from {source} import *`")

    def _import(self, name: str, dotted: str, value: Value) -> None:
        self.claims.libraries.add(dotted.partition(".")[0])
        if self.scope is not self.top:
            return self.bind(name, value)
        things, pending = self.world.lookup(name)
        if name not in self.top.names and not pending and things and things[0] is _imported(dotted):
            self.top.names[name] = value  # already so; counting it would order all that import torch
            return None
        if self.top.names.get(name, value) != value:
            self.reassigned.add(name)
        self.claims.imports[name] = dotted
        return super().bind(name, value)

    def _run_If(self, node: ast.If) -> bool:
        self.test(node.test)
        if (outcome := self.outcome(node.test)) is not None:
            return self.run(node.body if outcome else node.orelse)
        self.either(lambda: self._run_branch(node), lambda: self.run(node.orelse))
        return False

    def _run_branch(self, node: ast.If) -> bool:
        """All cells find the same answer to whether there is a GPU."""
        asks = isinstance(node.test, ast.Call) and ast.unparse(node.test) == "torch.cuda.is_available()"
        self.if_gpu += asks
        try:
            return self.run(node.body)
        finally:
            self.if_gpu -= asks

    def _run_Match(self, node: ast.Match) -> None:
        subject = self.test(node.subject)

        def branch(case: ast.match_case) -> bool:
            for part in ast.walk(case.pattern):
                if isinstance(part, ast.Name):
                    self.load_now(part.id)
            for name in scopes.bound_names([case.pattern]):
                self.bind(name, part_of(subject))
            self.evaluate(case.guard)
            return self.run(case.body)

        for case in node.cases:  # a pattern that fails its guard has still bound its names
            self.maybe(lambda case=case: branch(case))  # type: ignore[misc]

    def _run_For(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        source = UNKNOWN if isinstance(node, ast.While) else self.evaluate(node.iter)

        sure_rounds = [self._has_items(node)]

        def once() -> None:
            if isinstance(node, ast.While):
                self.test(node.test)
            else:
                self.assign(node.target, self.elements(source))
            sure = sure_rounds.pop() if sure_rounds else False
            self.unsure -= sure
            self.run(node.body)
            self.unsure += sure

        if isinstance(node, ast.While):
            self.test(node.test)
        self._repeat(once)
        self.maybe(lambda: self.run(node.orelse))

    _run_AsyncFor = _run_While = _run_For

    def _has_items(self, loop: ast.For | ast.AsyncFor | ast.While) -> bool:
        """Whether its first round is sure to run."""
        match getattr(loop, "iter", None):
            case ast.List(elts=[first, *_]) | ast.Tuple(elts=[first, *_]):
                return not isinstance(first, ast.Starred)
            case ast.Call(ast.Name(id="range"), [ast.Constant(value=int(count))]):
                return count > 0
        return False

    def _repeat(self, once: Callable[[], object]) -> None:
        """Trace a loop's body until a round leaves nothing new for the next one to find."""
        mark, began = self.mark(), next(serials)
        known: dict[tuple[Scope, str], set[Shape]] = {}
        self.loops += 1
        while True:
            starts = {each: dict(each.names) for each in self._visible_scopes()}
            loads, grown = len(self.loads), len(self.grown)
            self.maybe(once)
            self.include_assignments_since(mark)
            is_settled = all(serial > began for serial in self.grown[grown:] if serial != REBOUND)
            for owner, name, loaded in set(self.loads[loads:]):
                start = starts.get(owner, {}).get(name, UNBOUND)
                end = owner.names.get(name, UNBOUND)
                if owner in starts and start <= loaded and start != end:  # it read what the last round left
                    if texts.has_text(end - start):  # a string that grows would be another each round
                        end = owner.names[name] = end | UNKNOWN
                    seen = known.setdefault((owner, name), shapes(start, began))
                    is_settled &= (now := shapes(end, began)) <= seen
                    seen |= now
            if is_settled:
                break
        self.loops -= 1
        if not self.loops:
            self.loads.clear()

    def _visible_scopes(self) -> Iterator[Scope]:
        scope: Scope | None = self.scope
        while scope is not None:
            yield scope
            scope = scope.parent
        yield self.top

    def _run_Try(self, node: ast.Try) -> None:
        mark = self.mark()
        self._trying += 1
        with self.perhaps():
            self.run(node.body)
        self._trying -= 1

        def handle(handler: ast.ExceptHandler) -> bool:
            self.include_assignments_since(mark)
            self.evaluate(handler.type)
            if handler.name:
                self.bind(handler.name, UNKNOWN | part_of(self._raised))
            ended = self.run(handler.body)
            if handler.name:
                self._unbind(handler.name)
            return ended

        handlers = (lambda handler=handler: handle(handler) for handler in node.handlers)
        self.either(lambda: self.run(node.orelse), *handlers)
        if node.finalbody:
            self.include_assignments_since(mark)
            self.run(node.finalbody)

    _run_TryStar = _run_Try

    def _run_With(self, node: ast.With) -> None:
        recording = self.recording
        for item in node.items:
            value = self._evaluate_scoped(item.context_expr)
            self.uses_autocast |= any(map(_is_autocast, value))
            recording &= not self._stops_gradients(value)
            self.use(value)
            for callee in (each for atom in value for each in self.receivers.methods(atom, "__enter__")):
                if any(call.alone for call in callee.calls):
                    self.apply(callee, value, Arguments())
            if item.optional_vars:
                streams = frozenset(atom for atom in value if getattr(atom, "role", "") == "stream")
                self.assign(item.optional_vars, streams | self._entered(value - streams))
        mark = self.mark()
        with self.gradients(recording):
            self.run(node.body)
        if any(_may_swallow_errors(item.context_expr) for item in node.items):
            self.include_assignments_since(mark)

    _run_AsyncWith = _run_With

    def _stops_gradients(self, manager: Value) -> bool:
        live: dict[Atom, str] = {
            atom: gradients.of_manager(atom.thing) for atom in manager if isinstance(atom, Live)
        }
        if "on" in live.values():
            self.may_record_anywhere()
        return all(live.get(atom) == "off" or getattr(atom, "stops_gradients", False) for atom in manager)

    def _entered(self, manager: Value) -> Value:
        own = join(self.own_member(atom, "__enter__") for atom in manager)
        collections = frozenset(filter(self.is_collection, manager))
        return collections | part_of(manager - collections) | (own and self.call(own, Arguments()))

    def _evaluate_scoped(self, node: ast.expr) -> Value:
        self.scoped = isinstance(node, ast.Call)
        return self.evaluate(node)

    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        function = self.define(node)
        for part in scopes.outer_parts(node):
            if isinstance(part, ast.expr) and part not in node.decorator_list:
                self.evaluate(part)  # annotations read names too
        self._evaluate_annotations(node)
        self.bind(node.name, self._decorate(one(function), node.decorator_list))

    _run_AsyncFunctionDef = _run_FunctionDef

    def _decorate(self, value: Value, decorators: list[ast.expr]) -> Value:
        for node in reversed(decorators):
            decorator = self._evaluate_scoped(node)
            named = self.evaluate(node.func) if isinstance(node, ast.Call) else decorator
            library = next((atom for atom in named if isinstance(atom, Library)), None)
            if isinstance(node, ast.Attribute) and node.attr in ("setter", "deleter"):
                self.scope.names[f"{ast.unparse(node.value).rpartition('.')[2]}.{node.attr}"] = value
                value = self.evaluate(node.value)  # the property that it extends
            elif self._add_variant(node.func if isinstance(node, ast.Call) else node, value):
                continue
            elif library is None:
                value = self.call(decorator, Arguments((value,)))
            else:
                value = self._decorate_by_library(value, library, decorator)
                name = library.dotted.rpartition(".")[2]
                for atom in value:
                    if isinstance(atom, Function) and name in rules.METHOD_DECORATORS:
                        atom.decorated = name
        return value

    def _add_variant(self, decorator: ast.expr, function: Value) -> bool:
        """After `@f.register`, calling `f` may run this function."""
        match decorator:
            case ast.Attribute(value=ast.Name(id=name), attr="register"):
                if any(isinstance(atom, Function) for atom in self.load(name)):
                    self.bind(name, self.load(name) | function)
                    return True
        return False

    def _decorate_by_library(self, value: Value, library: Library, decorator: Value) -> Value:
        """The function is still followed, as if it were called directly."""
        if not catalog.function(library.dotted).calls:
            return value | self.call(decorator, Arguments((value,)))
        if self._stops_gradients(
            self.call(decorator, Arguments()) if _is_grad_mode(library, decorator) else decorator
        ):
            return frozenset(
                replace(a, stops_gradients=True) if isinstance(a, Function) else a for a in value
            )
        if library in decorator:
            self.scoped = True
            self.call(one(library), Arguments((NUMBER,)))
            self.scoped = False
        if names.described_in(library.dotted) not in rules.DECORATORS_THAT_DO_NOT_CALL:
            self.use(value)
        return value

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        cls = self.fresh(role="class")
        parts = [*node.bases, *(keyword.value for keyword in node.keywords)]
        header = self._evaluate_annotations(node) or {part: self.evaluate(part) for part in parts}
        cls.classes = join(header[base] for base in node.bases)
        # A class body reads the real globals, even of a name that it goes on to bind.
        own = scopes.local_names(node) | scopes.type_parameters(node)
        body = Scope(own, self.scope, inline=True, is_class=True)
        with self.inside(body):
            for name in own & scopes.free_names(node):
                body.names[name] = self.load_global(name) if body.parent is self.top else UNKNOWN
            self.run(node.body)
        cls.fields.update(body.names.items())
        annotated = [line for line in node.body if isinstance(line, ast.AnnAssign)]
        cls.field_names = tuple(line.target.id for line in annotated if isinstance(line.target, ast.Name))
        named = (name for line in annotated for name in scopes.annotation_names(line))
        cls.annotation_names = frozenset(named) - scopes.type_parameters(node)
        options = {str(keyword.arg): header[keyword.value] for keyword in node.keywords}
        if metaclass := options.pop("metaclass", None):
            cls.fields[METACLASS] = metaclass
        self.announce(cls, Arguments(keywords=tuple(options.items())))
        self.bind(node.name, self._decorate(one(cls), node.decorator_list))


def _is_autocast(atom: Atom) -> bool:
    sorts = [type(atom.thing).__name__] if isinstance(atom, Live) else getattr(atom, "sorts", ())
    return any(sort.endswith("autocast") for sort in sorts)


def _is_grad_mode(library: Library, decorator: Value) -> bool:
    """Without brackets."""
    return decorator == one(library) and bool(gradients.of_calls(catalog.function(library.dotted).calls))


def _may_swallow_errors(manager: ast.expr) -> bool:
    named = manager.func if isinstance(manager, ast.Call) else manager
    return (getattr(named, "id", None) or getattr(named, "attr", None)) in ("suppress", "raises")


def _imported(dotted: str) -> object:
    """What importing this would give, if that has been done before."""
    module, _, name = dotted.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {})
    return found[name] if name in found else sys.modules.get(dotted, names.MISSING)
