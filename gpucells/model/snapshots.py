"""Immutable pictures of tasks. They hold text and numbers, never the user's objects."""

from __future__ import annotations

import enum
from dataclasses import dataclass

_MOST_NAMES = 4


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


class Through(enum.StrEnum):
    """How a variable keeps memory alive that is no part of its value."""

    GRAPH = "autograd graph"
    CLOSURE = "closure"
    TRACEBACK = "traceback"
    GLOBALS = "globals"


@dataclass(frozen=True, slots=True)
class Holding:
    """The GPU memory behind one variable. Storage that variables share counts for the first."""

    name: str  # or a few words, for a holder that is no variable
    device: str
    nbytes: int
    aliases: tuple[str, ...] = ()  # other names of the very same object
    shared_with: tuple[str, ...] = ()  # other objects that hold some of this memory too
    through: Through | None = None

    def holder(self, quote: str = "", briefly: bool = False) -> str:
        def quoted(names: tuple[str, ...]) -> list[str]:
            shown = [name if " " in name else f"{quote}{name}{quote}" for name in names[:_MOST_NAMES]]
            return shown + ["…"] * (len(names) > _MOST_NAMES)

        text = " = ".join(quoted((self.name,) if briefly else (self.name, *self.aliases)))
        if self.through:
            text = f"the {self.through} of {text}"
        if self.shared_with and not briefly:
            text += f" (shared with {', '.join(quoted(self.shared_with))})"
        return text


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """One run of a task. Times are seconds since the epoch, and None until they have come."""

    name: str
    state: State
    device: str  # several are joined by ", ". It is "any" until one has been chosen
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
