"""What a run turned out to depend on, which cannot be known beforehand. A hit needs it all to hold."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.adapters import settings, trail, versions
from gpucells.backends.fingerprint import Fingerprint, digest
from gpucells.model.context import Trail
from gpucells.model.spec import FILE_PREFIX, RAY
from gpucells.runtime.cache import files
from gpucells.runtime.cache.generators import Generators
from gpucells.runtime.cache.key import Facts, Key
from gpucells.runtime.cache.rules import Uncacheable
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task


class Conditions:
    def __init__(
        self, shared: Shared, task: Task, key: Key, generators: Generators, value: Callable[[str], Any]
    ) -> None:
        """Made before the run."""
        self._shared = shared
        self._task = task
        self._key = key
        self._generators = generators
        self._value = value
        self._packages = key.fingerprint.packages | task.cell.claims.libraries
        self._settings = settings.described()

    def broken(self, conditions: Facts) -> str | None:
        """The first label that does not hold now."""
        return next(
            (label for label, then in conditions.items() if self._now(label) not in (then, None)), None
        )

    def _now(self, label: str) -> str | None:
        """None where it does not matter."""
        kind, _, name = label.partition(":")
        match kind:
            case "file":
                return files.contents(name)
            case "listing":
                return files.listing(name)
            case "generator":
                return self._generators.origin(name) or "unseeded"
            case "installed":
                return versions.installed().get(name, "absent")
            case "loaded":
                return versions.loaded(name)
            case "settings":
                return self._settings_of(name)
            case "variable":
                return self._variable(name)
        return "unknown"  # a later release stored it

    def _settings_of(self, library: str) -> str | None:
        if library not in self._settings and library in self._packages:
            importlib.import_module(library)
            self._settings = settings.described() | self._settings
        return digest(self._settings[library]) if library in self._settings else None

    def _variable(self, name: str) -> str:
        fingerprint = Fingerprint(self._shared.ledger.namespace, self._shared.notebook.inspector)
        try:
            fingerprint.take(name, self._value(name))
        except Exception:
            raise Uncacheable(f"it may have left `{name}` as it was, and that cannot be compared") from None
        return fingerprint.digests()[name]

    def observed(self, seen: Trail, kept: set[str], has_figures: bool) -> Facts:
        """After the run. `kept` are variables that it may or may not have bound anew."""
        self._settings = settings.described() | self._settings
        packages = versions.loaded_packages() | seen.packages | self._packages - {"gpucells"}
        plots = has_figures or "matplotlib" in self._packages
        labels = [
            *(f"installed:{name}" for name in sorted(versions.distributions_of(packages))),
            *(f"loaded:{name}" for name in sorted(packages)),
            *(f"settings:{name}" for name in self._settings if name != "matplotlib" or plots),
            *(f"variable:{name}" for name in sorted(kept)),
            *self._files(seen),
            *(f"generator:{name}" for name in self._generators.inherited()),
        ]
        return {label: now for label in labels if (now := self._now(label)) is not None}

    def _files(self, seen: Trail) -> Iterator[str]:
        claimed, hints = self._task.cell.claims.files_read, self._task.spec.hints
        if self._task.spec.backend == RAY and (claimed or seen.read or seen.listed or seen.written):
            raise Uncacheable("it uses files on a Ray node, where they cannot be checked")
        for path, before in seen.written.items():
            if trail.stamp(path) != before and not _is_a_librarys(path):
                raise Uncacheable(f"it wrote {path}, and a hit would skip that")
        read = seen.read.keys() - seen.written.keys()
        for path in read:
            if os.path.isfile(path) and trail.stamp(path) != seen.read[path]:
                raise Uncacheable(f"{path} changed while it ran")
        is_declared = any(name.startswith(FILE_PREFIX) for name in hints.reads)
        is_named = any(label.startswith(FILE_PREFIX) for label in self._key.facts)
        if not (all(map(files.is_bounded, claimed)) or read or seen.listed or is_declared or is_named):
            raise Uncacheable("it reads a file that could not be identified. Add `--reads file:PATH`")
        for path in files.condensed({path for path in read if not os.path.isdir(path)}):
            yield f"file:{path}"
        yield from (f"listing:{path}" for path in sorted(seen.listed))


def _is_a_librarys(path: str) -> bool:
    """Libraries keep downloads and settings in the hidden folders of the user's home."""
    return os.path.abspath(path).startswith(os.path.join(os.path.expanduser("~"), "."))
