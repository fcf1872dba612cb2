"""Which library methods a call may mean, from what is known of the object that it is made on."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee, catalog
from gpucells.analysis.libraries.descriptions import Call
from gpucells.analysis.observations import is_scalar, observed
from gpucells.model.objects import Inspector, Survey

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_SORT, Atom, Fresh, Library, Live, Part, Text, one, reachable,
)  # fmt: skip

_TEXTS = ("builtins.str", "pathlib.Path")


class Receivers:
    def __init__(self, inspector: Inspector, survey: Callable[[Live], Survey]) -> None:
        self._inspector = inspector
        self._survey = survey

    def methods(self, atom: Atom, name: str) -> list[Callee]:
        """Nothing if no library class is known to have it."""
        if isinstance(atom, Live):
            cls: Any = atom.alike if names.is_class(atom.alike) else type(atom.alike)
            return self._of_class(cls, name) or self._made_up(cls, name)
        if isinstance(atom, Text):
            return self._of_sorts(_TEXTS, name)
        if isinstance(atom, Part):
            return self._of_sorts([atom.sort], name) if atom.sort else self._within(atom.whole, name)
        if isinstance(atom, Fresh):
            copied = [each for source in atom.copy_of for each in self.methods(source, name)]
            return self._of_sorts(self.sorts(atom), name) + copied
        return []

    def sorts(self, made: Fresh) -> set[str]:
        """With the library bases of its class, if that is the user's."""
        found, pending = set(made.sorts), list(made.classes)
        while pending:
            cls = pending.pop()
            if isinstance(cls, Fresh):
                pending += cls.classes
            elif isinstance(cls, Library):
                found.add(cls.dotted)
            elif isinstance(cls, Live) and isinstance(cls.thing, type):
                found.update(f"{base.__module__}.{base.__qualname__}" for base in self._bases(cls.thing))
        if made.role == "container" and not found:
            return {"builtins.dict"} if "" in made.fields else {"builtins.list", "builtins.set"}
        return found

    def _bases(self, cls: type) -> list[type]:
        """The class if it is a library's, or else its nearest bases that are."""
        if not self._inspector.is_own(cls):
            return [cls]
        return [each for base in cls.__bases__ if base is not object for each in self._bases(base)]

    def _of_class(self, cls: type, name: str) -> list[Callee]:
        base = next((each for each in self._bases(cls) if _has(each, name)), None)
        if base is None:
            return []
        runs_forward = name == "__call__" and "torch.Module" in map(names.qualified, base.__mro__)
        return [catalog.method(base, "forward" if runs_forward else name)]

    def _made_up(self, cls: type, name: str) -> list[Callee]:
        """A method that the class does not have: an instance's attribute, or the work of `__getattr__`."""
        return [catalog.method(base, name) for base in self._bases(cls)]

    def _of_sorts(self, sorts: Iterable[str], name: str) -> list[Callee]:
        found = []
        for sort in sorted(set(sorts) - {ANY_SORT}):
            cls = names.resolve(sort)
            known = self._of_class(cls, name) if names.is_class(cls) else _of_unresolved(sort, name)
            if not known and names.is_class(cls) and _defines(cls, "__getattr__"):
                known = [each for each in self._made_up(cls, name) if each.calls]
            if not known and catalog.is_assumed_safe(sort):
                known = [Callee(f"{sort}.{name}", (Call(names.package_of(sort)),), is_method=True)]
            found += known or ([] if catalog.is_described(sort) else [Callee(f"{sort}.{name}", ())])
        return found

    def _within(self, whole: Live | Fresh, name: str) -> list[Callee]:
        found = []
        for atom in reachable(one(whole)):
            if isinstance(atom, Fresh):
                sorts = self.sorts(atom)
                found += self._of_sorts(sorts, name) + _of_packages(sorts, name)
                sources = (each for each in atom.copy_of if isinstance(each, Live | Fresh))
                found += [each for source in sources for each in self._within(source, name)]
            elif isinstance(atom, Live) and not is_scalar(atom.alike):
                survey = self._survey(atom)
                found += [each for cls in survey.library_types for each in self._of_class(cls, name)]
                found += _of_packages((str(cls.__module__) for cls in survey.library_types), name)
                found += [Callee(f"{each}.{name}", ()) for each in survey.undescribed.values()]
        return list({each.name: each for each in found}.values())


def _of_unresolved(sort: str, name: str) -> list[Callee]:
    """A package, or a class that has yet to be imported."""
    named = catalog.methods_named(name, sort)
    own = [each for each in named if each.name.rpartition(".")[0] == sort]
    sure = [each for each in named if not each.is_guess]
    return own or ([] if name == "__call__" else sure or named)  # which callable it is cannot be guessed


def _of_packages(sorts: Iterable[str], name: str) -> list[Callee]:
    """An attribute of a library's object is most likely another of that library's."""
    packages = sorted({names.described_in(sort) for sort in sorts} - {names.PYTHON})
    return [each for package in packages for each in _of_unresolved(package, name)]


@observed()
def _defines(cls: type, name: str) -> bool:
    return name in vars(cls)


@observed()
def _has(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__)
