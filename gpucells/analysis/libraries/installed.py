"""What is installed: a package's release, and the descriptions that distributions ship. Imports nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from gpucells.analysis.libraries import descriptions, names
from gpucells.model import modules
from gpucells.model.errors import BadRequest

if TYPE_CHECKING:
    from packaging.version import Version

GROUP = "gpucells.descriptions"
_UNREADABLE = (OSError, ValueError, TypeError, LookupError, AttributeError)  # from damaged metadata


def place(package: str) -> Path | None:
    """The folder of a top-level package, or the file of such a module."""
    spec = None
    if names.is_module(module := sys.modules.get(package)):
        spec = names.members(module).get("__spec__")
    elif package.isidentifier():
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
    found = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(found) if found else None


def release(package: str, where: Path) -> Version | None:
    """An imported module is believed first, since pip may have replaced its files meanwhile."""
    module = names.imported(package)
    own = names.members(module).get("__version__") if module else None
    return _parsed(own) or _recorded(package, where, _changed(where.parent))


def _parsed(text: object) -> Version | None:
    from packaging.version import InvalidVersion, Version  # too slow to import while the extension loads

    try:
        return Version(text) if isinstance(text, str) else None
    except InvalidVersion:
        return None


@functools.lru_cache(maxsize=256)
def _recorded(package: str, where: Path, changed: int) -> Version | None:
    """A distribution is known by its files, as it may have any name: `pillow`, `cupy-cuda13x`."""
    for distribution in metadata.distributions(name=package):
        with contextlib.suppress(*_UNREADABLE):
            if _has(distribution, where) or _is_editable(distribution, where):
                return _parsed(distribution.version)
    for distribution in metadata.distributions(path=[str(where.parent)]):
        with contextlib.suppress(*_UNREADABLE):
            if _has(distribution, where):
                return _parsed(distribution.version)
    return None


def _has(distribution: metadata.Distribution, where: Path) -> bool:
    """Searched as text, since `Distribution.files` takes seconds for a whole environment."""
    if os.path.realpath(str(distribution.locate_file(where.name))) != os.path.realpath(where):
        return False
    if record := distribution.read_text("RECORD"):
        return f"\n{where.name}{'/' if where.is_dir() else ','}" in f"\n{record}"
    listed = distribution.read_text("top_level.txt") or distribution.name.lower().replace("-", "_")
    return where.stem in listed.split()


def _is_editable(distribution: metadata.Distribution, where: Path) -> bool:
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    return "dir_info" in source and f"{where.resolve().as_uri()}/".startswith(f"{source['url'].rstrip('/')}/")


def _changed(folder: Path | str) -> int:
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return 0


def entry_points() -> dict[str, str]:
    """By package, where its description is, as `package:file`."""
    # The notebook's own folder changes with every file that is saved.
    return _entry_points(
        tuple((str(each), modules.is_installed(f"{each}{os.sep}") and _changed(each)) for each in sys.path)
    )


@functools.lru_cache(maxsize=1)
def _entry_points(path: tuple[tuple[str, int], ...]) -> dict[str, str]:
    found: list[metadata.EntryPoint] = []
    for distribution in metadata.distributions():
        with contextlib.suppress(*_UNREADABLE):  # or any one distribution could hide those of all
            found += distribution.entry_points.select(group=GROUP)
    # A package's own comes before one that another distribution has for it.
    found.sort(key=lambda point: point.value.partition(":")[0].partition(".")[0] != point.name)
    return {point.name: point.value for point in reversed(found)}


def description(package: str, value: str) -> descriptions.Description:
    """The one that an entry point names."""
    holder, _, name = (part.strip() for part in value.partition(":"))
    top, *inner = holder.split(".")
    if not name or not (where := place(top)):
        raise BadRequest(f"Its entry point in `{GROUP}` is `{value}`, not an installed `package:file.toml`.")
    file = (where if where.is_dir() else where.parent).joinpath(*inner, name)
    if (found := descriptions.read(file)).package != package:
        raise BadRequest(f"The description {file} is of `{found.package}`.")
    return found
