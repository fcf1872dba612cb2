"""What sort of object each type makes, and whose code it is."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.libraries.descriptions import Type
from gpucells.model import modules
from gpucells.model.objects import Kind

_NEUTRAL_BASES = {"builtins.object", "typing.Generic", "typing.Protocol", "abc.ABC"}


@dataclass(frozen=True, slots=True)
class Sort:
    kind: Kind
    own: bool = False
    closed: bool = False
    stateful_unless: str = ""
    stateful_if: str = ""
    reads: str = ""
    drawing: Type | None = None  # the entry that says when using it draws
    undescribed: str = ""  # the name of a base whose code may do anything


def is_followed(namespace: dict[str, Any]) -> bool:
    """Whether a module is the user's own Python, of which no description or setting speaks."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if not isinstance(name, str):
        return False
    if isinstance(file, str):
        return is_followed_file(name, file)
    folders = (
        vars(namespace["__path__"]).get("_path", ()) if hasattr(namespace.get("__path__"), "_path") else ()
    )
    return any(is_followed_file(name, f"{folder}/__init__.py") for folder in folders)  # a namespace package


def is_followed_file(name: str, file: str) -> bool:
    if not (file.endswith(".py") and modules.is_own_file(file)) or catalog.is_assumed_safe(name):
        return False
    # A file of the user's can have the name of a standard module that is not imported.
    return names.described_in(name) == names.PYTHON or catalog.description(name) is None


def is_own_class(cls: type, notebook: str) -> bool:
    module = str(cls.__module__)
    found = sys.modules.get(module)
    return module == notebook or (names.is_module(found) and is_followed(names.members(found)))


def sort_of(cls: type, notebook: str) -> Sort:
    """`notebook` is the name of the module that the notebook's own classes belong to."""
    theirs = [base for base in cls.__mro__ if not is_own_class(base, notebook)]
    entries = catalog.types(cls)
    kind = _kind(cls, theirs, next((entry.kind for entry in entries if entry.kind), None))
    unknown = (base for base in theirs if not catalog.is_described(str(base.__module__)))
    first = next(unknown, None)
    listed = first is not None and catalog.lists(first)
    return Sort(
        kind,
        own=cls not in theirs,
        closed=any(entry.closed for entry in entries),
        stateful_unless=next((entry.stateful_unless for entry in entries if entry.stateful_unless), ""),
        stateful_if=next((entry.stateful_if for entry in entries if entry.stateful_if), ""),
        reads=next((entry.reads for entry in entries if entry.reads), ""),
        drawing=next((entry for entry in entries if entry.draws), None),
        undescribed="" if first is None or listed or kind is Kind.INERT else names.qualified(first),
    )


def _kind(cls: type, theirs: list[type], known: Kind | None) -> Kind:
    if known in (Kind.INERT, Kind.THREAD_BOUND):
        return known
    if any("__next__" in vars(base) for base in cls.__mro__):
        return Kind.STATEFUL
    if known:
        return known
    if cls is object:
        return Kind.INERT
    return Kind.RECORD if _NEUTRAL_BASES.issuperset(map(names.qualified, theirs)) else Kind.UNKNOWN
