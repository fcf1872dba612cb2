"""Claims for code that is neither followed nor described, and for the objects that would run it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpucells.analysis import rules
from gpucells.analysis.interpreter import logs, outside
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog, requirements
from gpucells.analysis.libraries.descriptions import GENERATORS
from gpucells.analysis.observations import observed
from gpucells.model import paths
from gpucells.model.claims import Claims, Sees
from gpucells.model.objects import Survey

NO_MODULE = "<exec>"  # stands for the package of a function that has none
_MOST_PATHS = 64
_LONGEST_PATH = 1024


def claim_package(claims: Claims, package: str, what: str) -> None:
    """`what` is the call or type that is not described. `package` is empty if it cannot be told."""
    claims.undescribed = claims.undescribed or what
    claims.may_set = claims.may_set or what
    claims.draws.update(GENERATORS)
    claims.sees.update(Sees)
    claims.may_use_gpu |= not is_on_host(package)
    claims.states.update(dict.fromkeys(catalog.disturbed_by(what), what))
    if package and package not in claims.states:
        claims.states[package] = what
        if not catalog.is_described(package):
            needed = requirements(package)
            claims.packages |= needed
            claims.pyplot |= "matplotlib" in needed
            claim_paths(claims, logs.files_of(package), what)


def is_on_host(dotted: str) -> bool:
    if names.described_in(dotted) == names.PYTHON:
        return names.package_of(dotted) != "ctypes"
    return bool((description := catalog.description(dotted)) and description.host)


def claim_paths(claims: Claims, patterns: Iterable[str], what: str) -> None:
    possible = set(filter(_may_be_a_path, patterns))
    for pattern in possible if len(possible) <= _MOST_PATHS else [paths.WILDCARD]:
        claims.files_assumed.setdefault(outside.normalised(pattern), what)


@observed()
def _may_be_a_path(text: str) -> bool:
    return 0 < len(text) <= _LONGEST_PATH and "\n" not in text


def claim_for_objects(claims: Claims, variable: str, found: Survey) -> None:
    claims.draws |= found.draws
    claims.packages.update(names.package_of(str(cls.__module__)) for cls in found.library_types)
    for package, name in found.undescribed.items():
        claim_package(claims, package, name)
    for function in found.library_functions:
        _claim_held_function(claims, function)


def _claim_held_function(claims: Claims, function: Any) -> None:
    module = getattr(function, "__module__", None) or type(getattr(function, "__self__", None)).__module__
    name = f"{module}.{function.__name__}"
    calls = catalog.function(catalog.name_of(function, module) or name).calls
    claims.draws.update(family.partition(".")[0] for call in calls for family in (*call.draws, *call.seeds))
    if not calls and not catalog.is_described(module) and names.package_of(module) != "gpucells":
        claim_package(claims, names.package_of(module), name)


def claim_for_sort(claims: Claims, sort: str) -> None:
    """For the use of an object that a cell has yet to make."""
    cls, description = names.resolve(sort), catalog.description(sort)
    if names.is_class(cls):
        entries, listed = catalog.types(cls), catalog.lists(cls)
    else:
        entries = [entry] if (entry := description and description.types.get(sort)) else []
        listed = bool(entries or (description and sort == description.package))
    if not is_on_host(sort) and sort not in rules.BLIND_TO_SETTINGS:
        claims.sees.add(Sees.BACKENDS)
    claims.draws.update(family for entry in entries for family in entry.draws)
    if not (listed or catalog.is_described(sort)):
        claim_package(claims, names.package_of(sort), sort)
