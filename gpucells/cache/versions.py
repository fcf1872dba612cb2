"""The versions of installed libraries."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from collections.abc import Iterable, Mapping

from gpucells.analysis.libraries import names
from gpucells.execute.file_access import stamp
from gpucells.model.modules import is_installed


def installed() -> dict[str, str]:
    """By the name of the distribution."""
    return _installed(_state())


def distributions_of(packages: Iterable[str]) -> set[str]:
    table = _distributions(_state())
    return {name for package in packages for name in table.get(package, ())} & installed().keys()


def loaded_packages() -> set[str]:
    return {name for name in sys.modules.copy() if "." not in name} - {"gpucells", *sys.stdlib_module_names}


def loaded(package: str) -> str | None:
    """After an upgrade, a running kernel still has the old one."""
    module = sys.modules.get(package)
    version = names.members(module).get("__version__") if names.is_module(module) else None  # it may be lazy
    return str(version) if isinstance(version, str) else None


def _state() -> object:
    return tuple((folder, stamp(folder)) for folder in sys.path if is_installed(f"{folder}/"))


@functools.lru_cache(maxsize=1)
def _installed(state: object) -> dict[str, str]:
    described = [each.metadata for each in importlib.metadata.distributions()]
    return {each["Name"]: each["Version"] for each in reversed(described) if each and "Name" in each}


@functools.lru_cache(maxsize=1)
def _distributions(state: object) -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()
