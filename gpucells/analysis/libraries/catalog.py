"""Find the description of a function, a method or a type."""

from __future__ import annotations

import fnmatch
import functools
import importlib.metadata
import logging
import re
import sys
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpucells.analysis.libraries import installed, names, operators, sources
from gpucells.analysis.libraries.descriptions import ALL, Call, Description, Type
from gpucells.analysis.libraries.names import MISSING, PYTHON
from gpucells.analysis.observations import observed
from gpucells.model.objects import Kind

_log = logging.getLogger("gpucells")
_RECHECK_SECONDS = 1  # until a package is imported, `%pip` may replace it
_SAFE_TYPE = Type(Kind.SEALED, closed=True)


@dataclass(frozen=True, slots=True)
class Callee:
    """Something of a library's that can be called."""

    name: str
    calls: tuple[Call, ...]  # all of them apply. With none, it is not described
    thing: Any = MISSING
    is_method: bool = False
    is_guess: bool = False  # `*` covers it, and the class is not there to say whether it has such a method


def _of_callee(callee: Callee) -> tuple[object, ...]:
    return callee.name, hash(callee.calls), callee.thing, callee.is_guess


@dataclass(slots=True)
class _Index:
    """One description's names, by the id of what they refer to. It holds those objects."""

    modules_then: int = 0
    functions: dict[int, tuple[object, str]] = field(default_factory=dict)
    owners: dict[int, tuple[object, list[str]]] = field(default_factory=dict)
    types: dict[int, tuple[object, Type]] = field(default_factory=dict)


class Catalog:
    def __init__(self) -> None:
        self.revision = 0  # of the settings, for those who remember answers
        self.caught: set[str] = set()  # callees that have changed what they were only to read
        self._safe: tuple[str, ...] = ()
        self._added: dict[str, Description] = {}
        self._entry_points: dict[str, str] = {}
        self._choices: dict[str, tuple[sources.Choice, float | None]] = {}  # and when to look again
        self._reported: set[str] = set()
        self._indexes: dict[str, _Index] = {}
        self._named: dict[tuple[str, str | None], list[Callee]] = {}
        self._methods: dict[tuple[int, str], tuple[weakref.ref[type], Callee]] = {}
        self._known_when = 0, 0

    def configure(self, safe: Iterable[str] = (), added: Iterable[Description] = ()) -> None:
        self._safe = tuple(f"{name}." for name in safe)
        self._added = {description.package: description for description in added}
        self._choices = {}
        self._revise()

    def _revise(self) -> None:
        self._indexes = {}
        self.revision += 1

    def is_assumed_safe(self, dotted: str) -> bool:
        return f"{dotted}.".startswith(self._safe)

    def description(self, dotted: str) -> Description | None:
        """Of the package that this name is in."""
        return self._choice(names.described_in(dotted)).description

    def why_undescribed(self, dotted: str) -> str:
        """If the package has a description that does not hold. It only tells what has been found already."""
        known = self._choices.get(names.described_in(dotted))
        return known[0].problem if known else ""

    def problems(self) -> list[str]:
        """The same for all that is installed."""
        packages = sorted({*sources.SHIPPED, *installed.entry_points(), *self._added})
        return list(filter(None, (self._choose(package).problem for package in packages)))

    def _choice(self, package: str) -> sources.Choice:
        before, until = self._choices.get(package, (None, 0))
        return before if before and until is None else self._unsettled_choice(package)

    @observed(lambda choice: ())  # for a replay to look again, after which `revision` tells
    def _unsettled_choice(self, package: str) -> sources.Choice:
        before, until = self._choices.get(package, (None, 0))
        if before and (until is None or time.monotonic() < until):
            return before
        is_settled = package == PYTHON or names.imported(package) is not None
        choice = self._choose(package)
        self._choices[package] = choice, None if is_settled else time.monotonic() + _RECHECK_SECONDS
        if before and before != choice:
            self._revise()
        if choice.problem and not choice.found and choice.problem not in self._reported:
            self._reported.add(choice.problem)
            _log.warning("gpucells: %s. The package counts as undescribed.", choice.problem)
        return choice

    def _choose(self, package: str) -> sources.Choice:
        self._entry_points = installed.entry_points()
        return sources.choose(package, self._added.get(package), self._entry_points.get(package))

    def is_described(self, dotted: str) -> bool:
        """Whether objects from there do no more, when they are used, than change themselves."""
        description = self.description(dotted)
        return self.is_assumed_safe(dotted) or bool(description and not description.partial)

    def in_use(self) -> list[Description]:
        known = {**sources.SHIPPED, **self._entry_points, **self._added}
        packages = (name for name in known if name == PYTHON or name in sys.modules)
        return list(filter(None, map(self.description, packages)))

    # Functions

    @observed()
    def name_of(self, thing: Any, module: str) -> str | None:
        """What a description calls a function or class of that module."""
        likely = filter(None, [self.description(module)])
        for description in (*likely, *self.in_use()):
            functions = self._index(description).functions
            if found := functions.get(id(thing)) or functions.get(id(_unpatched(thing))):
                return found[1]
        return None

    @observed(_of_callee)
    def function(self, dotted: str) -> Callee:
        thing = names.resolve(dotted)
        if self.is_assumed_safe(dotted):
            return Callee(dotted, (Call(names.package_of(dotted)),), thing)
        calls = self._function_calls(dotted, thing)
        if calls is None and callable(thing) and (public := self.name_of(thing, dotted)):
            dotted, calls = public, self._function_calls(public, thing)
        return Callee(dotted, calls or (), thing)

    def _function_calls(self, dotted: str, thing: Any) -> tuple[Call, ...] | None:
        owner, _, name = dotted.rpartition(".")
        description = self.description(dotted)
        members = description.owners.get(owner) if description else None
        return _answered(members.find(name), name, thing, False) if members else None

    def disturbed_by(self, dotted: str) -> list[str]:
        """The other packages whose state this undescribed call is known to change for a while."""
        found = self._choice(names.described_in(dotted)).found  # a warning is heeded in any release
        table = found.disturbs if found else {}
        return [name for name, texts in table.items() if any(fnmatch.fnmatchcase(dotted, t) for t in texts)]

    # Methods

    @observed(_of_callee)
    def method(self, cls: type, name: str) -> Callee:
        """An entry covers the overrides of its own package, and no other's."""
        self._forget_if_outdated()
        definer = next((base for base in cls.__mro__ if name in vars(base)), None)
        known = self._methods.get((id(cls), name))
        if known and known[0]() is cls and known[1].thing is (vars(definer)[name] if definer else MISSING):
            return known[1]
        callee = self._method(cls, name, definer)
        self._methods[id(cls), name] = weakref.ref(cls), callee
        return callee

    def _forget_if_outdated(self) -> None:
        if self._known_when != (now := (self.revision, len(sys.modules))):
            self._named, self._methods, self._known_when = {}, {}, now

    def _method(self, cls: type, name: str, definer: type | None) -> Callee:
        thing, module = vars(definer)[name] if definer else MISSING, str((definer or cls).__module__)
        label = f"{names.qualified(cls if cls.__module__ == module else definer or cls)}.{name}"
        if self.is_assumed_safe(module):
            return Callee(label, (Call(names.package_of(module)),), thing, True)
        inherited = False
        for base in cls.__mro__:
            for where in {module} if inherited else dict.fromkeys((str(base.__module__), module)):
                if description := self.description(where):
                    for owner in self._owners(description, base):
                        calls = _answered(description.owners[owner].find(name), name, thing, True)
                        if calls is not None:
                            return Callee(label, calls, thing, True)
            inherited |= base is definer
        return Callee(label, (), thing, True)

    def _owners(self, description: Description, cls: type) -> list[str]:
        found = self._index(description).owners.get(id(cls))
        return found[1] if found else [name for name in [names.qualified(cls)] if name in description.owners]

    @observed(lambda callees: [part for each in callees for part in _of_callee(each)])
    def methods_named(self, name: str, package: str | None = None) -> list[Callee]:
        """For an object whose class is not known. The classes that are described stand for it."""
        key = name, package and names.described_in(package)
        self._forget_if_outdated()
        if (found := self._named.get(key)) is None:
            chosen = self.in_use() if package is None else filter(None, [self.description(package)])
            found = self._named[key] = self._methods_named(name, chosen, package is None)
        return found

    def _methods_named(self, name: str, chosen: Iterable[Description], anywhere: bool) -> list[Callee]:
        found = []
        for description in chosen:
            for owner, members in description.owners.items():
                if not (entries := members.find(name)) or not _may_be_class(
                    owner, cls := names.resolve(owner)
                ):
                    continue
                thing = names.resolve(f"{owner}.{name}")
                only_by_default = name not in members.named and all(
                    text == ALL for text, _ in members.patterns if fnmatch.fnmatchcase(name, text)
                )
                if thing is MISSING and only_by_default and (anywhere or cls is not MISSING):
                    continue
                if (calls := _answered(entries, name, thing, True)) is not None:
                    found.append(
                        Callee(f"{owner}.{name}", calls, thing, True, thing is MISSING and only_by_default)
                    )
        return found

    def called_back(self, package: str) -> frozenset[str]:
        """The methods that its code may call on any object that it is given."""
        found = self._choice(package).description
        return found.calls_back if found else frozenset()

    # Types

    @observed(lambda entries: map(id, entries))
    def types(self, cls: type) -> list[Type]:
        """The entries of a class and of its bases, nearest first."""
        found = list(filter(None, map(self._type, cls.__mro__)))
        return [*found, _SAFE_TYPE] if self.is_assumed_safe(str(cls.__module__)) else found

    @observed()
    def lists(self, cls: type) -> bool:
        """Whether its package's description has an entry for this class, or for a base from that package."""
        package = names.package_of(str(cls.__module__))
        bases = (base for base in cls.__mro__ if names.package_of(str(base.__module__)) == package)
        return any(map(self._type, bases))

    def _type(self, cls: type) -> Type | None:
        if description := self.description(str(cls.__module__)):
            found = self._index(description).types.get(id(cls))
            return found[1] if found else description.types.get(names.qualified(cls))
        return None

    def _index(self, description: Description) -> _Index:
        index = self._indexes.get(description.package)
        if index is None or index.modules_then != len(sys.modules):
            index = self._indexes[description.package] = _indexed(description)
        return index


def _indexed(description: Description) -> _Index:
    index = _Index(len(sys.modules))
    by_pattern = {}
    for owner, members in description.owners.items():
        holder = names.resolve(owner)
        if names.is_class(holder):
            index.owners.setdefault(id(holder), (holder, []))[1].append(owner)
        elif names.is_module(holder):
            for name, thing in list(names.exports(holder).items()):
                if name in members.named:
                    for each in (thing, _unpatched(thing)):
                        index.functions.setdefault(id(each), (each, f"{owner}.{name}"))
                elif members.patterns and _is_from(description, thing) and members.find(name):
                    by_pattern[id(thing)] = thing, f"{owner}.{name}"
    index.functions = by_pattern | index.functions
    for pattern, entry in sorted(description.types.items(), key=lambda item: ALL not in item[0]):
        owner, _, name = pattern.rpartition(".")
        holder = names.resolve(owner)
        held = dict(names.exports(holder)) if names.is_module(holder) else {}
        for thing in map(held.get, fnmatch.filter(held, name) if ALL in name else [name]):
            if names.is_class(thing):
                index.types[id(thing)] = thing, entry
    return index


def _unpatched(thing: Any) -> Any:
    """gpucells wraps some functions for a while, and a variable may hold either."""
    return thing.__wrapped__ if names.is_patch(thing) else thing


def _is_from(description: Description, thing: Any) -> bool:
    """A pattern does not cover what a module has merely imported from another package."""
    if names.is_module(thing) or not callable(thing):
        return False
    module = getattr(thing, "__module__", None) or type(thing).__module__
    return names.described_in(str(module)) == description.package


def _may_be_class(owner: str, thing: object) -> bool:
    if thing is not MISSING:
        return names.is_class(thing)
    last = owner.rpartition(".")[2]
    return last.lstrip("_")[:1].isupper() or last == "ndarray" or owner.startswith("builtins.")


def _answered(entries: list[Call], name: str, thing: Any, is_method: bool) -> tuple[Call, ...] | None:
    """None if the entries say nothing of it."""
    if any(entry.unsafe for entry in entries):
        return ()
    answers = [operators.answer(entry, name, thing, is_method) if entry.ask else [entry] for entry in entries]
    return tuple(call for answer in answers for call in answer) or None


@functools.cache
def requirements(package: str) -> frozenset[str]:
    """The packages that it may use in turn, optional ones included."""
    try:
        required = importlib.metadata.requires(package) or ()
    except (importlib.metadata.PackageNotFoundError, ValueError):
        return frozenset()
    return frozenset(re.split(r"[^\w.-]", each)[0].lower().replace("-", "_") for each in required)


catalog = Catalog()
