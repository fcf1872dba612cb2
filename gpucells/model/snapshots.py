"""Immutable pictures of tasks. They hold text and numbers, never the user's objects."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class State(enum.StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    STOPPING = "stopping"
    DONE = "done"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def finished(self) -> bool:
        return self not in (State.QUEUED, State.RUNNING, State.STOPPING)


@dataclass(frozen=True, slots=True)
class Transfer:
    """The bytes of one variable that were copied from one place to another."""

    name: str
    nbytes: int
    route: str  # peer, host, network, or device for a copy within one GPU
    source: str
    target: str
    at: float


@dataclass(frozen=True, slots=True)
class Holding:
    """The GPU memory behind one variable. Storage that variables share counts for the first."""

    name: str
    device: str
    nbytes: int
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """One run of a task. Times are seconds since the epoch, and None until they have come."""

    name: str
    state: State
    device: str
    why: str
    waiting_for: str | None
    hint: str | None  # what would lift the present wait
    error: str | None
    attempts: int
    cached: bool  # its results came from the store
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    peak_bytes: int | None  # None where it cannot be measured, as on the CPU
    transfers: tuple[Transfer, ...]
    progress: tuple[int, int | None] | None  # of a map or scatter: items done, and of how many
