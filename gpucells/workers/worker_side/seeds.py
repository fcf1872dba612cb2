"""A task's random generators are the worker's own, set from the kernel's when it first draws."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.patching.patches import Patches
from gpucells.rng.libraries import callers
from gpucells.rng.libraries.family import Family, Placeholder
from gpucells.rng.libraries.redirection import Redirection
from gpucells.workers.messages import NeedSeed, Seeded


class Seeds:
    def __init__(
        self, ask: Callable[[object], Any], tell: Callable[[object], None], namespace: dict[str, Any]
    ) -> None:
        self._ask = ask
        self._tell = tell
        self._ready: dict[str, Family] = {}
        self._placeholders: dict[str, Placeholder] = {}
        self._announced: set[str] = set()
        self._aside: int | None = None
        self._has_begun = False
        self._redirection = Redirection(self, namespace, Patches())
        self._redirection.begin()  # before any input arrives, which may be one of the libraries' functions

    def begin(self) -> None:
        """Before each statement, on the thread that runs it."""
        self._redirection.begin()
        self._has_begun = True

    def end(self) -> None:
        self._ready, self._placeholders, self._announced, self._has_begun = {}, {}, set(), False

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Importing and unpickling on this thread must not use up the task's numbers."""
        self._aside = threading.get_ident()
        try:
            yield
        finally:
            self._aside = None

    @property
    def _is_aside(self) -> bool:
        return self._aside == threading.get_ident() or not self._has_begun

    def to_draw(self, family: Family) -> Any:
        if self._is_aside:
            return family.new()
        if family.name not in self._ready:
            if family.saved_by_compiler and callers.is_compiler():
                return family.new()
            key, state = self._ask(NeedSeed(family.name)) or (None, None)
            if state is not None:
                family.restore(family.real, family.from_plain(state))
            elif key is not None:
                family.seed(family.real, key)
            else:
                family.restore(family.real, family.state(family.new()) or {})
            if placeholder := self._placeholders.get(family.name):
                family.fill(placeholder, family.real)
            self._ready[family.name] = family
        return family.real

    def to_seed(self, family: Family) -> Any:
        if self._is_aside:
            return family.new()
        self._ready[family.name] = family
        return family.real

    def seeded(self, family: Family) -> None:
        if not self._is_aside and family.name not in self._announced:
            self._announced.add(family.name)
            self._tell(Seeded(family.name, family.digest(family.state(family.real))))

    def placeholder(self, family: Family) -> Placeholder | None:
        if self._is_aside or family.name in self._ready:
            return None
        if family.name not in self._placeholders:
            self._placeholders[family.name] = Placeholder.of(family)
        return self._placeholders[family.name]

    def put_back(self, family: Family, mark: Any) -> bool:
        placeholder = self._placeholders.get(family.name)
        if self._is_aside or placeholder is None or placeholder.mark != mark:
            return False
        self._ready.pop(family.name, None)
        return True

    def before_fork(self, family: Family) -> None:
        self.to_draw(family)

    def states(self) -> dict[str, tuple[int, Any]]:
        """Of each generator that the task has used."""
        states = {name: (family, family.state(family.real)) for name, family in self._ready.items()}
        return {
            name: (family.digest(state), family.to_plain(state))
            for name, (family, state) in states.items()
            if state is not None
        }
