"""Decide which tasks run.

    WAITING -> READY -> RUNNING -> DRAINING -> forgotten
                 ^         |
                 +---- BLOCKED

A task waits only for earlier ones, and holds no share while it does. So the earliest task can always
run once the running ones have ended, and there is no deadlock. Ready tasks are served in order. One
that fits may pass one that does not, but no task is passed more than `PATIENCE` times.
"""

from __future__ import annotations

import bisect
import enum
from dataclasses import dataclass, field
from fractions import Fraction

from gpucells.scheduler.messages import (
    AskToStop,
    Blocked,
    BodyExited,
    CancelRequested,
    Discard,
    Drained,
    Event,
    Instruction,
    Launch,
    Nudged,
    Resume,
    Submitted,
)

PATIENCE = 16
MOST_THREADS = 512  # a blocked task keeps its thread


class Phase(enum.Enum):
    WAITING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    BLOCKED = enum.auto()
    DRAINING = enum.auto()


_MOVES = {
    Phase.WAITING: {Phase.READY},
    Phase.READY: {Phase.RUNNING},
    Phase.RUNNING: {Phase.BLOCKED, Phase.DRAINING},
    Phase.BLOCKED: {Phase.READY, Phase.RUNNING},
    Phase.DRAINING: set(),
}


@dataclass(eq=False, slots=True)
class _Entry:
    number: int
    share: Fraction
    phase: Phase = Phase.WAITING
    started: bool = False
    holds_share: bool = False
    passed: int = 0
    awaited: set[int] = field(default_factory=set)
    awaiting_body: list[_Entry] = field(default_factory=list)
    awaiting_device: list[_Entry] = field(default_factory=list)


class Scheduler:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._ready: list[_Entry] = []
        self._arrivals: list[_Entry] = []
        self._free = Fraction(1)
        self._threads = 0

    def handle(self, event: Event) -> list[Instruction]:
        instructions: list[Instruction] = []
        if isinstance(event, Submitted):
            self._on_submitted(event)
        elif entry := self._entries.get(event.task):  # a cancel can arrive after the task has ended
            match event:
                case Blocked():
                    self._on_blocked(entry, event.on)
                case Nudged():
                    blocked = [each for each in entry.awaiting_body if each.phase is Phase.BLOCKED]
                    entry.awaiting_body = [
                        each for each in entry.awaiting_body if each.phase is Phase.WAITING
                    ]
                    self._release(entry, blocked)
                case CancelRequested():
                    instructions = self._on_cancel(entry)
                case BodyExited():
                    self._move(entry, Phase.DRAINING)
                    self._release(entry, entry.awaiting_body)
                case Drained():
                    self._forget(entry)
        return instructions + self._admit() if self._ready else instructions

    def phase(self, task: int) -> Phase | None:
        entry = self._entries.get(task)
        return entry.phase if entry else None

    def newly_queued(self) -> list[int]:
        """Tasks that have come to wait for nothing but room since this was last asked."""
        arrivals, self._arrivals = self._arrivals, []
        return [entry.number for entry in arrivals if self.phase(entry.number) is Phase.READY]

    def _move(self, entry: _Entry, phase: Phase) -> None:
        if phase not in _MOVES[entry.phase]:
            raise RuntimeError(f"task {entry.number} cannot go from {entry.phase.name} to {phase.name}")
        entry.phase = phase

    def _on_submitted(self, event: Submitted) -> None:
        entry = _Entry(event.task, event.share)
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

    def _on_blocked(self, entry: _Entry, on: frozenset[int]) -> None:
        if not on or max(on) >= entry.number:
            raise RuntimeError(f"task {entry.number} can only wait for earlier tasks")
        self._move(entry, Phase.BLOCKED)
        self._yield_share(entry)
        blockers = [self._entries.get(number) for number in on]
        if any(blocker is None or blocker.phase is Phase.DRAINING for blocker in blockers):
            return self._make_ready(entry)
        entry.awaited = set(on)
        for blocker in filter(None, blockers):
            blocker.awaiting_body.append(entry)
        return None

    def _on_cancel(self, entry: _Entry) -> list[Instruction]:
        if entry.phase is Phase.DRAINING:
            return []  # queued kernels cannot be recalled
        if entry.phase is Phase.READY:
            self._ready.remove(entry)
        if not entry.started:
            self._forget(entry)
            return [Discard(entry.number)]
        if entry.phase is Phase.RUNNING:
            return [AskToStop(entry.number)]
        # It only has to unwind, which must not wait for room.
        self._move(entry, Phase.RUNNING)
        entry.awaited.clear()
        return [AskToStop(entry.number), Resume(entry.number)]

    def _forget(self, entry: _Entry) -> None:
        del self._entries[entry.number]
        entry.awaited.clear()
        self._threads -= entry.started
        self._yield_share(entry)
        self._release(entry, entry.awaiting_body)
        self._release(entry, entry.awaiting_device)

    def _release(self, entry: _Entry, waiters: list[_Entry]) -> None:
        for waiter in waiters:
            if entry.number in waiter.awaited:
                waiter.awaited.remove(entry.number)
                if waiter.phase is Phase.BLOCKED or not waiter.awaited:
                    self._make_ready(waiter)
        waiters.clear()

    def _yield_share(self, entry: _Entry) -> None:
        if entry.holds_share:
            entry.holds_share = False
            self._free += entry.share

    def _make_ready(self, entry: _Entry) -> None:
        self._move(entry, Phase.READY)
        entry.awaited.clear()
        entry.passed = 0
        self._arrivals.append(entry)
        bisect.insort(self._ready, entry, key=lambda each: each.number)

    def _admit(self) -> list[Instruction]:
        instructions: list[Instruction] = []
        left: list[_Entry] = []
        for position, entry in enumerate(self._ready):
            if not self._has_thread(entry):
                continue
            if entry.share > self._free:
                left.append(entry)
                if entry.passed >= PATIENCE or position > PATIENCE + len(instructions):
                    break
                continue
            if any(other.passed >= PATIENCE for other in left):
                break
            for other in left:
                other.passed += 1
            instructions.append(self._start(entry))
        if instructions:
            self._ready = [entry for entry in self._ready if entry.phase is Phase.READY]
        return instructions

    def _has_thread(self, entry: _Entry) -> bool:
        return entry.started or self._threads < MOST_THREADS or entry.number == next(iter(self._entries))

    def _start(self, entry: _Entry) -> Instruction:
        self._move(entry, Phase.RUNNING)
        entry.holds_share = True
        self._free -= entry.share
        if entry.started:
            return Resume(entry.number)
        entry.started = True
        self._threads += 1
        return Launch(entry.number)
