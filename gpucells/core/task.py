"""The core's record of one run of a task."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gpucells.analysis.program import Program
from gpucells.core.cells import Cell
from gpucells.core.failures import Failure
from gpucells.core.usage import Stopwatch, Usage
from gpucells.cuda.context import Fence
from gpucells.cuda.memory.meters import Meter
from gpucells.cuda.streams import Stream
from gpucells.execute.compiler import Compiler
from gpucells.execute.frames import Scope
from gpucells.execute.interrupter import Interrupter
from gpucells.execute.namespace import Namespace
from gpucells.execute.postmortem import PostMortem
from gpucells.isolation.thread_settings import ThreadSettings
from gpucells.model.claims import Conflict
from gpucells.model.context import TaskContext
from gpucells.model.devices import needs_worker
from gpucells.model.errors import describe
from gpucells.model.overview import MOST_NEEDS, MOST_SUBJECTS
from gpucells.model.snapshots import State, Transfer
from gpucells.model.spec import ANY, WORKER_BACKENDS, TaskSpec
from gpucells.scheduler.messages import Demand, Slot

MOST_TRANSFERS = 1_000  # for each task; later ones are added to a like one


@dataclass(slots=True)
class Wait:
    what: str
    hint: str = ""
    line: int | None = None  # None before the task starts
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None
    at: float = field(default_factory=time.time)  # `began`, by the wall clock
    is_for_room: bool = False
    held_by: str = ""  # the tasks that had that room when it began


@dataclass(frozen=True, slots=True)
class Blocker:
    """One conflict with an earlier task, whether or not it came to a wait."""

    cell: Cell
    conflict: Conflict
    line: int | None  # of the first statement that it holds up; None before the task starts
    hint: str
    is_lifted_in_worker: bool


@dataclass(slots=True)
class Ending:
    """How a task ends, if not well."""

    state: State
    error: BaseException
    failure: Failure
    postmortem: PostMortem | None = None


@dataclass(eq=False, slots=True)
class Body:
    """All that a task needs only until it has finished."""

    # Fixed at submit.
    source: Program  # the cell as it was written
    program: Program  # what runs, which differs for a map or scatter and for its items
    compiler: Compiler
    context: TaskContext
    thread_settings: ThreadSettings
    submit_fence: Fence | None
    after: tuple[Task, ...] = ()
    from_host: frozenset[str] = frozenset()  # inputs that follow it to its GPU even from the host
    interrupter: Interrupter = field(default_factory=Interrupter)
    go: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    # Changed by the core, under its lock.
    ending: Ending | None = None
    final: bool = False  # no retry may follow
    concluded: bool = False  # too late to stop it
    items: dict[int, Task] = field(default_factory=dict)  # those that are unfinished
    published: set[str] = field(default_factory=set)  # names that it may have bound in the real namespace
    watchers: list[threading.Event] = field(default_factory=list)  # woken when its Python ends

    # Features add to these, and the core calls them under its lock.
    on_exit: list[Callable[[], object]] = field(default_factory=list)
    on_finish: list[Callable[[], object]] = field(default_factory=list)

    # Changed by the task's own thread.
    waits: object = None  # see `TaskWaiter.of`
    step: int = -1  # the statement that it is at
    namespace: Namespace | None = None
    streams: list[Stream] = field(default_factory=list)
    meter: Meter | None = None
    held: list[object] = field(default_factory=list)  # until it has left the device
    clock: Stopwatch = field(default_factory=Stopwatch)  # of the present attempt
    peek: Callable[[str, Scope], object] | None = None  # while it runs in a worker: a copy of a variable


@dataclass(eq=False, slots=True)
class Task:
    """One run. It is remembered after its end, without its body."""

    # Fixed at submit, but for the demand of a retry.
    spec: TaskSpec
    cell: Cell
    body: Body | None
    demand: Demand  # of a map or scatter: that of each item
    default_gpu: int | None  # the notebook's at submit, if there is one
    foreground: bool  # it runs on the notebook's own thread
    cell_id: str | None = None
    submitted_at: float = field(default_factory=time.time)

    # Changed by the core, under its lock.
    state: State = State.QUEUED
    slot: Slot | None = None
    attempts: int = 0
    started_at: float | None = None
    ended_at: float | None = None
    failure: Failure | None = None
    error: str | None = None
    rerun_at: int | None = None
    upstream: dict[int, list[str]] = field(default_factory=dict)  # what it takes from each earlier run
    waits: list[Wait] = field(default_factory=list)
    blockers: dict[object, Blocker] = field(default_factory=dict)  # see `blockers.py`
    has_more_blockers: bool = False  # or may have, beyond those that were looked for
    could_use_worker: bool = False  # as found at its end
    finished: threading.Event = field(default_factory=threading.Event)

    # Only shown, and added to by whatever works for the task.
    usage: Usage = field(default_factory=Usage)
    notes: list[str] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    cached: bool = False
    progress: tuple[int, int | None] | None = None
    item_waits: list[tuple[str, Wait]] = field(default_factory=list)  # the first few

    @property
    def number(self) -> int:
        return self.cell.number

    @property
    def device(self) -> str:
        """Where it runs, or will. With several GPUs, the first."""
        if self.slot is None and len(self.demand.slots) > 1:
            return ANY
        return (self.slot or self.demand.slots[0]).devices[0]

    @property
    def devices(self) -> list[str]:
        """All that it or its items have been given. Before that, those it will get, or else ANY."""
        parts = (self, *self.body.items.values()) if self.body else (self,)
        given = {
            *self.usage.devices,
            *(device for each in parts if each.slot for device in each.slot.devices),
        }
        slots = self.demand.slots
        if not given and (self.spec.scatter or len(slots) == 1):
            given = {device for slot in slots for device in slot.devices}
        return sorted(given, key=lambda device: (len(device), device)) or [ANY]

    @property
    def chooses_later(self) -> bool:
        """Whether it asks for a slot only once it has seen its inputs, or leaves that to its items."""
        return self.spec.fans_out or len(self.demand.slots) > 1

    @property
    def in_worker(self) -> bool:
        """Of a task that has its slot."""
        if self.foreground or self.spec.fans_out:
            return False
        return self.spec.backend in WORKER_BACKENDS or needs_worker(self.device)

    def begin(self) -> None:
        """An attempt has cleared the way for its first statement."""
        self.cell.started, self.state = True, State.RUNNING
        self.started_at = self.started_at or time.time()
        self.attempts += 1

    def let_go(self) -> None:
        """Threads and callbacks may still have the body, and must keep nothing alive through it."""
        if body := self.body:
            body.context.end()
            for emptied in (body.held, body.on_exit, body.on_finish):
                emptied.clear()
            body.ending = body.waits = body.namespace = self.body = None
        self.cell.let_go()

    def failing(self, error: BaseException) -> Ending:
        """For an error that comes from no line of its cell."""
        return Ending(State.FAILED, error, Failure(self.spec.name, f"failed ({describe(error)})"))

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    def add_need(self, run: int, subject: str) -> None:
        if run in self.upstream or len(self.upstream) < MOST_NEEDS:
            subjects = self.upstream.setdefault(run, [])
            if subject not in subjects and len(subjects) < MOST_SUBJECTS:
                subjects.append(subject)

    def add_transfer(self, new: Transfer) -> None:
        kind = new.name, new.source, new.target
        for at in range(len(self.transfers) - 1, MOST_TRANSFERS - 1, -1):
            if ((old := self.transfers[at]).name, old.source, old.target) == kind:
                self.transfers[at] = dataclasses.replace(old, nbytes=old.nbytes + new.nbytes)
                return
        self.transfers.append(new)

    @property
    def current_wait(self) -> Wait | None:
        return self.waits[-1] if self.waits and self.waits[-1].ended is None else None

    def begin_wait(self, what: str, hint: str = "", line: int | None = None, for_room: bool = False) -> None:
        self.end_wait()
        last = self.waits[-1] if self.waits else None
        if last and (last.what, last.line) == (what, line):
            last.ended = None  # woken to look again, and still in the way
        else:
            self.waits.append(Wait(what, hint, line, is_for_room=for_room))

    def end_wait(self) -> None:
        if wait := self.current_wait:
            wait.ended = time.monotonic()
