"""A task's random generators are the worker's own, set from the kernel's when it first draws."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.adapters.generators.diversion import Diversion
from gpucells.adapters.generators.family import Family
from gpucells.backends.messages import NeedSeed, Seeded
from gpucells.model.patches import Patches


class Seeds:
    def __init__(
        self, ask: Callable[[object], Any], tell: Callable[[object], None], namespace: dict[str, Any]
    ) -> None:
        self.diversion = Diversion(self, namespace, Patches())
        self._ask = ask
        self._tell = tell
        self._ready: dict[str, Family] = {}
        self._aside: int | None = None
        self._drew: set[str] = set()
        self._announced: set[str] = set()

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Importing and unpickling on this thread must not use up the task's numbers."""
        self._aside = threading.get_ident()
        try:
            yield
        finally:
            self._aside = None

    def to_draw(self, family: Family) -> Any:
        if self._aside == threading.get_ident():
            return family.new()
        if family.name not in self._ready:
            key, state = self._ask(NeedSeed(family.name)) or (None, None)
            if state is not None:
                family.restore(family.real, family.from_plain(state))
            elif key is not None:
                family.seed(family.real, key)
            else:
                family.restore(family.real, family.state(family.new()) or {})
            self._ready[family.name] = family
        self._drew.add(family.name)
        return family.real

    def to_seed(self, family: Family) -> Any:
        if self._aside == threading.get_ident():
            return family.new()
        self._ready[family.name] = family
        return family.real

    def seeded(self, family: Family, restored: bool) -> None:
        if self._aside == threading.get_ident():
            return
        if family.name not in self._announced and not (restored and family.name in self._drew):
            self._announced.add(family.name)
            self._tell(Seeded(family.name, family.digest(family.state(family.real))))

    def end(self) -> None:
        self._ready, self._drew, self._announced = {}, set(), set()

    def states(self) -> dict[str, tuple[int, Any]]:
        """Of each generator that the task has used."""
        states = {name: (family, family.state(family.real)) for name, family in self._ready.items()}
        return {
            name: (family.digest(state), family.to_plain(state))
            for name, (family, state) in states.items()
            if state is not None
        }
