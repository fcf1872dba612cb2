"""What the scheduler is told, and what it answers. Tasks are numbered in the order of submission."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True, slots=True)
class Submitted:
    task: int
    share: Fraction
    after_body: frozenset[int] = frozenset()  # start once the Python of all these has ended
    after_device: frozenset[int] = frozenset()  # and all these have left the device


@dataclass(frozen=True, slots=True)
class Blocked:
    """A running task cannot go on until the body of one of these earlier tasks has ended."""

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


Event = Submitted | Blocked | Nudged | CancelRequested | BodyExited | Drained


@dataclass(frozen=True, slots=True)
class Launch:
    task: int


@dataclass(frozen=True, slots=True)
class Resume:
    task: int


@dataclass(frozen=True, slots=True)
class AskToStop:
    task: int


@dataclass(frozen=True, slots=True)
class Discard:
    """The task never started, and the scheduler has forgotten it."""

    task: int


Instruction = Launch | Resume | AskToStop | Discard
