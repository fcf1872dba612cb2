"""Accelerate's settings are those of the last `Accelerator` in the order of cells, wherever it was made."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gpucells.core.state import Core
from gpucells.isolation import accelerate_state
from gpucells.isolation.accelerate_state import State
from gpucells.model import forks
from gpucells.model.context import Place


class Accelerators:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._made: dict[Place, tuple[State, State]] = {}  # before, and after
        self._unwritten: Place | None = None
        accelerate_state.around_new_accelerators(core.patches, self._make_here)

    def seen_from(self, place: Place) -> State:
        def find() -> State:
            earlier = [each for each in self._made if each < place]
            later = [each for each in self._made if each > place]
            if not later and self._unwritten is None:
                return accelerate_state.read()
            return self._made[max(earlier)][1] if earlier else self._made[min(self._made)][0]

        return self._core.atomically(find)

    def made_in_worker(self, before: State, after: State) -> None:
        """By this thread's task."""

        def record() -> None:
            if self._record(place := self._core.place(), before, after):
                self._unwritten = place
                self._write()

        self._core.atomically(record)

    def _make_here(self, make: Callable[..., None], *args: Any, **options: Any) -> None:
        core, before = self._core, accelerate_state.read()

        def record() -> None:
            if self._record(core.place(), before, accelerate_state.read()):
                self._unwritten = None

        make(*args, **options)
        if not forks.in_child():
            core.shielded(lambda: core.atomically(record))

    def _record(self, place: Place, before: State, after: State) -> bool:
        """Return whether it is the last."""
        first = min(((task.cell.order, 0) for task in self._core.live.values()), default=place)
        for old in sorted(each for each in self._made if each < first)[:-1]:
            del self._made[old]
        self._made[place] = self._made.get(place, (before,))[0], after
        return place == max(self._made)

    def _write(self) -> None:
        """Not under an earlier task in the kernel that may be training."""
        if (place := self._unwritten) is None:
            return
        for task in self._core.live.values():
            is_in_the_way = not task.cell.exited and not task.cell.wants_worker and task.cell.claims.states
            if is_in_the_way and task.body and task.number < place[0]:
                task.body.on_exit.append(self._write)
                return
        self._unwritten = None
        accelerate_state.write(self._made[place][1])
