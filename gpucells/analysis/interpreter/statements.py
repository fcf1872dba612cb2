"""A layer of the tracer: assignments, imports and control flow."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Container, Iterator

from gpucells.analysis import rules, scopes
from gpucells.analysis.interpreter import texts
from gpucells.analysis.interpreter.expressions import Expressions, method_for
from gpucells.analysis.interpreter.protocols import operator_name
from gpucells.analysis.interpreter.shapes import Shape, shapes
from gpucells.analysis.interpreter.variables import REBOUND
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.observations import observed

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, UNBOUND, UNKNOWN, Fresh, Function, Library, Scope, Value,
    one, part_of, reachable, serials,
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

    def run(self, statements: list[ast.stmt]) -> bool:
        """Return True if the block never reaches its end."""
        for statement in statements:
            self.tick()
            if not isinstance(statement, ast.Assign):
                self._newest = None
            ended = getattr(self, method_for("_run_", type(statement).__name__), self._run_other)(statement)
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
        if _is_imported_as(self.world, dotted, name) and name not in self.top.names:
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


@observed()
def _is_imported_as(world: World, dotted: str, name: str) -> bool:
    things, pending = world.lookup(name)
    return bool(things) and not pending and things[0] is _imported(dotted)


def _imported(dotted: str) -> object:
    """What importing this would give, if that has been done before."""
    module, _, name = dotted.rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {})
    return found[name] if name in found else sys.modules.get(dotted, names.MISSING)
