"""A layer of the tracer: calls into code that is neither followed nor described."""

from __future__ import annotations

from gpucells.analysis.interpreter import reads, texts, undescribed
from gpucells.analysis.interpreter.callbacks import Callbacks
from gpucells.analysis.interpreter.items import ITEM
from gpucells.analysis.libraries import names
from gpucells.analysis.observations import is_scalar
from gpucells.model.paths import WILDCARD

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, UNKNOWN, Arguments, Atom, Fresh, Library, Live, Module, Value, one, reachable,
)  # fmt: skip


class UndescribedCalls(Callbacks):
    def call_undescribed(self, name: str, package: str, receiver: Value, arguments: Arguments) -> Value:
        """It may do anything with what it is given. `package` is empty if it cannot be told."""
        with self.gradients(True):
            return self._call_undescribed(name, package, receiver, arguments)

    def _call_undescribed(self, name: str, package: str, receiver: Value, arguments: Arguments) -> Value:
        variables = (f"{atom.variable}()" for atom in receiver if isinstance(atom, Live))
        what = name or next(variables, "an unknown function")
        everything = arguments.all() | receiver
        undescribed.claim_package(self.claims, package, what)
        held = everything | self.hand_over(arguments, receiver)
        self.change(everything, by=what)
        for atom in reachable(held):
            self._expose(atom, what, is_receiver=atom in receiver)
        for atom in receiver:
            if isinstance(atom, Live | Fresh):
                self.keep_in(atom, ANY_KEY, self.mutable(arguments.all()))
        result = self.made_from(everything)
        result.sorts = frozenset(
            [name if names.is_class(names.resolve(name)) else package] if package else []
        )
        if kept := self.mutable(held):
            result.fields[ANY_KEY] = kept
        return one(result)

    def _expose(self, atom: Atom, what: str, is_receiver: bool) -> None:
        """Undescribed code may call any method of the user's, and touch any path."""
        paths: set[str] = set()
        if texts.is_text(atom):
            paths = set() if is_receiver else texts.unread_patterns(one(atom))
        elif isinstance(atom, Live) and not is_scalar(atom.alike) and self.first_time("exposed", atom):
            found = self.survey(atom)
            paths = reads.paths_within(self.world, atom.thing)
            for cls, instances in self.instances_in(atom):
                self.call_each(self.methods(cls), instances)
            for each in found.classes:
                if not any(each in other.__mro__ for other in found.instances):
                    self._expose_class(one(Live(each, atom.variable)))
        elif isinstance(atom, Fresh) and atom.role == "class":
            self._expose_class(one(atom))
        elif isinstance(atom, Module):
            self.set_module_attribute(atom, ANY_KEY, UNKNOWN)
        elif isinstance(atom, Fresh) and atom.classes:
            self.call_each(self.methods(atom.classes), one(atom))
        elif not is_receiver and _may_be_any_text(atom):
            paths = {WILDCARD}
        undescribed.claim_paths(self.claims, paths, what)

    def _expose_class(self, cls: Value) -> None:
        if self.first_time("exposed class", cls):
            self.call_each(self.methods(cls), self.call(cls, Arguments(spread=UNKNOWN)))


def _may_be_any_text(atom: Atom) -> bool:
    if isinstance(atom, Fresh):
        return not (atom.role or atom.classes or atom.copy_of) and atom.sorts == {names.PYTHON}
    return one(atom) == UNKNOWN or (isinstance(atom, Library) and atom.dotted.endswith(ITEM))
