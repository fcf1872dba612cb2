"""A layer of the tracer: what a library may call, among the things that it is given."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from gpucells.analysis.interpreter.receivers import Receivers
from gpucells.analysis.interpreter.results import Results
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog

from gpucells.analysis.interpreter.values import (  # isort: skip
    NOTHING, UNKNOWN, Arguments, Atom, Bound, Fresh, Library, Live, Method, Part, Value, join, one, part_of,
    reachable,
)  # fmt: skip


class Callbacks(Results):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.scoped = False  # the call being traced is a `with` item or a decorator
        tracer = weakref.proxy(self)  # a cycle would keep the cell's inputs alive until a collection
        self.receivers = Receivers(self.inspector, lambda atom: tracer.survey(atom))

    @contextlib.contextmanager
    def scoping(self, scoped: bool) -> Iterator[None]:
        before, self.scoped = self.scoped, scoped
        try:
            yield
        finally:
            self.scoped = before

    def hand_over(self, arguments: Arguments, receiver: Value) -> Value:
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
        with self.scoping(False), self.perhaps():
            results = join(self.call(one(callback), Arguments(spread=passed)) for callback in own)
            results |= join(self.call(one(callback), Arguments((passed,))) for callback in theirs)
        self.use(results)
        return results

    def call_objects(self, given: Value, receiver: Value, package: str) -> Value:
        """The user's objects may be called with the other arguments, as by `map`, or fitted to them."""
        plain = (atom for atom in given if not self.classes_of(atom))
        data = frozenset(atom for atom in plain if any(map(self.can_change, reachable(one(atom)))))
        wanted = catalog.called_back(package) | catalog.called_back(names.PYTHON)
        if not data and package == names.PYTHON:
            return NOTHING
        callees = frozenset(atom for atom in given if data and self.is_class(atom))
        for atom in filter(self.is_instance, given if data else ()):
            callees |= self.own_member(atom, "__call__") or self.own_member(atom, "forward")
        for atom in reachable(given | receiver):
            within = self.instances_in(atom) if isinstance(atom, Live) and self.can_change(atom) else ()
            for classes, instances in [(atom.classes, one(atom))] if isinstance(atom, Fresh) else within:
                methods = self.methods(classes)
                if methods and (found := join(each for name, each in methods.items() if name in wanted)):
                    callees |= one(Bound(found, Arguments((instances,))))
        with self.scoping(False), self.perhaps():
            return join(self.call(one(each), Arguments(spread=part_of(data) | UNKNOWN)) for each in callees)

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
