"""A task's own variables. Its functions keep the notebook's real globals, so they never go stale."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

ABSENT: Any = object()  # the value of a variable that does not exist
RESULT = "<result>"  # among variables that are stored or sent: the last value that the cell showed


class Namespace(dict[str, Any]):
    """The `locals` of a task's statements. Inputs are fetched when first read, and then cached."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # it is a constant in code objects

    def __init__(self, real: dict[str, Any], fetch: Callable[[str], Any]) -> None:
        """`fetch` gives the value of an input, or ABSENT, and raises KeyError for other names."""
        super().__init__()
        self.shared: set[str] = set()  # kept in the real globals instead
        self._real = real
        self._fetch = fetch
        self._fetched: dict[str, Any] = {}
        self._deleted: set[str] = set()
        self._plain: dict[str, Any] = {}  # while a loop runs, its variables are here

    def __eq__(self, other: object) -> bool:
        return self is other

    def __missing__(self, name: str) -> Any:
        if name == "__annotations__":
            return self._real.setdefault(name, {})
        if (value := self._plain.get(name, ABSENT)) is not ABSENT:  # another thread has just moved it
            return value
        if name in self.shared:
            value = self._real.get(name, ABSENT)
        else:
            value = ABSENT if name in self._deleted else self._fetch(name)
        if value is ABSENT:
            value = vars(builtins).get(name, ABSENT)
        if value is ABSENT:
            # Not KeyError, after which Python would try the globals and find a later cell's value.
            raise NameError(f"name {name!r} is not defined", name=name)
        if name not in self.shared:
            self[name] = self._fetched[name] = value
        return value

    def substitute(self, name: str, value: Any) -> None:
        """Let the task see this in place of an input, without having bound the name."""
        self[name] = self._fetched[name] = value

    def bind(self, name: str, value: Any) -> None:
        """As the task's own code would. ABSENT deletes the name."""
        self._fetched.pop(name, None)
        if value is ABSENT:
            self.pop(name, None)
            self._deleted.add(name)
        else:
            self[name] = value

    def __delitem__(self, name: str) -> None:
        self[name]  # an input must be there to be deleted
        super().__delitem__(name)
        self._fetched.pop(name, None)
        self._deleted.add(name)

    def load(self, name: str) -> Any:
        value = self._plain.get(name, ABSENT)
        return self[name] if value is ABSENT else value

    def get(self, name: str, default: Any = None) -> Any:
        """Without fetching it."""
        return self._plain.get(name, super().get(name, default))

    def prefetch(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(NameError, KeyError):
                self[name]

    def run_plainly(self, work: Callable[[dict[str, Any]], object]) -> None:
        """Python reads and writes a plain dict several times faster. The work must delete no name."""
        self._plain = dict(self)
        self.clear()  # or what the loop rebinds would live until its end
        try:
            work(self._plain)
        finally:
            self.update(self._plain)
            self._plain = {}

    def written(self) -> dict[str, Any]:
        """What the task has bound, with ABSENT for what it has deleted."""
        plain = self._plain  # before and after, since another thread may be moving them either way
        values = self | plain | self._plain
        bound = {
            name: value for name, value in values.items() if self._fetched.get(name, ABSENT) is not value
        }
        return {**dict.fromkeys(self._deleted - values.keys(), ABSENT), **bound}

    def move_to_globals(self, names: set[str]) -> None:
        """From now on these live in the real globals."""
        for name, value in self.written().items():
            if name in names:
                store(self._real, name, value)
        for name in names:
            self.pop(name, None)
        self._deleted -= names
        self.shared |= names

    def forget(self) -> None:
        self.clear()
        self._fetched.clear()


def store(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        namespace.pop(name, None)
    else:
        namespace[name] = value
