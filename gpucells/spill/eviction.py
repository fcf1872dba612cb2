"""Moving idle variables off a GPU."""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.cuda.memory import holdings
from gpucells.model import forks
from gpucells.model.claims import Claims, Touch
from gpucells.model.objects import Region
from gpucells.patching.patches import loaded
from gpucells.spill import absent, plan
from gpucells.spill.census import Census, Stays, tensors_in
from gpucells.tensors import buffers

_PAUSES = 0.02, 0.1, 0  # seconds. A cell that is being submitted, or a dashboard, holds tensors for a moment


@dataclass(slots=True)
class Outcome:
    moved: Counter[str] = field(default_factory=Counter)  # bytes, by variable
    stayed: Counter[tuple[str, Stays]] = field(default_factory=Counter)
    movable: int = 0  # the room that could be had, beyond what was made
    lacking: int = 0


def claimed_tensors(claims: Claims) -> list[Any]:
    found: list[Any] = []
    for region in (touch.region for touch in (*claims.uses, *claims.changes)):
        things = list(region.objects.values())
        found += tensors_in(things) if region.unwalked else filter(buffers.is_tensor, things)
    return found


class Evictor:
    def __init__(self, core: Core, recall: Callable[[list[Any]], object]) -> None:
        self.results: Callable[[], Iterable[object]] = tuple  # one for each reference of the shell's own
        self._core = core
        self._recall = recall
        self._one_at_a_time = forks.rlock()  # taken before any other
        self._clock = itertools.count(1)
        self._last_use: dict[str, int] = {}  # by variable

    def note_use(self, claims: Claims) -> None:
        names = {*claims.reads, *claims.binds, *(each.variable for each in (*claims.uses, *claims.changes))}
        self._last_use.update(dict.fromkeys(names, next(self._clock)))

    def evict(self, index: int, lacking: Callable[[], int], task: Task, or_nothing: bool) -> Outcome:
        """Make the room that the task lacks. Failing that, make as much as can be made, or none."""
        with self._one_at_a_time:
            gc.collect()  # garbage would count as a holder
            for pause in _PAUSES:
                outcome = self._try(index, lacking(), task, or_nothing=True)
                if outcome.moved or not any(why is Stays.HELD for _, why in outcome.stayed):
                    break
                time.sleep(pause)
            if outcome.movable and not (or_nothing or outcome.moved):
                outcome = self._try(index, lacking(), task, or_nothing=False)
            if outcome.moved:
                self._core.budget.give_back(index)
            return outcome

    def _try(self, index: int, needed: int, task: Task, or_nothing: bool) -> Outcome:
        if needed <= 0:
            return Outcome(movable=sys.maxsize)
        outcome = Outcome(lacking=needed)
        with contextlib.ExitStack() as locked:
            with self._core.without_analysis():  # which would hold tensors too
                locked.enter_context(absent.lock)
                census = Census(self._core.notebook.inspector, self._variables(), self._records())
                candidates = self._candidates(census, index, outcome)
                outcome.movable = sum(group.gain for group in candidates)
                if outcome.movable < needed and or_nothing:
                    return outcome
                places = {name: place for place, name in enumerate(self._core.namespace.copy())}
                ages = {k: (self._last_use.get(n, 0), places.get(n, 0)) for k, n in census.names.items()}
                chosen = plan.choose(candidates, ages.__getitem__, needed)
                for user in {
                    user for group in chosen for key in group.storages for user in census.users[key]
                }:
                    absent.guard(census.tensors[user])
                    locked.callback(lambda key: absent.settle(census.tensors[key]), user)
                # Again: a thread that took a tensor before it was guarded may be half-way through a use.
                chosen = [group for group in chosen if all(map(census.has_all_holders, group.storages))]
            self._move(census, chosen, index, task, outcome)
        return outcome

    def _variables(self) -> Iterator[tuple[str, Any]]:
        """The most recently used first, so that what they share counts as that."""
        core = self._core
        named = [*core.namespace.copy().items(), *core.dependencies.aside.copy().items()]
        named.sort(
            key=lambda pair: (holdings.shown_name(pair[0]) != pair[0], -self._last_use.get(pair[0], 0))
        )
        yield from ((holdings.shown_name(name) or "Out", value) for name, value in named)
        yield from (("Out", value) for value in self.results())

    def _records(self) -> Iterator[object]:
        core = self._core
        for cell in (*(task.cell for task in core.live.copy().values()), *core.plain_cells.copy().values()):
            yield from (cell.inputs, cell.claims, cell.needs, cell.footprint)
        yield core.dependencies.failed_runs

    def _in_use(self) -> set[int]:
        """A cell that starts after this waits for the lock before it touches a tensor."""
        core = self._core
        cells = [task.cell for task in core.live.copy().values() if task.slot or task.cell.started]
        cells += [cell for cell in core.plain_cells.copy().values() if cell.started]
        return set(map(id, absent.needed_by(each for cell in cells for each in claimed_tensors(cell.claims))))

    def _candidates(self, census: Census, index: int, outcome: Outcome) -> list[plan.Group]:
        in_use, has_graph = (
            self._in_use(),
            census.has_cuda_graph or self._core.cuda.captures.any_graph_lives(),
        )
        reasons = {
            key: Stays.IN_USE if key in in_use else Stays.GRAPH if has_graph else census.why_it_stays(key)
            for key in census.storages
            if census.storages[key].device.index == index
        }
        found = list(plan.groups(index, {key: census.span(key) for key, why in reasons.items() if not why}))
        for key in reasons.keys() - {key for group in found for key in group.storages}:
            outcome.stayed[census.names[key], reasons[key] or Stays.SEGMENT] += census.storages[key].nbytes()
        return found

    def _move(
        self, census: Census, chosen: list[plan.Group], index: int, task: Task, outcome: Outcome
    ) -> None:
        core, room = self._core, plan.host_room()
        stream = core.cuda.streams.common(index).torch_stream
        if chosen:  # a thread may have queued work on any stream. Giving memory back waits as long anyway
            core.cuda.checked(lambda: loaded("torch").cuda.synchronize(index))
        for group in chosen:
            sizes = {key: census.storages[key].nbytes() for key in group.storages}
            outcome.movable -= group.gain
            if sum(sizes.values()) > room:
                for key, size in sizes.items():
                    outcome.stayed[census.names[key], Stays.HOST] += size
                continue
            for key, size in sizes.items():
                self._move_one(census, key, stream, task)
                outcome.moved[census.names[key]] += size
                room -= size
            outcome.lacking = max(0, outcome.lacking - group.gain)

    def _move_one(self, census: Census, key: int, stream: Any, task: Task) -> None:
        core, storage, name = self._core, census.storages[key], census.names[key]
        # Copies elsewhere are known by the address, which something else is about to get.
        gone = Claims(changes=[Touch(name, Region(spans=[census.span(key)]))])
        core.budget.replicas.drop_changed(gone)
        core.backend.drop_copies(gone)
        host = core.cuda.checked(lambda: absent.copy_to_host(storage, stream))
        users = [weakref.ref(census.tensors[user]) for user in census.users[key]]
        absent.move_out(storage, absent.Moved(name, host, stream, users, task, self._recall))
