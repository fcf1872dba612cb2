"""A layer of the tracer: which variable a name means, and what it holds at that point."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Container, Iterator
from types import CellType, FunctionType
from typing import Any, cast

from gpucells.analysis import observations, rules, scopes
from gpucells.analysis.interpreter import reads, sources
from gpucells.analysis.interpreter.own_modules import OwnModules
from gpucells.analysis.interpreter.shapes import held_by
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries.names import MISSING
from gpucells.model.objects import Kind

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, UNBOUND, UNKNOWN, Atom, Bound, Fresh, Function, Library, Live, Scope, Value, join,
    matching, one, reachable,
)  # fmt: skip

Mark = tuple[int, dict[str, Value]]  # how many assignments a scope had seen, and its names then
REBOUND = -1  # in `grown`: a global that functions read. Loops notice that by themselves
_WITHOUT_A_VALUE = frozenset({*vars(builtins), *rules.FROM_IPYTHON})

_annotate_of = observations.observed()(sources.annotate_of)


class Variables(OwnModules):
    def __init__(self, world: World, from_outside: Container[str]) -> None:
        """`from_outside` are the doubtful names that are taken to be read from outside after all."""
        super().__init__(world)
        self.top = self.scope = Scope(set())
        self.doubtful: set[str] = set()
        self.assigned_somewhere: set[str] = set()  # by the cell's top level
        self.conditional = 0  # how many branches deep the top level is
        self._may_doubt = True
        self.loads: list[tuple[Scope, str, Value]] = []  # while a loop is traced
        self.loops = 0
        self._from_outside = from_outside
        self._read_by_functions: set[str] = set()
        self._outer: dict[str, Value] = {}

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    @contextlib.contextmanager
    def without_doubt(self) -> Iterator[None]:
        """For a place where a name cannot be fetched on demand."""
        before, self._may_doubt = self._may_doubt, False
        try:
            yield
        finally:
            self._may_doubt = before

    def _owner(self, name: str) -> tuple[Scope, bool]:
        """The scope that a name belongs to, and whether a function lies between here and there."""
        scope: Scope | None = self.scope
        in_function = is_global = False
        while scope is not None and scope is not self.top:
            is_global |= name in scope.declared_global
            if scope.module or (name in scope.own and not is_global):
                return scope, in_function
            in_function |= scope.is_class or not scope.inline
            scope = scope.parent
        return self.top, in_function

    def load(self, name: str) -> Value:
        scope, in_function = self._owner(name)
        if scope is self.top and in_function:
            return self._load_definition(name) or self.load_global(name)
        if self.loops:
            self.loads.append((scope, name, scope.names.get(name, UNBOUND)))
        if scope is self.top:
            return self._load_top_level(name)
        if scope.module:
            built_in = one(Library(f"builtins.{name}")) if name in _WITHOUT_A_VALUE else UNKNOWN
            return self.module_global(scope, name) or built_in
        if cell := scope.cells.get(name):
            return self._load_cell(cell)
        return scope.names.get(name, UNKNOWN) - UNBOUND or UNKNOWN

    def _load_cell(self, cell: Live) -> Value:
        self.glance(cell)
        thing = reads.in_cell(cast(CellType, cell.thing))
        held = UNKNOWN if thing is MISSING else self.wrap(thing, cell.variable)
        return held | matching(self.stored(cell.thing), ANY_KEY)

    def _load_definition(self, name: str) -> Value:
        """The cell's own code finds what the cell has defined without the notebook's namespace."""
        if name not in self.private or self.is_in_foreign_function():
            return NOTHING
        value = self.top.names.get(name, UNBOUND)
        return NOTHING if UNBOUND <= value else value

    def load_global(self, name: str) -> Value:
        self.claims.globals.add(name)
        self._read_by_functions.add(name)
        value = self.top.names.get(name, UNBOUND)
        if self.loops:
            self.loads.append((self.top, name, value))
        return self._with_outer(name, value) if UNBOUND <= value else value

    def read_annotations(self, value: Value) -> None:
        """From Python 3.14, code that is handed a function or a class may be the one to evaluate those."""
        for atom in value if scopes.LAZY_ANNOTATIONS else ():
            if self.first_time("annotations", atom):
                named = join(map(self.load_global, sorted(self._annotation_names(atom))))
                self.use(frozenset(each for each in named if not self.is_class(each)))

    def _annotation_names(self, atom: Atom) -> set[str]:
        if isinstance(atom, Function):
            return scopes.annotation_names(atom.node)
        inner = atom.callee if isinstance(atom, Bound) else NOTHING
        names: set[str] = set()
        if isinstance(atom, Live) and self.inspector.kind(atom.alike) is not Kind.INERT:
            found = self.survey(atom)
            members = (member for cls in found.classes for member in reads.members(cls).values())
            for annotate in map(_annotate_of, (*found.functions, *members)):
                if type(annotate) is FunctionType and self.inspector.is_own(annotate):
                    names |= sources.global_reads(annotate.__code__)
        elif isinstance(atom, Fresh):
            for cls in self.ancestry(self.classes_of(atom)):
                names.update(cls.annotation_names if isinstance(cls, Fresh) else ())
                inner |= self.functions_in(join(cls.fields.values())) if isinstance(cls, Fresh) else one(cls)
        return names.union(*map(self._annotation_names, inner))

    def _load_top_level(self, name: str) -> Value:
        value = self.top.names.get(name, UNBOUND)
        if not UNBOUND <= value:
            return value
        if self._may_doubt and (value != UNBOUND or (self.conditional and name in self.assigned_somewhere)):
            # `loss` after a loop that sets it: most likely the cell's own, so wait only if it is not.
            self.doubtful.add(name)
            if name not in self._from_outside:
                return value - UNBOUND or UNKNOWN
        return self._with_outer(name, value)

    def _with_outer(self, name: str, value: Value) -> Value:
        self.claims.reads.add(name)
        return (value - UNBOUND) | self.outer(name)

    def load_now(self, name: str) -> Value:
        with self.without_doubt():
            return self.load(name)

    def outer(self, name: str) -> Value:
        if name in rules.RESULT_CACHES:
            self.looks_up_any_name(f"it reads `{name}`")
            return UNKNOWN
        if name not in self._outer:
            things, pending = self._look_up(name)
            value = pending.union(*[self.wrap(thing, name) for thing in things])
            if not things and name in _WITHOUT_A_VALUE:
                value |= one(Library(f"builtins.{name}"))
            self._outer[name] = value or UNKNOWN
        return self._outer[name]

    def _look_up(self, name: str) -> tuple[list[object], Value]:
        asked: Any = self.symbols.get(name, name)
        found = reads.variable(self.world, asked)
        if type(found) is not reads.Unsettled:
            return [] if found is MISSING else [found], NOTHING
        observations.spoil()
        return found

    def bind(self, name: str, value: Value) -> None:
        scope, in_function = self._owner(name)
        if scope is self.top and in_function:
            self.bind_global(name, value)
        elif scope.module and scope is not self.scope:
            self.set_module_attribute(scope.module, name, value)
        elif cell := scope.cells.get(name):
            self.change_outside(one(cell), ANY_KEY, value)
        else:
            if scope is self.top:
                self.claims.binds.add(name)
            if scope.module or (scope is self.top and name in self._read_by_functions):
                self.grown.append(REBOUND)
            if scope is not self.scope:  # by `nonlocal` or a walrus, in code that may never run
                value |= scope.names.get(name, UNBOUND)
                self.note_change(scope)
            scope.names[name] = value
            scope.assigned.append((name, value))

    def bind_global(self, name: str, value: Value) -> None:
        self.claims.binds.add(name)
        self.claims.globals.add(name)
        self.top.names[name] = value | self.top.names.get(name, UNBOUND)
        self.grown.append(REBOUND)
        self.top.assigned.append((name, value))

    def follow_callbacks_again(self) -> None:
        """Those that would now find something new in their arguments, closures or globals."""
        behind = [each for each, seen in self.callbacks.items() if seen < len(self.grown)]
        if not behind:
            return
        named = join(self.top.names.get(name, NOTHING) for name in self._read_by_functions)
        common = {REBOUND, 0} | _serials(named)
        for callback, recording in behind:
            news = set(self.grown[self.callbacks[callback, recording] :])
            held = (held_by(each) for each in callback.callee if isinstance(each, Function))
            bound = (each.arguments.all() for each in callback.callee if isinstance(each, Bound))
            if news & common or news & _serials(join([callback.arguments.all(), *held, *bound])):
                with self.gradients(recording), self.perhaps():
                    self.call(callback.callee, callback.arguments)
        self.callbacks.update(dict.fromkeys(behind, len(self.grown)))

    def either(self, *branches: Callable[[], object]) -> None:
        """Trace alternatives, and leave each name with what any of them gave it.

        A branch returns True if it never reaches its end.
        """
        scope, outcomes = self.scope, []
        before = scope.names
        self.conditional += 1
        for branch in branches:
            scope.names = dict(before)
            with self.perhaps():
                if branch() is not True:
                    outcomes.append(scope.names)
        self.conditional -= 1
        outcomes = outcomes or [before]
        scope.names = {
            name: join(outcome.get(name, UNBOUND) for outcome in outcomes) for name in set().union(*outcomes)
        }

    def maybe(self, branch: Callable[[], object]) -> None:
        self.either(branch, lambda: None)

    def mark(self) -> Mark:
        return len(self.scope.assigned), dict(self.scope.names)

    def include_assignments_since(self, mark: Mark) -> None:
        """After a jump, a name may hold anything that it was given on the way."""
        (count, before), names = mark, self.scope.names
        for name, value in self.scope.assigned[count:]:
            names[name] = names.get(name, UNBOUND) | value | before.get(name, UNBOUND)


def _serials(value: Value) -> set[int]:
    return {atom.serial for atom in reachable(value) if isinstance(atom, Fresh)}
