"""Which modules are the user's own files, and so may be edited while the notebook runs."""

from __future__ import annotations

import os
import site
import sysconfig
from types import ModuleType


def _installed() -> tuple[str, ...]:
    folders = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    folders |= {*site.getsitepackages(), site.getusersitepackages()}
    folders.add(os.path.dirname(os.path.dirname(__file__)))  # gpucells itself, in an editable install
    return tuple(os.path.join(path(folder), "") for folder in folders for path in (str, os.path.realpath))


_INSTALLED = _installed()  # now, since sysconfig imports modules, and import hooks ask about each


def is_installed(path: str) -> bool:
    return path.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in path


def is_own_file(path: str) -> bool:
    return os.path.isabs(path) and not is_installed(path)


def own_file(module: object) -> str | None:
    """Its file, unless that belongs to Python or to an installed package."""
    path = object.__getattribute__(module, "__dict__").get("__file__") if _is_module(module) else None
    return path if isinstance(path, str) and is_own_file(path) else None


def _is_module(thing: object) -> bool:
    return issubclass(type(thing), ModuleType)  # isinstance would wake a lazy one
