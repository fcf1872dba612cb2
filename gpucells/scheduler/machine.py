"""Decide which tasks run.

A task waits only for earlier ones, and holds no share while it does. So the earliest task can always
run once the running ones have ended, and there is no deadlock.
"""

from __future__ import annotations

import bisect
from collections import OrderedDict
from fractions import Fraction

from gpucells.scheduler.capacity import Capacity, Resource, Shortage
from gpucells.scheduler.entries import Entry, Phase
from gpucells.scheduler.messages import (
    AskToStop,
    Blocked,
    BodyExited,
    CancelRequested,
    Deferred,
    Demand,
    Discard,
    Drained,
    Event,
    Instruction,
    Launch,
    Limited,
    Measured,
    Nudged,
    Requested,
    Resume,
    Submitted,
)
from gpucells.scheduler.queue import Queue

# A task that waits part-way keeps its thread. One that is foreseen to gets none while earlier tasks have half
# of all. Later ones do not count, since they may be waiting for it.
MOST_THREADS, MOST_FOR_WAITING = 1024, 512


class Scheduler:
    def __init__(self) -> None:
        self._entries: OrderedDict[int, Entry] = OrderedDict()  # a dict is slow to find its first key
        self._capacity = Capacity()
        self._queue = Queue(self._capacity, self._has_thread)
        self._threads: list[tuple[int, int]] = []  # the ranks of the tasks that have one, in order

    def handle(self, event: Event) -> list[Instruction]:
        instructions: list[Instruction] = []
        if isinstance(event, Submitted):
            self._on_submitted(event)
        elif isinstance(event, Measured):
            self._capacity.measured = event
        elif isinstance(event, Limited):
            self._capacity.most_parallel = event.most_parallel
        elif entry := self._entries.get(event.task):  # a cancel can arrive after the task has ended
            instructions = self._on_change(entry, event)
        return instructions + self._admit()

    def phase(self, task: int) -> Phase | None:
        entry = self._entries.get(task)
        return entry.phase if entry else None

    def is_short_of_threads(self, task: int) -> bool:
        """Whether this one, just launched, should be deferred if it is going to wait part-way."""
        entry = self._entries[task]
        return self._threads_before(entry) >= MOST_FOR_WAITING and not entry.keeps_thread_waiting

    @property
    def wants_memory(self) -> bool:
        """Whether some task is yet to be admitted against a measurement."""
        return self._capacity.is_wanted

    @property
    def may_queue_for_memory(self) -> bool:
        return bool(self._queue) and self.wants_memory

    def shortages(self, task: int) -> list[Shortage]:
        """Why it queues at this moment, for each place where it could run. Empty if it does not."""
        entry = self._entries.get(task)
        return self._queue.shortages(entry) if entry else []

    def holders(self, resource: Resource, device: str) -> dict[int, int | Fraction]:
        return self._capacity.holders(resource, device)

    def newly_queued(self) -> list[tuple[int, Shortage]]:
        """Tasks that have come to wait for room, or for another kind of it, since this was last asked."""
        if not (news := self._queue.news):
            return []
        self._queue.news = []
        return [
            (entry.number, lack) for entry in dict.fromkeys(news) if (lack := self._queue.shortage(entry))
        ]

    def _on_change(self, entry: Entry, event: Event) -> list[Instruction]:
        match event:
            case Blocked():
                self._on_blocked(entry, event.on)
            case Deferred():
                self._on_deferred(entry, event.on)
            case Requested():
                self._on_requested(entry, event.demand)
            case Nudged():
                self._release(entry, entry.blocking)
            case CancelRequested():
                return self._on_cancel(entry)
            case BodyExited():
                entry.move(Phase.DRAINING)
                self._capacity.expect_no_more(entry)
                self._release(entry, entry.blocking)
                self._release(entry, entry.awaiting_body)
            case Drained():
                self._forget(entry)
        return []

    def _on_submitted(self, event: Submitted) -> None:
        rank = (event.task, 0) if event.parent is None else (event.parent, event.task)
        entry = Entry(event.task, rank, event.demand, event.may_block, event.expects)
        self._expect(entry)
        self._capacity.expect_later(entry, event.expects)
        for earlier in filter(None, map(self._entries.get, event.after_body | event.after_device)):
            if earlier.number in event.after_device:
                earlier.awaiting_device.append(entry)
            elif earlier.phase is not Phase.DRAINING:
                earlier.awaiting_body.append(entry)
            else:
                continue
            entry.awaited.add(earlier.number)
        self._entries[event.task] = entry
        if not entry.awaited:
            self._make_ready(entry)

    def _on_requested(self, entry: Entry, demand: Demand) -> None:
        self._capacity.leave(entry)
        entry.demand = demand
        self._expect(entry)
        self._make_ready(entry)

    def _expect(self, entry: Entry) -> None:
        self._capacity.expect(entry)
        if entry.is_item and (whole := self._entries.get(entry.rank[0])):
            self._capacity.expect_more_items(whole, entry)

    def _on_blocked(self, entry: Entry, on: frozenset[int]) -> None:
        blockers = [self._entries.get(number) for number in on]
        if not on or any(blocker and blocker.rank >= entry.rank for blocker in blockers):
            raise RuntimeError(f"task {entry.number} can only wait for earlier tasks")
        entry.move(Phase.BLOCKED)
        self._capacity.yield_share(entry)
        if any(blocker is None or blocker.phase is Phase.DRAINING for blocker in blockers):
            return self._make_ready(entry)
        entry.awaited = set(on)
        for blocker in filter(None, blockers):
            blocker.blocking.append(entry)
        return None

    def _on_deferred(self, entry: Entry, on: frozenset[int]) -> None:
        self._capacity.leave(entry)
        self._expect(entry)
        self._capacity.expect_later(entry, entry.expects)
        self._give_up_thread(entry)
        entry.keeps_thread_waiting = not on
        if on:
            self._on_blocked(entry, on)
        else:
            self._make_ready(entry)

    def _on_cancel(self, entry: Entry) -> list[Instruction]:
        if entry.phase is Phase.DRAINING:
            return []  # queued kernels cannot be recalled
        if entry.phase is Phase.READY:
            self._queue.remove(entry)
        if not entry.started:
            self._forget(entry)
            return [Discard(entry.number)]
        if entry.phase is Phase.RUNNING:
            return [AskToStop(entry.number)]
        # It only has to unwind, which must not wait for room.
        entry.move(Phase.RUNNING)
        entry.awaited.clear()
        self._capacity.expect_no_more(entry)
        return [AskToStop(entry.number), Resume(entry.number, entry.slot)]

    def _forget(self, entry: Entry) -> None:
        del self._entries[entry.number]
        entry.awaited.clear()
        self._give_up_thread(entry)
        self._capacity.leave(entry)
        self._release(entry, entry.blocking)
        self._release(entry, entry.awaiting_body)
        self._release(entry, entry.awaiting_device)

    def _release(self, entry: Entry, waiters: list[Entry]) -> None:
        for waiter in waiters:
            if entry.number in waiter.awaited:
                waiter.awaited.remove(entry.number)
                if waiter.phase is Phase.BLOCKED or not waiter.awaited:
                    self._make_ready(waiter)
        waiters.clear()

    def _make_ready(self, entry: Entry) -> None:
        entry.move(Phase.READY)
        entry.awaited.clear()
        self._queue.add(entry)

    def _admit(self) -> list[Instruction]:
        instructions: list[Instruction] = []
        while self._queue and (chosen := self._queue.pop()):
            entry, slot = chosen
            entry.move(Phase.RUNNING)
            if slot is not None:
                self._capacity.take(entry, slot)
            instructions.append((Resume if entry.started else Launch)(entry.number, slot))
            if not entry.started:
                bisect.insort(self._threads, entry.rank)
            entry.started = True
        return instructions

    def _has_thread(self, entry: Entry) -> bool:
        if entry.started or entry.is_item or entry.number == next(iter(self._entries)):
            return True
        is_held_back = entry.keeps_thread_waiting and self._threads_before(entry) >= MOST_FOR_WAITING
        return len(self._threads) < MOST_THREADS and not is_held_back

    def _threads_before(self, entry: Entry) -> int:
        return bisect.bisect_left(self._threads, entry.rank)

    def _give_up_thread(self, entry: Entry) -> None:
        if entry.started:
            del self._threads[self._threads_before(entry)]
            entry.started = False
