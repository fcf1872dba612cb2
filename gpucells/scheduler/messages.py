"""What the scheduler is told, and what it answers. Tasks are numbered in the order of submission."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True, slots=True)
class Slot:
    """One place where a task could run, and what it would keep there from its start to its end."""

    devices: tuple[str, ...]
    memory: int = 0  # bytes, on each
    sms: Fraction = Fraction(0)  # the part of the device's multiprocessors
    cost: int = 0  # of the slots that fit, the cheapest is taken, and then the least busy


@dataclass(frozen=True, slots=True)
class Demand:
    share: Fraction  # of each device of the slot, held only while the task runs
    slots: tuple[Slot, ...]
    priority: int = 0


@dataclass(frozen=True, slots=True)
class Submitted:
    task: int
    demand: Demand | None  # None for a task that asks later, or only looks after its items
    after_body: frozenset[int] = frozenset()  # start once the Python of all these has ended
    after_device: frozenset[int] = frozenset()  # and all these have left the device
    may_block: bool = False  # a later statement needs an earlier task
    parent: int | None = None  # an item of a map takes that task's place in the order
    expects: tuple[Slot, ...] = ()  # with no demand: the slots that it or its items may ask for


@dataclass(frozen=True, slots=True)
class Requested:
    """A running task gives up what it holds, and queues for this instead."""

    task: int
    demand: Demand


@dataclass(frozen=True, slots=True)
class Measured:
    available: Mapping[str, int]  # by device: bytes that are free or can be given back
    spent: Mapping[int, int]  # by task


@dataclass(frozen=True, slots=True)
class Limited:
    most_parallel: int | None


@dataclass(frozen=True, slots=True)
class Blocked:
    """A running task cannot go on until the body of one of these earlier tasks has ended."""

    task: int
    on: frozenset[int]


@dataclass(frozen=True, slots=True)
class Deferred:
    """A task that was launched gives back its thread and its slot, having done nothing.

    It is launched again once the body of one of these has ended, or with none, once threads are plentiful.
    """

    task: int
    on: frozenset[int]


@dataclass(frozen=True, slots=True)
class Nudged:
    """This task has done something that those blocked on it may have been waiting for."""

    task: int


@dataclass(frozen=True, slots=True)
class CancelRequested:
    task: int


@dataclass(frozen=True, slots=True)
class BodyExited:
    task: int


@dataclass(frozen=True, slots=True)
class Drained:
    """The device has finished the task's work."""

    task: int


Event = (
    Submitted
    | Requested
    | Measured
    | Limited
    | Blocked
    | Deferred
    | Nudged
    | CancelRequested
    | BodyExited
    | Drained
)


@dataclass(frozen=True, slots=True)
class Launch:
    task: int
    slot: Slot | None = None


@dataclass(frozen=True, slots=True)
class Resume:
    task: int
    slot: Slot | None = None


@dataclass(frozen=True, slots=True)
class AskToStop:
    task: int


@dataclass(frozen=True, slots=True)
class Discard:
    """The task never started, and the scheduler has forgotten it."""

    task: int


Instruction = Launch | Resume | AskToStop | Discard
