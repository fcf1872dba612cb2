"""When variables leave a GPU and come back, and what the user is told."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from gpucells.core import gpu, reasons
from gpucells.core.hooks import Feature, Proceed
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.core.waits import TaskWaiter
from gpucells.cuda.memory import readings
from gpucells.model.claims import Claims
from gpucells.model.devices import gpu_index, gpu_label
from gpucells.model.errors import CannotPlace, GPUCellsError, Interruption
from gpucells.model.faults import survive
from gpucells.model.snapshots import Transfer
from gpucells.model.spec import CPU
from gpucells.model.units import size_text
from gpucells.patching import table
from gpucells.patching.patches import loaded
from gpucells.scheduler.capacity import Resource
from gpucells.spill import absent
from gpucells.spill.eviction import Evictor, Outcome, claimed_tensors

_POLL = 0.05  # seconds
_TOO_OLD = "GPUCells.spill moves nothing with this release of torch. Use 2.14 or later."
_LISTED = 4  # variables in one sentence


class Spill(Feature):
    def __init__(self, core: Core) -> None:
        self.evictor = Evictor(core, self._recall_unseen)
        self._core = core
        self._is_on = False
        self._is_helping = False  # a thread is making room for a queued task
        self._changes = 0  # goes up whenever more may have become movable
        self._known: dict[int, tuple[object, int]] = {}  # by GPU: the room that could be had, and when
        core.patches.on_undo(lambda: self.switch(False))

    @property
    def is_active(self) -> bool:
        return self._is_on or absent.any_moved()

    def switch(self, on: bool) -> None:
        self._is_on = on
        if on and loaded("torch") and not table.SPILLING.holds():
            print(_TOO_OLD, file=sys.stderr)
        if not on and (left := self._bring_what_fits()):
            print(
                f"There is no room on the GPU for {_listing(left)}. What is on the host comes back when it "
                "is next used.",
                file=sys.stderr,
            )

    # Making room

    def attempt(self, task: Task, proceed: Proceed) -> None:
        """For a task that was let in with too little room, because nothing else was running."""
        if self._is_on and task.slot and task.slot.memory and not task.cell.claims.any_name:
            for index in _indices(task.slot.devices):
                self._make_room(index, 0, task, or_nothing=False)
        proceed()

    def short_of_memory(self) -> None:
        if self._is_on and not self._is_helping:
            self._is_helping = True
            self._core.helpers.run(lambda: survive("make room for a task", self._help_the_queue))

    def _help_the_queue(self) -> None:
        try:
            if task := self._core.atomically(self._first_in_need):
                for slot in task.demand.slots:
                    indices = _indices(slot.devices)
                    if all(self._make_room(each, slot.memory, task, True, queued=task) for each in indices):
                        break
        finally:
            self._is_helping = False

    def _first_in_need(self) -> Task | None:
        core = self._core
        queued = (task for task in core.live.values() if (wait := task.current_wait) and wait.is_for_room)
        for task in sorted(queued, key=lambda task: (-task.demand.priority, task.cell.order)):
            if any(lack.resource is Resource.MEMORY for lack in core.scheduler.shortages(task.number)):
                return task
        return None

    def _lacking(self, index: int, nbytes: int, queued: Task | None = None) -> int:
        """To have this much beyond what running tasks have reserved. A queued task may become one of them."""
        core = self._core

        def measure() -> int:
            if queued and queued.state.finished:
                return 0
            return (
                (0 if queued and queued.slot else nbytes)
                + gpu.promised(core, index)
                - core.budget.room(index)
            )

        return core.atomically(measure)

    def _make_room(
        self, index: int, nbytes: int, payer: Task, or_nothing: bool, queued: Task | None = None
    ) -> bool:
        """Return whether there is enough. The moves go in the record of `payer`, or of its map."""
        core, lacking = self._core, functools.partial(self._lacking, index, nbytes, queued)
        payer = core.live.get(payer.cell.order, payer)
        while (needed := lacking()) > 0 and self._is_on:
            if not table.SPILLING.holds():
                payer.note(_TOO_OLD)
                return False
            circumstances = self._changes, len(core.unfinished), len(core.plain_cells)
            when, movable = self._known.get(index, (None, 0))
            if when == circumstances and movable < (needed if or_nothing else 1):
                return False  # looking again would take long, and find the same
            outcome = self.evictor.evict(index, lacking, payer, or_nothing)
            self._known[index] = circumstances, outcome.movable
            self._report(payer, index, outcome)
            if outcome.lacking and not outcome.moved:
                return False
        return needed <= 0

    def _report(self, task: Task, index: int, outcome: Outcome) -> None:
        device = gpu_label(index)
        for name, size in outcome.moved.items():
            task.add_transfer(Transfer(name, size, "host", device, CPU, time.time()))
        if outcome.moved:
            task.note(
                f"To make room on {device}, {_listing(outcome.moved)} moved to the host until next used."
            )
        for (name, why), size in outcome.stayed.most_common(_LISTED) if outcome.lacking else ():
            task.note(f"Room was short, but {size_text(size)} of `{name}` stayed on {device}: {why}.")
        self._core.atomically(self._core.changed)

    # Coming back

    def queued(self, task: Task) -> None:
        if task.cell.parent is None:
            self._changes += 1

    def before_use(self, task: Task, claims: Claims) -> None:
        if self.is_active:
            assert task.body is not None
            task.body.held.append(storages := self._needed(claims))  # a holder, so they stay to its end
            self._bring_for_cell(storages, claims, task)

    def before_statement(self, task: Task | None, steps: Sequence[Claims]) -> None:
        if self.is_active and task is None:
            self._changes += 1
            self._bring_for_cell(self._needed(steps[-1]), steps[-1], None)

    def _needed(self, claims: Claims) -> list[Any]:
        self.evictor.note_use(claims)
        return absent.needed_by(claimed_tensors(claims))

    def _bring_for_cell(self, needed: list[Any], claims: Claims, task: Task | None) -> None:
        if storages := needed and absent.away(needed):
            for payer in [task or each.task for each in _records(storages)][:1]:
                for index, names in _sizes(storages).items():
                    self._await_room(index, names, task, payer)
            self._bring(storages, task)
        if claims.any_name:  # it may well use none of them
            self._bring_what_fits()

    def _await_room(self, index: int, names: Counter[str], task: Task | None, payer: Task) -> None:
        """Move others away, in the name of `payer`, or else wait for the tasks that run there."""
        core = self._core
        while other := core.atomically(functools.partial(self._running_on, index, task)):
            if self._make_room(index, names.total(), payer, or_nothing=True):
                return
            what = f"room on {gpu_label(index)} to bring back {_listing(names)}"
            what += f", which {reasons.label(other.spec.name)} has"
            if task is None:
                with core.autocast.paused():
                    core.notice(other.finished, what, "")
            else:
                self._wait_while_it_runs(task, other, what)
        self._make_room(index, names.total(), payer, or_nothing=False)

    def _running_on(self, index: int, apart_from: Task | None) -> Task | None:
        """A task that has memory there. One that waits is left out, as it may be waiting for this cell."""
        device = gpu_label(index)
        for other in self._core.placed.values():
            if other is not apart_from and not other.current_wait and other.slot and other.body:
                is_reserved = other.slot.memory and device in other.slot.devices
                if is_reserved or (other.body.meter and other.body.meter.current_on(device)):
                    return other
        return None

    def _wait_while_it_runs(self, task: Task, other: Task, what: str) -> None:
        body = task.body
        assert body is not None
        with TaskWaiter.of(task).showing(what), contextlib.ExitStack() as paused:
            if body.clock.running:
                body.clock.stop()
                paused.callback(body.clock.start)
            while not (other.finished.wait(_POLL) or other.current_wait):
                if body.ending:
                    raise Interruption

    def _recall_unseen(self, storages: list[Any]) -> None:
        """For a use that no cell claimed, on any thread, which may hold any lock."""
        core = self._core
        if not (core.is_locked_here() or absent.lock._is_owned()):  # type: ignore[attr-defined]
            for payer in [core.caller() or each.task for each in _records(storages)][:1]:
                for index, names in _sizes(storages).items():
                    core.shielded(functools.partial(self._make_room, index, names.total(), payer, False))
        core.shielded(lambda: self._bring(storages, core.caller()))

    def _bring_what_fits(self) -> Counter[str]:
        """Return what did not."""
        with contextlib.suppress(GPUCellsError):
            storages = absent.everything()
            sizes = _sizes(storages)
            fitting = {
                (index, name)
                for index, names in sizes.items()
                for name in _within(names, -self._lacking(index, 0))
            }
            self._bring([s for s in storages if (m := absent.record_of(s)) and _place(m) in fitting], None)
        return sum(_sizes(absent.everything()).values(), Counter())

    def _bring(self, storages: list[Any], task: Task | None) -> None:
        returned: list[absent.Moved] = []
        try:
            for storage in storages:
                if moved := self._bring_one(storage):
                    returned.append(moved)
        finally:
            if returned:
                absent.settle_users(returned)
                self._note_return(returned, task)

    def _bring_one(self, storage: Any) -> absent.Moved | None:
        for is_last in (False, True):
            try:
                return self._core.cuda.checked(lambda: absent.move_in(storage))
            except RuntimeError as error:
                if not readings.is_out_of_memory(error):
                    raise
            if not is_last:
                self._core.budget.give_back(storage.device.index)
        if (moved := absent.record_of(storage)) is None:
            return None
        raise CannotPlace(
            f"`{moved.name}` was moved to the host to make room, and {storage.device} has no room to take "
            f"{size_text(moved.host.nbytes())} of it back. Nothing is lost: delete other variables, or use "
            "fewer in one cell, and try again."
        )

    def _note_return(self, returned: list[absent.Moved], task: Task | None) -> None:
        """A plain cell has no record, so its moves go to the task that the room was made for."""
        core, sizes = self._core, Counter[tuple[Task, int, str]]()
        for moved in returned:
            sizes[task or moved.task, *_place(moved)] += moved.host.nbytes()
        for (owner, index, name), size in sizes.items():
            owner.add_transfer(Transfer(name, size, "host", CPU, gpu_label(index), time.time()))
            if task is None:
                owner.note(f"`{name}` has since come back, for a use outside it.")
        self.evictor.note_use(Claims(reads={moved.name for moved in returned}))
        self._changes += 1
        # Claims know aliases in other libraries by their addresses, which have changed.
        core.retrace(lambda cell: cell.claims.uses or cell.claims.changes)
        core.atomically(core.changed)


def _indices(devices: Iterable[str]) -> list[int]:
    return [index for index in map(gpu_index, devices) if index is not None]


def _records(storages: Iterable[Any]) -> list[absent.Moved]:
    return list(filter(None, map(absent.record_of, storages)))


def _place(moved: absent.Moved) -> tuple[int, str]:
    return moved.stream.device_index, moved.name


def _sizes(storages: Iterable[Any]) -> dict[int, Counter[str]]:
    """By GPU and variable."""
    sizes: dict[int, Counter[str]] = {}
    for moved in _records(storages):
        sizes.setdefault(moved.stream.device_index, Counter())[moved.name] += moved.host.nbytes()
    return sizes


def _within(sizes: Counter[str], room: int) -> Iterable[str]:
    for name, size in sizes.items():
        if size <= room:
            room -= size
            yield name


def _listing(sizes: Counter[str]) -> str:
    shown = [f"`{name}` ({size_text(size)})" for name, size in sizes.most_common(_LISTED)]
    return ", ".join(shown) + (f" and {len(sizes) - _LISTED} more" if len(sizes) > _LISTED else "")
