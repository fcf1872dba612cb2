"""What a run turned out to depend on, which cannot be known beforehand. A hit needs it all to hold."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gpucells.cache import files, leftovers, lookups, options, versions
from gpucells.cache.generators import Generators
from gpucells.cache.key import Facts, Key, subject
from gpucells.cache.rules import Uncacheable
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.execute import file_access
from gpucells.isolation import library_settings as settings
from gpucells.model.context import AccessLog
from gpucells.model.spec import FILE_PREFIX, RAY
from gpucells.patching.patches import loaded
from gpucells.serialize.fingerprint import Fingerprint, Lenient, digest

_LOOKING = {"os", os.name, "genericpath", "pathlib", "glob", "pandas"}
_DOWNLOADS = (
    ("huggingface_hub.constants", "HF_HUB_CACHE"),
    ("huggingface_hub.constants", "HF_XET_CACHE"),
    ("datasets.config", "HF_DATASETS_CACHE"),
)


class Conditions:
    def __init__(
        self, core: Core, task: Task, key: Key, generators: Generators, value: Callable[[str], Any]
    ) -> None:
        """Made before the run."""
        self._core = core
        self._task = task
        self._key = key
        self._generators = generators
        self._value = value
        self._packages = key.fingerprint.packages | task.cell.claims.libraries
        self._settings = settings.described()
        self._options = self._read_options()
        self._environment = dict(os.environ)

    def broken(self, conditions: Facts) -> str | None:
        """The first label that does not hold now."""
        return next(
            (label for label, then in conditions.items() if self._now(label) not in (then, None)), None
        )

    def may_be_incomplete(self, conditions: Facts) -> bool:
        """Whether a release stored it that did not watch for what this cell may look at."""
        is_watched = any(label.startswith("options:") for label in conditions)
        return not is_watched and not self._packages.isdisjoint(_LOOKING)

    def _now(self, label: str) -> str | None:
        """None where it does not matter."""
        kind, _, name = label.partition(":")
        readers: dict[str, Callable[[str], str | None]] = {
            "file": files.contents,
            "listing": files.listing,
            "tree": files.times,
            "environment": lambda name: _of_environment(name, self._environment),
            "imported": self._module,
            "generator": lambda name: self._generators.origin(name) or "unseeded",
            "installed": lambda name: versions.installed().get(name, "absent"),
            "loaded": versions.loaded,
            "settings": self._settings_of,
            "variable": self._variable,
        }
        if kind in ("options", "global", "configured"):
            return self._option(label)
        if kind in readers:
            return readers[kind](name)
        return lookups.answer(label) or "unknown"  # a later release stored it

    def _fingerprint(self) -> Lenient:
        return Lenient(self._core.namespace, self._core.notebook.inspector)

    def _read_options(self) -> Facts:
        return {label: self._digest(label, value) for label, value in options.current(self._packages).items()}

    def _digest(self, label: str, value: object) -> str:
        """A known library's option may be a function, such as pandas' `float_format`."""
        return self._fingerprint().of(value) if label.startswith("options:") else digest(value)

    def _option(self, label: str) -> str | None:
        if label not in self._options and options.load(label, self._packages):
            self._options = self._read_options() | self._options
        return self._options.get(label)

    def _module(self, name: str) -> str | None:
        """A library's counts by its version instead."""
        fingerprint = self._fingerprint()
        return fingerprint.of(module) if (module := fingerprint.imported(name)) else None

    def _settings_of(self, library: str) -> str | None:
        if library not in self._settings and library in self._packages:
            importlib.import_module(library)
            self._settings = settings.described() | self._settings
        return digest(self._settings[library]) if library in self._settings else None

    def _variable(self, name: str) -> str:
        fingerprint = Fingerprint(self._core.namespace, self._core.notebook.inspector)
        try:
            fingerprint.take(name, self._value(name))
        except Exception:
            raise Uncacheable(f"it may have left `{name}` as it was, and that cannot be compared") from None
        return fingerprint.digests()[name]

    def observed(self, seen: AccessLog, kept: set[str], has_figures: bool) -> Facts:
        """After the run. `kept` are variables that it may or may not have bound anew."""
        self._settings = settings.described() | self._settings
        packages = versions.loaded_packages() | seen.packages | self._packages - {"gpucells"}
        plots = has_figures or "matplotlib" in self._packages
        labels = [
            *(f"installed:{name}" for name in sorted(versions.distributions_of(packages))),
            *(f"loaded:{name}" for name in sorted(packages)),
            *(f"settings:{name}" for name in self._settings if name != "matplotlib" or plots),
            *(f"variable:{name}" for name in sorted(kept)),
            *self._steady_options(plots),
            *self._files(seen),
            *self._asked(seen),
            *(f"generator:{name}" for name in self._generators.inherited()),
        ]
        return {label: now for label in labels if (now := self._now(label)) is not None}

    def _steady_options(self, plots: bool) -> Iterator[str]:
        """Any other that has changed is a library's working state."""
        before, after = self._options, self._read_options()
        self._options = after | before
        for label, now in after.items():
            if before.get(label, now) == now:
                yield from [label] * (plots or not label.startswith("options:matplotlib"))
            elif label in ("options:pandas", "options:numpy"):
                raise Uncacheable(f"{subject(label)} changed while it ran, and a hit would skip that")

    def _asked(self, seen: AccessLog) -> Iterator[str]:
        for name in sorted(self._key.fingerprint.system_calls & lookups.WATCHED):
            raise Uncacheable(
                f"it uses `{name}` from os, which cannot be watched by that name. Write os.{name}"
            )
        asked = dict(seen.asked)
        if asked.pop(lookups.PROGRAM, None) is not None:
            if not self._is_declared:
                raise Uncacheable("it started a program, whose files cannot be seen. Add `--reads file:PATH`")
            asked |= {
                f"environment:{name}": None for name in ("", *os.environ) if name not in lookups.LAUNCHERS
            }
        labels = [label for label, then in sorted(asked.items()) if self._counts(label, then, seen)]
        about_files = {label for label in labels if label.partition(":")[0] in lookups.FIELDS}
        if len(about_files) > files.MOST_FILES:
            folders = {os.path.dirname(label.partition(":")[2]) or "." for label in about_files}
            yield from (f"tree:{folder}" for folder in files.condensed(folders))
            labels = [label for label in labels if label not in about_files]
        yield from labels

    def _counts(self, label: str, then: str | None, seen: AccessLog) -> bool:
        """`then` is the first answer that the user's code got, or None if only a library asked."""
        kind, _, name = label.partition(":")
        if kind == "environment":
            is_steady = _of_environment(name, os.environ) == _of_environment(name, self._environment)
        elif kind == "imported":
            return True
        elif self._task.spec.backend == RAY:
            if then is not None and kind != "folder":
                raise Uncacheable("it uses files on a Ray node, where they cannot be checked")
            return False
        elif name in seen.written or (then is None and (_is_a_librarys(name) or files.is_around_us(name))):
            return False
        else:  # what has gone was a temporary file
            is_steady = not then or kind == "accessed" or lookups.answer(label) in (then, "absent")
        if not is_steady and then is not None:
            raise Uncacheable(f"{subject(label)} changed while it ran, and a hit would skip that")
        return is_steady

    @property
    def _is_declared(self) -> bool:
        return any(name.startswith(FILE_PREFIX) for name in self._task.spec.hints.reads)

    def _files(self, seen: AccessLog) -> Iterator[str]:
        claimed = self._task.cell.claims.files_read
        if self._task.spec.backend == RAY and (claimed or seen.read or seen.listed or seen.written):
            raise Uncacheable("it uses files on a Ray node, where they cannot be checked")
        # A stored data set only names such a file, so a hit needs it to be there still.
        mapped = set(filter(leftovers.is_mapped_rows, seen.written))
        folders = {os.path.dirname(os.path.abspath(path)) for path in mapped}  # which tempfile opens
        yield from (f"file:{path}" for path in sorted(mapped))
        for path, before in seen.written.items():
            is_harmless = path in mapped or os.path.abspath(path) in folders or _is_a_librarys(path)
            if file_access.stamp(path) != before and not is_harmless:
                raise Uncacheable(f"it wrote {path}, and a hit would skip that")
        read = seen.read.keys() - seen.written.keys()
        for path in read:
            if os.path.isfile(path) and file_access.stamp(path) != seen.read[path]:
                raise Uncacheable(f"{path} changed while it ran")
        is_seen = (
            read
            or seen.listed
            or any(label.startswith("status:") for label, then in seen.asked.items() if then)
        )
        is_named = any(label.startswith(FILE_PREFIX) for label in self._key.facts)
        if not (all(map(files.is_bounded, claimed)) or is_seen or self._is_declared or is_named):
            raise Uncacheable("it reads a file that could not be identified. Add `--reads file:PATH`")
        for path in files.condensed({path for path in read if not os.path.isdir(path)}):
            yield f"file:{path}"
        for path in sorted(seen.listed):
            # `Dataset.map` looks there for its own files, and those of other cells come and go.
            has_rows = _is_a_librarys(path) and any(map(leftovers.is_mapped_rows, files.listed(path)))
            yield from [f"listing:{path}"] * (not has_rows and os.path.abspath(path) not in folders)


def _of_environment(name: str, environment: Mapping[str, str]) -> str:
    """With no name, which variables there are."""
    return digest(environment.get(name) if name else sorted(environment.keys() - {*lookups.LAUNCHERS}))


def _is_a_librarys(path: str) -> bool:
    """Libraries keep downloads and settings in the hidden folders of the user's home, unless told where."""
    whole = os.path.abspath(path)
    moved = (getattr(loaded(module), name, None) for module, name in _DOWNLOADS)
    return whole.startswith(os.path.join(os.path.expanduser("~"), ".")) or any(
        f"{whole}/".startswith(os.path.join(os.path.abspath(folder), "")) and not files.is_around_us(folder)
        for folder in filter(None, moved)
    )
