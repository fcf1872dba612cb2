"""A row of the table, and its probe."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# Attribute paths, separated by spaces, by what they start from: a module, or an `<object>` that is passed in.
Names = Mapping[str, str]


@dataclass(eq=False)
class Row:
    why: str
    replaces: Names = field(default_factory=dict)
    needs: Names = field(default_factory=dict)  # what it only reads or calls
    also: str = ""  # a change that is no attribute's
    check: Callable[[], object] | None = None  # the rest of the probe, asked only if all the names exist
    fallback: str | None = None  # what happens if the probe fails. None if gpucells cannot do without
    undo: str = "At unload"
    versions: str = ""  # where the probe must hold, if not on every supported release

    def holds(self, **objects: object) -> bool:
        """The probe. It imports nothing, so it fails until the library is imported."""
        try:
            self.require(**objects)
        except AttributeError:
            return False
        return True

    def require(self, **objects: object) -> None:
        """The probe, which raises an AttributeError that says what is missing."""
        for root, path in (*each_name(self.replaces), *each_name(self.needs)):
            _find(root, path, objects)
        if self.check and not self.check():
            raise AttributeError("its private parts are not as expected")

    def places(self, **objects: object) -> list[tuple[Any, str]]:
        """The owner and name of each attribute to replace that exists, for patches that are of use alone."""
        found = []
        for root, path in each_name(self.replaces):
            with contextlib.suppress(AttributeError):
                found.append(_find(root, path, objects))
        return found


def each_name(names: Names) -> Iterator[tuple[str, str]]:
    return ((root, path) for root, paths in names.items() for path in paths.split())


def _find(root: str, path: str, objects: dict[str, object]) -> tuple[Any, str]:
    thing = objects[root[1:-1]] if root.startswith("<") else sys.modules.get(root)
    for name in path.split("."):
        owner, thing = thing, getattr(thing, name)
    return owner, name
