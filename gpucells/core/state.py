"""The state that all threads share, and the one door through which the scheduler is told things.

Only this package takes the two locks. `lock` guards the tables, and is never held around analysis or the
user's code. `_tracing` is taken before it, around analysis, and keeps tasks from publishing meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeVar

from gpucells.analysis.interpreter.world import Notebook, Trace
from gpucells.core import reasons
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.dependencies import Dependencies
from gpucells.core.history import History
from gpucells.core.hooks import Backend, Feature
from gpucells.core.lineage import Lineage
from gpucells.core.placement import Placement
from gpucells.core.postmortems import PostMortems
from gpucells.core.task import Body, Ending, Task
from gpucells.core.traces import Traces
from gpucells.cuda.context import Cuda
from gpucells.cuda.devices.inventory import Inventory
from gpucells.cuda.memory.budget import Budget
from gpucells.execute.namespace import store
from gpucells.execute.thread_pool import ThreadPool
from gpucells.isolation.autocast import SharedCache
from gpucells.isolation.children import Children
from gpucells.isolation.figures import Figures
from gpucells.isolation.signals import Signals
from gpucells.model import forks
from gpucells.model.context import Place, current_task
from gpucells.model.errors import Interruption
from gpucells.model.faults import internal_error, survive
from gpucells.model.overview import MOST_FINISHED
from gpucells.model.snapshots import State
from gpucells.patching.patches import Patches
from gpucells.scheduler.capacity import Shortage
from gpucells.scheduler.machine import Scheduler
from gpucells.scheduler.messages import (
    AskToStop,
    CancelRequested,
    Deferred,
    Discard,
    Event,
    Instruction,
    Launch,
    Nudged,
    Requested,
    Resume,
    Submitted,
)

T = TypeVar("T")
# Sleeps in the foreground until the event is set, meanwhile saying what for and what would lift the wait.
Notice = Callable[[threading.Event, str, str], object]


class Core:
    def __init__(
        self,
        notebook: Notebook,
        patches: Patches,
        run: Callable[[Core, Task], None],
        discard: Callable[[Core, Task], None],
    ) -> None:
        """`run` and `discard` are those of `lifecycle.py`, which imports this module."""
        self.lock = forks.rlock()
        self._tracing = forks.rlock()
        self._run, self._discard = run, discard

        self.features: list[Feature] = []
        self.backend = Backend()
        self.observers: list[Callable[[], object]] = []  # called under the lock at every change
        self.notice: Notice = lambda event, what, hint: event.wait()
        self.monitor: Callable[[], object] = lambda: None
        self.own_cuda_state: Callable[[bool], Callable[[Callable[[], Any]], Any]] = lambda _: operator.call

        self.notebook = notebook
        self.namespace = notebook.namespace
        self.patches = patches
        self.cuda = Cuda(patches)
        self.is_adapted_to_gpu = False
        self.figures = Figures(patches)
        self.inventory = Inventory()
        self.placement = Placement(self.cuda, self.inventory, lambda spec: self.backend.devices(spec))
        self.budget = Budget(self.cuda, self.inventory, patches)
        self.pool = ThreadPool(self.idle)  # for tasks, each of whose threads comes to have a stream
        self.helpers = ThreadPool(self.idle)
        self.autocast = SharedCache()
        self.children = Children(self.shielded)
        self.signals = Signals(self._raise_in)
        for each in (self.pool, self.helpers, self.inventory):
            patches.on_undo(each.close)

        # The rest changes only under the lock.
        self.dependencies = Dependencies(notebook, self.cuda)
        self.traces = Traces(self.dependencies, notebook, self.lock, self.figures, self.features, self.nudge)
        self.postmortems = PostMortems(notebook.namespace)
        self.lineage = Lineage(self.dependencies)
        self.history = History(self.dependencies.failed_runs, self.placement.forget)
        self.scheduler = Scheduler()
        self.unfinished: dict[int, Task] = {}
        self.live: dict[int, Task] = {}  # the unfinished tasks and their items
        self.placed: dict[int, Task] = {}  # those of them that have a slot
        self.finished: deque[Task] = deque(maxlen=MOST_FINISHED)  # the latest, without items
        self.thread_rows: set[str] = set()  # the rows of the timeline that tasks without a stream are on
        self.plain_cells: dict[int, Cell] = {}  # those that are running
        self._abandoned: deque[Task] = deque()  # those that could not be started, and are being ended

    # For anyone. These take what locks they need.

    def atomically(self, step: Callable[[], T], traced: Cell | None = None) -> T:
        """Take a quick step while no task changes, with the claims of `traced` and all before it current."""
        with self.lock if traced is None else self.locked_and_traced(traced):
            return step()

    def without_analysis(self) -> contextlib.AbstractContextManager[object]:
        """Meanwhile no cell is traced, and no task publishes. Not under the lock."""
        return self._tracing

    def unfinished_tasks(self) -> list[Task]:
        with self.lock:
            return list(self.unfinished.values())

    def earlier(self, cell: Cell) -> list[Cell]:
        with self.lock:
            return self.dependencies.earlier(cell)

    def needs(self, cell: Cell) -> Trace:
        with self.locked_and_traced(cell):
            assert cell.needs is not None
            return cell.needs

    def retrace(self, is_affected: Callable[[Cell], object]) -> None:
        """Code has changed, so trace these tasks again."""
        with self.lock:
            self.dependencies.edits += 1
            for task in self.unfinished_tasks():
                if is_affected(task.cell):
                    task.cell.invalidate()
                    self.nudge(task.number)

    def bind(self, task: Task, values: dict[str, Any], private: Container[str] = ()) -> None:
        """Give a task variables that were computed elsewhere, as if its code had set them."""
        assert task.body is not None and task.body.namespace is not None
        namespace = task.body.namespace
        with self._tracing:
            for name, value in values.items():
                if name in namespace.shared and name not in private:
                    store(self.namespace, name, value)
                else:
                    namespace.bind(name, value)

    def stop(self, task: Task, ending: Ending, final: bool = True) -> None:
        with self.lock:
            body = task.body
            if body is None or body.concluded:
                return
            body.final |= final
            body.ending = body.ending or ending
            task.cell.stopping = body.final or task.attempts > task.spec.retries
            task.state = State.STOPPING
            self.tell(CancelRequested(task.number))
            for item in reversed(list(body.items.values())):
                self.stop(item, ending)

    def end_with_item(self, task: Task, item: Task, ending: Ending) -> None:
        """The other items are stopped. The task itself is not interrupted, so it can keep their results."""
        assert task.body is not None
        with self.lock:
            task.body.ending, task.cell.stopping, task.state = ending, True, State.STOPPING
            for other in reversed(list(task.body.items.values())):
                if other is not item:
                    self.stop(other, Ending(State.CANCELLED, Interruption(), ending.failure))

    def revise_ending(self, task: Task, revise: Callable[[Ending | None], Ending | None]) -> None:
        assert task.body is not None
        with self.lock:
            task.body.ending = revise(task.body.ending)

    def nudge(self, number: int) -> None:
        """Have the cells that wait for this task look again."""
        with self.lock:
            if (task := self.live.get(number)) and task.body:
                watchers, task.body.watchers = task.body.watchers, []
                for watcher in watchers:
                    watcher.set()
                self.tell(Nudged(number))

    def caller(self) -> Task | None:
        """The task that this thread works for."""
        context = current_task()
        return self.live.get(context.number) if context else None

    def place(self) -> Place:
        """Of the cell that this thread works for, among all. A plain cell follows every task."""
        task = self.caller()
        return (task.cell.order, task.number) if task else (self.dependencies.newest, sys.maxsize)

    def shielded(self, work: Callable[[], T]) -> T:
        """For calls that a task's code makes: its own cancellation must not land inside them."""
        body = task.body if (task := self.caller()) else None
        return body.interrupter.shielded(work) if body else work()

    def is_locked_here(self) -> bool:
        return bool(self.lock._is_owned() or self._tracing._is_owned())  # type: ignore[attr-defined]

    def idle(self) -> None:
        for feature in self.features:
            feature.idle()

    def ends_of(self, obstacles: list[Obstacle]) -> list[threading.Event]:
        """Events that are set once these tasks have left the device."""
        return [task.finished for each in obstacles if (task := self.live.get(each.cell.number))]

    def _raise_in(self, number: int, error: BaseException) -> None:
        with self.lock:
            if (task := self.live.get(number)) and task.body and not task.body.ending:
                task.body.interrupter.throw(error)

    # For this package, without the lock.

    @contextlib.contextmanager
    def locked_and_traced(
        self, cell: Cell | None, analyse: Callable[[], object] | None = None
    ) -> Iterator[None]:
        """Hold the lock at a moment when the claims of this cell and all before it are up to date.

        `analyse` is called before that, outside the lock, and no task publishes from then to the end.
        """
        traces = self.traces
        if analyse is None:
            with self.lock:
                if cell is None or not traces.needs_refresh(cell):
                    yield
                    return
        with self._tracing:
            while True:
                if cell:
                    traces.refresh(cell)
                if analyse:
                    analyse()
                with self.lock:
                    if cell is None or not traces.is_stale(cell):
                        yield
                        return

    @contextlib.contextmanager
    def locked_and_roughly_traced(self, cell: Cell, analyse: Callable[[], object] | None) -> Iterator[None]:
        """The same, but the claims of earlier cells may be stale."""
        with self._tracing:
            if cell.is_invalid or cell.basis.has_moved:
                self.traces.trace_roughly(cell)
            if analyse:
                analyse()
            with self.lock:
                yield

    def trace_new(self, cell: Cell) -> None:
        with self._tracing:
            self.traces.trace_new(cell)

    # For this package, under the lock.

    def tell(self, event: Event) -> None:
        demand = event.demand if isinstance(event, Submitted | Requested) else None
        slots = demand.slots if demand else event.expects if isinstance(event, Submitted) else ()
        if isinstance(event, Deferred):
            slots = self.live[event.task].demand.slots
        asked = [device for slot in slots if slot.memory for device in slot.devices]
        if asked or (self.scheduler.wants_memory and not isinstance(event, CancelRequested)):
            self.budget.devices.update(asked)
            # First, because what a task leaves behind is not free when it ends.
            survive("measure free memory", self.remeasure)
            survive("watch free memory", self.monitor)
        self._carry_out(event)

    def remeasure(self) -> None:
        bodies = ((number, task.body) for number, task in self.placed.items())
        self._carry_out(self.budget.measure({n: body.meter for n, body in bodies if body and body.meter}))

    def _carry_out(self, event: Event) -> None:
        unstarted = [each for each in map(self._follow, self.scheduler.handle(event)) if each]
        for number, shortage in self.scheduler.newly_queued():
            survive(
                "say why a task queues", functools.partial(self._note_queued, self.live[number], shortage)
            )
        self.changed()
        for task, error in unstarted:
            self.abandon(task, error)

    def _note_queued(self, task: Task, shortage: Shortage) -> None:
        """For the record. While it queues, the views ask the scheduler anew."""
        line = task.waits[-1].line if task.waits and task.cell.started else None
        task.begin_wait(*reasons.queued_for(shortage, task.spec, task.demand), line=line, for_room=True)
        holders = self.scheduler.holders(shortage.resource, shortage.device)
        cells = (each.cell for number in holders if (each := self.live.get(number)))
        if names := list(dict.fromkeys((cell.parent or cell).name for cell in cells)):
            task.waits[-1].held_by = reasons.listed(list(map(reasons.label, names)), most=4)

    def _follow(self, instruction: Instruction) -> tuple[Task, Exception] | None:
        """Return the task and the reason if it could not be started."""
        task = self.live[instruction.task]
        body = _body(task)
        match instruction:
            case Launch() | Resume():
                task.end_wait()
                if instruction.slot:
                    task.slot = instruction.slot
                    self.placed[task.number] = task
                if isinstance(instruction, Resume) or task.foreground:
                    body.go.release()
                    return None
                try:
                    self.pool.run(lambda: self._run(self, task))
                except Exception as error:
                    return task, error
            case AskToStop():
                survive("stop a task", body.interrupter.request)
                survive("interrupt a task's programs", lambda: self.children.interrupt(task.number))
            case Discard():
                self._discard(self, task)
        return None

    def defer(self, task: Task, on: list[Cell]) -> None:
        """Its thread, which is this one, is about to leave it."""
        task.slot = None
        self.placed.pop(task.number, None)
        self.pool.offer_this_thread()
        self.tell(Deferred(task.number, frozenset(cell.number for cell in on)))

    def abandon(self, task: Task, error: Exception) -> None:
        """Fail a task that has no thread, and will get none."""
        body = _body(task)
        body.ending = body.ending or task.failing(internal_error("start this task", error))
        body.concluded = True
        self._abandoned.append(task)
        # Ending one starts the next, so recursion would be as deep as the queue.
        if len(self._abandoned) == 1:
            while self._abandoned:
                self._discard(self, self._abandoned[0])
                self._abandoned.popleft()

    def changed(self) -> None:
        for observer in self.observers:
            survive("show a change", observer)

    def watch(self, cells: list[Cell]) -> threading.Event:
        """An event that is set when the Python of one of these tasks has ended."""
        woken = threading.Event()
        for cell in cells:
            _body(self.live[cell.number]).watchers.append(woken)
        return woken

    def sweep(self) -> None:
        self.dependencies.sweep(min(self.plain_cells, default=None))


def _body(task: Task) -> Body:
    assert task.body is not None
    return task.body
