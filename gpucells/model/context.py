"""The task on whose behalf the current thread is running."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpucells.model import forks

Place = tuple[int, int]  # of a cell among all
SIDE_STREAM = "gpucells_side"  # the lease, on the streams that stand in for those of torch's pool


class CellOutput(Protocol):
    """The cell that a task came from."""

    def show_result(self, value: object) -> None: ...

    def keep_result(self, value: object) -> None:
        """As `Out[n]`, without showing it."""

    def relay(self, kind: str, content: dict[str, Any]) -> None:
        """On the task's thread: show what was formatted elsewhere, given as in Jupyter's messages."""

    def show_error(self, error: BaseException) -> None:
        """The traceback is still on the error, and must not be kept."""

    def flush(self) -> None: ...

    @property
    def is_rich(self) -> bool:
        """Whether it takes more than text."""

    def record(self) -> None: ...

    def recorded(self) -> list[tuple[str, dict[str, Any]]] | None:
        """What it has shown since `record`, for `relay`, or None if that was too much. It stops recording."""

    def part(self) -> CellOutput:
        """The output of one item of a map, which is kept back until it is released."""

    def release(self) -> None: ...


class Progress(Protocol):
    def save(self, value: object) -> None: ...

    def load(self, default: object) -> Any: ...


@dataclass(slots=True)
class AccessLog:
    """What a task has been seen to use. A file comes with its stamp from before that."""

    read: dict[str, object] = field(default_factory=dict)
    written: dict[str, object] = field(default_factory=dict)
    listed: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)  # loaded in its workers
    asked: dict[str, str | None] = field(default_factory=dict)  # first answers, or None if a library asked

    def absorb(self, later: AccessLog) -> None:
        for ours, theirs in ((self.read, later.read), (self.written, later.written)):
            for path, stamp in theirs.items():
                ours.setdefault(path, stamp)
        self.asked |= {label: then for label, then in later.asked.items() if self.asked.get(label) is None}
        self.listed |= later.listed
        self.packages |= later.packages


@dataclass(slots=True)
class CellStreams:
    side: set[tuple[int, int, int]] = field(default_factory=set)  # torch's ids of those its code switched to
    ahead: list[Any] = field(default_factory=list)  # fences that its work is queued behind
    rings: dict[tuple[int, int], Any] = field(default_factory=dict)  # its own, by device and priority
    for_captures: dict[int, Any] = field(default_factory=dict)  # by device


@dataclass(eq=False, slots=True)
class TaskContext:
    """What patched libraries need to know about a task."""

    number: int  # in the order of submission
    output: CellOutput
    foreground: bool
    # Prepare any thread to work for the task: its stream, for one.
    thread_setups: list[Callable[[], contextlib.AbstractContextManager[object]]] = field(default_factory=list)
    figures: OrderedDict[int, Any] = field(default_factory=OrderedDict)
    device: str | None = None  # once it has been placed
    meter: Any = None  # of its memory, while other cells may run beside it
    streams: CellStreams = field(default_factory=CellStreams)
    generators: Any = None
    compiled_objects: Any = None  # the streams and events of its latest compiled call
    checkpoint: Callable[[], Progress] | None = None
    access_log: AccessLog | None = None
    on_open: Callable[[str, bool], None] | None = None  # told each file that it uses, and if to write
    shares_model: bool = False  # so it must not share autocast's casts of it
    has_several_gpus: bool = False
    ended: bool = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with contextlib.ExitStack() as stack:
                for setup in self.thread_setups:
                    stack.enter_context(setup())
                yield
        finally:
            _current.reset(token)

    def end(self) -> None:
        """Threads that the task started may live on, and must keep nothing of it."""
        self.ended = True
        self.thread_setups = []
        self.figures, self.streams = OrderedDict(), CellStreams()
        self.compiled_objects = None
        self.meter = self.generators = self.checkpoint = self.access_log = self.on_open = None


_current: ContextVar[TaskContext | None] = ContextVar("gpucells_task", default=None)


def current_task() -> TaskContext | None:
    task = _current.get()
    return None if task is None or task.ended else task


def background_task() -> TaskContext | None:
    """Not in a forked child, where the task's thread is the main one."""
    task = current_task()
    return None if task is None or task.foreground or forks.in_child() else task


# Also once it has ended: a thread that it left behind still prints to its cell.
originating_task: Callable[[], TaskContext | None] = _current.get


@contextlib.contextmanager
def on_behalf_of(task: TaskContext | None) -> Iterator[None]:
    token = _current.set(task)
    try:
        yield
    finally:
        _current.reset(token)
