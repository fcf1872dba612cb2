"""The scheduler's record of one task, and the moves that it may make.

WAITING -> READY <-> RUNNING -> DRAINING -> forgotten
             ^          |
             +----- BLOCKED
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from gpucells.scheduler.messages import Demand, Slot


class Phase(enum.Enum):
    WAITING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    BLOCKED = enum.auto()
    DRAINING = enum.auto()


_MOVES = {
    Phase.WAITING: {Phase.READY},
    Phase.READY: {Phase.RUNNING},
    Phase.RUNNING: {Phase.READY, Phase.BLOCKED, Phase.DRAINING},
    Phase.BLOCKED: {Phase.READY, Phase.RUNNING},
    Phase.DRAINING: set(),
}


@dataclass(eq=False, slots=True)
class Entry:
    number: int
    rank: tuple[int, int]  # its place in the order of cells
    demand: Demand | None
    may_block: bool
    expects: tuple[Slot, ...] = ()
    phase: Phase = Phase.WAITING
    slot: Slot | None = None
    started: bool = False  # it has a thread
    keeps_thread_waiting: bool = False  # so it starts only while threads are plentiful
    holds_share: bool = False
    passed: int = 0
    awaited: set[int] = field(default_factory=set)
    awaiting_body: list[Entry] = field(default_factory=list)
    awaiting_device: list[Entry] = field(default_factory=list)
    blocking: list[Entry] = field(default_factory=list)  # those that wait for it part-way

    @property
    def slots(self) -> tuple[Slot, ...]:
        """Where it may run."""
        return (self.slot,) if self.slot else self.demand.slots if self.demand else ()

    @property
    def is_item(self) -> bool:
        return self.rank[0] != self.number

    def move(self, phase: Phase) -> None:
        if phase not in _MOVES[self.phase]:
            raise RuntimeError(f"task {self.number} cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase
