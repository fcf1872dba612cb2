"""What the items of a map leave: their results, and their failures."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gpucells.core.task import Ending
from gpucells.model.snapshots import State

MOST_PADDED = 1_000_000  # items. A longer source, such as `range(10**12)`, stands for an endless one
_MOST_NAMED = 10


class Results:
    """A list for each collected name, in item order, with None for an item that has not finished."""

    def __init__(self, names: Iterable[str]) -> None:
        self.lists: dict[str, list[Any]] = {name: [] for name in names}
        self.has_any = False

    def put(self, index: int, values: dict[str, Any] | None) -> None:
        self.has_any |= values is not None
        for name, found in self.lists.items():
            found += [None] * (index + 1 - len(found))
            found[index] = None if values is None else values[name]

    def padded(self, total: int | None) -> dict[str, list[Any]]:
        """Also for the items that were never started, if their number is known."""
        length = total if total and total <= MOST_PADDED else 0
        return {name: found + [None] * (length - len(found)) for name, found in self.lists.items()}


class ItemFailures:
    """Under `--keep-going`. The map ends with the error of the earliest item, which names the others."""

    def __init__(self) -> None:
        self._first: tuple[int, Ending] | None = None
        self._named: list[tuple[int, str]] = []
        self._count = 0

    def __bool__(self) -> bool:
        return bool(self._count)

    def add(self, index: int, ending: Ending) -> bool:
        """Return whether it is among the first few."""
        self._count += 1
        self._named = sorted([*self._named, (index, ending.failure.what)])[:_MOST_NAMED]
        if self._first is None or index < self._first[0]:
            self._first = index, ending
        return self._count <= _MOST_NAMED

    def ending(self, own: Ending | None) -> Ending | None:
        """`own` is how the map itself has ended, if badly. Not even a cancellation hides a failed item."""
        if self._first is None:
            return own
        (_, ending), self._first = self._first, None
        notes = [f"It also {what}." for _, what in self._named[1:]]
        if more := self._count - len(self._named):
            notes.append(f"Other items that failed: {more}.")
        if own:
            what = "was skipped" if own.state is State.SKIPPED else own.failure.what
            notes.append(f"Then the map itself {what}.")
        vars(ending.error).setdefault("__notes__", []).extend(notes)
        return ending
