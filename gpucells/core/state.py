"""The state that all threads share, and the one door through which the scheduler is told things."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from gpucells.analysis.interpreter.world import Notebook
from gpucells.core import reasons
from gpucells.core.cells import Cell, Obstacle
from gpucells.core.dependencies import Dependencies
from gpucells.core.lineage import Lineage
from gpucells.core.placement import Placement
from gpucells.core.task import Body, Ending, Task
from gpucells.cuda.context import Cuda
from gpucells.cuda.devices.inventory import Inventory
from gpucells.cuda.memory.budget import Budget
from gpucells.execute.thread_pool import ThreadPool
from gpucells.gil.turns import TurnTaking
from gpucells.isolation.autocast import SharedCache
from gpucells.isolation.children import Children
from gpucells.isolation.estimators import Estimators
from gpucells.isolation.figures import Figures
from gpucells.isolation.frame_indexes import separate_hash_tables
from gpucells.isolation.signals import Signals
from gpucells.isolation.warning_filters import mend_catch_warnings
from gpucells.model import forks
from gpucells.model.claims import Claims
from gpucells.model.context import current_task
from gpucells.model.errors import describe
from gpucells.model.faults import internal_error, survive
from gpucells.model.overview import MOST_FINISHED
from gpucells.model.snapshots import State
from gpucells.patching.patches import Patches
from gpucells.scheduler.capacity import Shortage
from gpucells.scheduler.entries import Phase
from gpucells.scheduler.machine import Scheduler
from gpucells.scheduler.messages import (
    AskToStop,
    BodyExited,
    CancelRequested,
    Discard,
    Drained,
    Event,
    Instruction,
    Launch,
    Nudged,
    Requested,
    Resume,
    Submitted,
)
from gpucells.workers.kernel_side.feature import WorkerBackend

T = TypeVar("T")
# Sleeps in the foreground until the event is set, meanwhile saying what for and what would lift the wait.
Waiter = Callable[[threading.Event, str, str], object]


class Shared:
    """Every method expects `lock` to be held."""

    def __init__(self, notebook: Notebook, patches: Patches, live: Callable[[Task], None]) -> None:
        """`live` takes a task through its life, on a thread of its own."""
        self.lock = forks.rlock()
        self.notebook = notebook
        self.cuda = Cuda(patches)
        self.figures = Figures(patches)
        Estimators(patches)
        mend_catch_warnings(patches)
        separate_hash_tables(patches)
        self.dependencies = Dependencies(notebook, self.figures, lambda: self.cuda.started)
        self.lineage = Lineage(self.dependencies)
        self.scheduler = Scheduler()
        self.inventory = Inventory()
        self.remote = WorkerBackend(self._open_claims, self.inventory.as_visible_devices)
        self.placement = Placement(self.cuda, self.inventory, self.remote)
        self.budget = Budget(self.cuda, self.inventory, patches)
        self.pool = ThreadPool()  # for tasks, each of whose threads comes to have a stream
        self.helpers = ThreadPool()
        self.autocast = SharedCache(self._waited_for_autocast)
        self.turn_taking = TurnTaking(self.lock, self.autocast.is_kept_here)
        self.children = Children(self.shielded)
        self.signals = Signals(self._raise_in)
        self.unfinished: dict[int, Task] = {}
        self.live: dict[int, Task] = {}  # the unfinished tasks and their items
        self.placed: dict[int, Task] = {}  # those of them that have been given room
        self.finished: deque[Task] = deque(maxlen=MOST_FINISHED)  # the latest, without items
        self.thread_rows: set[str] = set()  # the rows of the timeline that tasks without a stream are on
        self.plain_cells: dict[int, Cell] = {}  # those that are running
        self.on_change: Callable[[], object] = lambda: None
        self.observers: list[Callable[[], object]] = []  # called whenever `on_change` is
        self.monitor: Callable[[], object] = lambda: None
        self.notice: Waiter = lambda event, what, hint: event.wait()
        self._live = live
        self._abandoned: deque[Task] = deque()  # those that could not be started, and are being ended
        patches.when_imported("torch", lambda torch: self.autocast.guard(patches, torch))
        patches.on_undo(self.pool.close)
        patches.on_undo(self.helpers.close)
        patches.on_undo(self.inventory.close)
        patches.on_undo(self.remote.close)

    def _open_claims(self) -> list[Claims]:
        with self.lock:
            return [task.cell.claims for task in self.live.values()]

    def _waited_for_autocast(self, seconds: float) -> None:
        if (caller := current_task()) and (task := self.live.get(caller.number)):
            task.usage.for_autocast += seconds

    def callers_body(self) -> Body | None:
        """Of the task that this thread works for. It needs no lock."""
        caller = current_task()
        task = self.live.get(caller.number) if caller else None
        return task.body if task else None

    def shielded(self, work: Callable[[], T]) -> T:
        """For calls that a task's code makes: its own cancellation must not land inside them. No lock."""
        body = self.callers_body()
        return body.interrupter.shielded(work) if body else work()

    def _raise_in(self, number: int, error: BaseException) -> None:
        with self.lock:
            if (task := self.live.get(number)) and task.body and not task.body.ending:
                task.body.interrupter.throw(error)

    def tell(self, event: Event) -> None:
        demand = event.demand if isinstance(event, Submitted | Requested) else None
        slots = demand.slots if demand else event.expects if isinstance(event, Submitted) else ()
        asked = [device for slot in slots if slot.memory for device in slot.devices]
        if asked or (self.scheduler.wants_memory and not isinstance(event, CancelRequested)):
            self.budget.devices.update(asked)
            # First, because what a task leaves behind is not free when it ends.
            survive("measure free memory", self.remeasure)
            survive("watch free memory", self.monitor)
        self._carry_out(event)

    def remeasure(self) -> None:
        self._carry_out(self.budget.measure(self.placed.values()))

    def _carry_out(self, event: Event) -> None:
        unstarted = [each for each in map(self._follow, self.scheduler.handle(event)) if each]
        for number, shortage in self.scheduler.newly_queued():
            survive("say why a task queues", functools.partial(_note_queued, self.live[number], shortage))
        self.changed()
        for task, error in unstarted:
            self.abandon(task, error)

    def _follow(self, instruction: Instruction) -> tuple[Task, Exception] | None:
        """Return the task and the reason if it could not be started."""
        task = self.live[instruction.task]
        body = task.body
        assert body is not None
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
                    self.pool.run(lambda: self._live(task))
                except Exception as error:
                    return task, error
            case AskToStop():
                survive("stop a task", body.interrupter.request)
                survive("interrupt a task's programs", lambda: self.children.interrupt(task.number))
            case Discard():
                self._discard(task)
        return None

    def abandon(self, task: Task, error: Exception) -> None:
        """Fail a task that has no thread, and will get none."""
        assert task.body is not None
        task.body.ending = task.body.ending or task.failing(internal_error("start this task", error))
        task.body.concluded = True
        self._abandoned.append(task)
        # Ending one starts the next, so recursion would be as deep as the queue.
        if len(self._abandoned) == 1:
            while self._abandoned:
                self._discard(self._abandoned[0])
                self._abandoned.popleft()

    def changed(self) -> None:
        for observer in (self.on_change, *self.observers):
            survive("show a change", observer)

    def stop(self, task: Task, ending: Ending, final: bool = True) -> None:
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

    def _discard(self, task: Task) -> None:
        body = task.body
        assert body is not None and body.ending is not None
        _show_error(body)
        body.go.release()
        self.exit(task, {})
        self.finish(task)

    def settle(self, task: Task, step: Callable[[], object]) -> None:
        """Take a step after the task has reported. An error fails it, and it goes on to its end."""
        body = task.body
        assert body is not None
        try:
            step()
        except BaseException as fault:
            error = internal_error("hand over this task's results", fault)
            if body.ending:
                task.note(str(error))
                return
            body.ending = task.failing(error)
            _show_error(body)
            if task.cell.exited:
                self.record_failure(task)

    def exit(self, task: Task, variables: dict[str, Any]) -> None:
        """The task's Python has ended."""
        cell, body = task.cell, task.body
        assert body is not None
        if cell.parent is None:
            self.settle(task, lambda: self.dependencies.commit(cell, variables))
            if cell.started:
                survive("record a task's outputs for the graph", lambda: self.lineage.record(cell, variables))
        cell.exited = True
        cell.revision += 1
        if body.ending:
            self.record_failure(task)
        for action in body.on_exit:
            self.settle(task, action)
        for watcher in body.watchers:
            watcher.set()
        if self.scheduler.phase(task.number) is Phase.RUNNING:
            self.tell(BodyExited(task.number))

    def record_failure(self, task: Task) -> None:
        assert task.body is not None and task.body.ending is not None
        ending = task.body.ending
        task.failure, task.error = ending.failure, describe(ending.error)
        ending.failure.superseded |= ending.state is State.FAILED and task.rerun_at is not None
        if task.cell.parent is None:
            self.dependencies.failed_runs.add(
                task.cell, ending.failure, self.dependencies.newest, task.rerun_at
            )

    def finish(self, task: Task) -> None:
        """The task has left the device, so its inputs can go."""
        body = task.body
        assert body is not None
        task.end_wait()
        task.state = body.ending.state if body.ending else State.DONE
        task.ended_at = time.time()
        del self.live[task.number]
        self.placed.pop(task.number, None)
        if task.cell.parent is None:
            del self.unfinished[task.number]
            survive("forget a task", lambda: self.dependencies.remove(task.cell))
            self.finished.append(task)
            self.thread_rows.discard(task.usage.stream or "")
            survive("remember a task's peak", lambda: self._remember_peak(task))
            survive("forget old failures", self.sweep)
        for action in body.on_finish:
            survive("clean up after a task", action)
        body.context.end()
        for emptied in (body.held, body.on_exit, body.on_finish):
            emptied.clear()
        body.ending = body.waits = task.body = None
        task.cell.let_go()
        self.tell(Drained(task.number))
        task.finished.set()

    def _remember_peak(self, task: Task) -> None:
        usage = task.usage
        if usage.peak is not None and (usage.needed or task.state is State.DONE):
            self.placement.remember(task.spec.identity, max(usage.peak, usage.needed))

    def watch(self, cells: list[Cell]) -> threading.Event:
        """An event that is set when the body of one of these tasks has ended."""
        woken = threading.Event()
        for cell in cells:
            body = self.live[cell.number].body
            assert body is not None
            body.watchers.append(woken)
        return woken

    def ends_of(self, obstacles: list[Obstacle]) -> list[threading.Event]:
        """Events that are set once these tasks have left the device. It needs no lock."""
        return [task.finished for each in obstacles if (task := self.live.get(each.cell.number))]

    def nudge(self, number: int) -> None:
        """Have the cells that wait for this task look again."""
        if (task := self.live.get(number)) and task.body:
            watchers, task.body.watchers = task.body.watchers, []
            for watcher in watchers:
                watcher.set()
            self.tell(Nudged(number))

    def sweep(self) -> None:
        self.dependencies.sweep(min(self.plain_cells, default=None))


def _note_queued(task: Task, shortage: Shortage) -> None:
    line = task.waits[-1].line if task.waits and task.cell.started else None
    task.begin_wait(*reasons.queued_for(shortage, task.spec, task.demand), line=line)


def _show_error(body: Body) -> None:
    if ending := body.ending:
        survive("show a task's error", lambda: body.context.output.show_error(ending.error))
