"""The runtime's record of one run of a task."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from gpucells.adapters.ambient import Ambient
from gpucells.adapters.cuda import Fence
from gpucells.analysis.program import Program
from gpucells.execution.compiler import Compiler
from gpucells.execution.interrupter import Interrupter
from gpucells.execution.namespace import Namespace
from gpucells.model.context import Surroundings
from gpucells.model.snapshots import State
from gpucells.model.spec import TaskSpec
from gpucells.runtime.cells import Cell, Obstacle
from gpucells.runtime.failures import Failure


@dataclass(slots=True)
class Wait:
    what: str
    hint: str = ""
    line: int | None = None  # None before the task starts
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None


@dataclass(frozen=True, slots=True)
class Ending:
    """How a task ends, if not well."""

    state: State
    error: BaseException
    failure: Failure


class Life(Protocol):
    def block_on(self, obstacles: list[Obstacle]) -> bool: ...


@dataclass(eq=False, slots=True)
class Body:
    """All that a task needs only until it has finished."""

    program: Program
    compiler: Compiler
    surroundings: Surroundings
    ambient: Ambient
    after: tuple[Task, ...]
    submit_fence: Fence | None
    life: Life | None = None
    namespace: Namespace | None = None
    interrupter: Interrupter = field(default_factory=Interrupter)
    go: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    step: int = 0  # the statement that it is at
    revision: int = 0  # of the trace that its earlier statements waited by
    published: set[str] = field(default_factory=set)  # names that it may have bound in the real namespace
    concluded: bool = False  # too late to stop it
    fenced: set[int] = field(default_factory=set)  # tasks that its stream already waits for
    ending: Ending | None = None
    on_exit: list[Callable[[], None]] = field(default_factory=list)
    watchers: list[threading.Event] = field(default_factory=list)  # plain cells, woken when it exits


@dataclass(eq=False, slots=True)
class Task:
    spec: TaskSpec
    cell: Cell
    body: Body | None
    device_index: int | None  # None on the CPU
    foreground: bool  # it runs on the notebook's own thread
    state: State = State.QUEUED
    failure: Failure | None = None
    error: str | None = None
    rerun_at: int | None = None
    waits: list[Wait] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    submitted_at: float = field(default_factory=time.time)
    started_at: float | None = None
    ended_at: float | None = None
    finished: threading.Event = field(default_factory=threading.Event)

    @property
    def number(self) -> int:
        return self.cell.number

    @property
    def current_wait(self) -> Wait | None:
        return self.waits[-1] if self.waits and self.waits[-1].ended is None else None

    def begin_wait(self, what: str, hint: str = "", line: int | None = None) -> None:
        self.end_wait()
        last = self.waits[-1] if self.waits else None
        if last and (last.what, last.line) == (what, line):
            last.ended = None  # woken to look again, and still in the way
        else:
            self.waits.append(Wait(what, hint, line))

    def end_wait(self) -> None:
        if wait := self.current_wait:
            wait.ended = time.monotonic()
