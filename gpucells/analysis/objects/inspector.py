"""Answers the tracer's questions about live objects, running none of their code."""

from __future__ import annotations

import itertools
import re
import sys
import weakref
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType
from typing import Any

from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.objects import kinds
from gpucells.analysis.objects.kinds import Sort
from gpucells.analysis.objects.survey import LARGE, walk
from gpucells.isolation import compiled
from gpucells.model.objects import Kind, Survey
from gpucells.model.shallow import attributes

_PATH_KEY = re.compile(r"dir|path|file|folder|root|out|log|save|dest|cache|ckpt|checkpoint", re.I)
_PATH_TEXT = re.compile(r"[\w.~-]*(/[\w.~ -]+)+/?|[\w-]+\.[a-z]\w{0,10}")
_GLOBAL_GENERATORS = (
    ("random", "random", "_inst"),
    ("numpy.random", "numpy.random.mtrand", "_rand"),
    ("torch", "torch", "default_generator"),
)


class LiveInspector:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._module = namespace.get("__name__", "__main__")
        # By id, and weak, because a class can keep tensors alive.
        self._sorts: dict[int, tuple[weakref.ref[type], Sort]] = {}
        self._revision = catalog.revision

    def sort(self, cls: type) -> Sort:
        if self._revision != catalog.revision:
            self._sorts, self._revision = {}, catalog.revision
        sorts = self._sorts
        if (known := sorts.get(id(cls))) is None:
            known = sorts[id(cls)] = _entry(sorts, cls), kinds.sort_of(cls, self._module)
        return known[1]

    def kind(self, thing: object) -> Kind:
        return self.sort(type(thing)).kind

    def is_own(self, thing: Any) -> bool:
        if type(thing) is FunctionType:
            return thing.__globals__ is self.namespace or kinds.is_followed(thing.__globals__)
        return issubclass(type(thing), type) and self.sort(thing).own

    def is_own_module(self, namespace: dict[str, Any]) -> bool:
        return kinds.is_followed(namespace)

    def paths_within(self, found: Survey) -> set[str]:
        return {
            str(value)
            for thing in list(found.everything.objects.values())
            for key, value in _entries(thing)
            if issubclass(type(value), PurePath)
            or (type(value) is str and (_PATH_KEY.search(key) or _PATH_TEXT.fullmatch(value[:256])))
        }

    def captures_graphs(self, function: FunctionType) -> bool:
        return compiled.captures_graphs(function)

    def global_generator(self, thing: object) -> str | None:
        for name, module, attribute in _GLOBAL_GENERATORS:
            held = getattr(sys.modules.get(module), "__dict__", {}).get(attribute, self)
            if thing is getattr(held, "real", held):  # while tasks run, a proxy is in its place
                return name
        return None

    def survey(self, thing: object) -> Survey:
        return walk(thing, self)


def _entry(table: dict[int, Any], cls: type) -> weakref.ref[type]:
    """It leaves the table before its id can be another's."""
    key = id(cls)
    return weakref.ref(cls, lambda _: table.pop(key, None))


def _entries(thing: Any) -> Iterator[tuple[str, object]]:
    """Items and attributes by name. A large collection is data, not settings."""
    if isinstance(thing, dict) and dict.__len__(thing) <= LARGE:
        yield from ((key if type(key) is str else "", value) for key, value in list(dict.items(thing)))
    elif type(thing) in (list, set) and len(thing) <= LARGE:
        yield from zip(itertools.repeat(""), list(thing))
    if not issubclass(type(thing), type):
        yield from ((key, value) for key, value in dict(attributes(thing)).items() if type(key) is str)
