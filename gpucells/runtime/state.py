"""The state that all threads share, and the one door through which the scheduler is told things."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from gpucells.adapters.cuda import Cuda
from gpucells.adapters.figures import Figures
from gpucells.analysis.world import Notebook
from gpucells.backends.threads import ThreadPool
from gpucells.model.context import current_task
from gpucells.model.errors import describe
from gpucells.model.patches import Patches
from gpucells.model.snapshots import State
from gpucells.runtime.cells import Cell
from gpucells.runtime.ledger import Ledger
from gpucells.runtime.task import Body, Ending, Task
from gpucells.scheduler.machine import Phase, Scheduler
from gpucells.scheduler.messages import (
    AskToStop,
    BodyExited,
    CancelRequested,
    Discard,
    Drained,
    Event,
    Launch,
    Nudged,
    Resume,
)

# Sleeps in the foreground until the event is set, meanwhile saying what for and what would lift the wait.
Waiter = Callable[[threading.Event, str, str], object]


class Shared:
    """Every method expects `lock` to be held."""

    def __init__(self, notebook: Notebook, patches: Patches, live: Callable[[Task], None]) -> None:
        """`live` takes a task through its life, on a thread of its own."""
        self.lock = threading.RLock()
        self.notebook = notebook
        self.cuda = Cuda(patches)
        self.figures = Figures(patches)
        self.ledger = Ledger(notebook, self.figures)
        self.scheduler = Scheduler()
        self.pool = ThreadPool()
        self.unfinished: dict[int, Task] = {}
        self.plain_cells: list[int] = []  # the numbers of those that are running
        self.on_change: Callable[[], object] = lambda: None
        self.notice: Waiter = lambda event, what, hint: event.wait()
        self._live = live

    def callers_body(self) -> Body | None:
        """Of the task that this thread works for. It needs no lock."""
        caller = current_task()
        task = self.unfinished.get(caller.number) if caller else None
        return task.body if task else None

    def tell(self, event: Event) -> None:
        for instruction in self.scheduler.handle(event):
            task = self.unfinished[instruction.task]
            body = task.body
            assert body is not None
            match instruction:
                case Launch() if not task.foreground:
                    task.end_wait()
                    self.pool.run(lambda task=task: self._live(task))  # type: ignore[misc]
                case Launch() | Resume():
                    task.end_wait()
                    body.go.release()
                case AskToStop():
                    body.interrupter.request()
                case Discard():
                    self._discard(task)
        self._note_queueing()
        self.on_change()

    def _note_queueing(self) -> None:
        for number in self.scheduler.newly_queued():
            task = self.unfinished[number]
            line = task.waits[-1].line if task.waits else None
            task.begin_wait(f"room: {1 // task.spec.share} tasks with its share run at once", line=line)

    def stop(self, task: Task, ending: Ending) -> None:
        if task.body is None or task.body.concluded:
            return
        task.body.ending = task.body.ending or ending
        task.cell.stopping = True
        task.state = State.STOPPING
        self.tell(CancelRequested(task.number))

    def _discard(self, task: Task) -> None:
        body = task.body
        assert body is not None and body.ending is not None
        body.surroundings.output.show_error(body.ending.error)
        body.go.release()
        self.exit(task, {})
        self.finish(task)

    def exit(self, task: Task, variables: dict[str, Any]) -> None:
        """The task's Python has ended."""
        cell, body = task.cell, task.body
        assert body is not None
        self.ledger.commit(cell, variables)
        cell.exited = True
        cell.revision += 1
        if body.ending:
            self.wreck(task)
        for action in body.on_exit:
            action()
        for watcher in body.watchers:
            watcher.set()
        if self.scheduler.phase(task.number) is Phase.RUNNING:
            self.tell(BodyExited(task.number))

    def wreck(self, task: Task) -> None:
        assert task.body is not None and task.body.ending is not None
        ending = task.body.ending
        task.failure, task.error = ending.failure, describe(ending.error)
        ending.failure.superseded |= ending.state is State.FAILED and task.rerun_at is not None
        self.ledger.wrecks.add(
            task.cell, task.spec.identity, ending.failure, self.ledger.newest, task.rerun_at
        )

    def finish(self, task: Task) -> None:
        """The task has left the device, so its inputs can go."""
        body = task.body
        assert body is not None
        task.end_wait()
        task.state = body.ending.state if body.ending else State.DONE
        task.ended_at = time.time()
        del self.unfinished[task.number]
        self.ledger.open.pop(task.number)
        self.sweep()
        body.surroundings.end()
        body.ending = body.life = task.body = None
        task.cell.let_go()
        self.tell(Drained(task.number))
        task.finished.set()

    def watch(self, cells: list[Cell]) -> threading.Event:
        """An event that is set when the body of one of these tasks has ended."""
        woken = threading.Event()
        for cell in cells:
            body = self.unfinished[cell.number].body
            assert body is not None
            body.watchers.append(woken)
        return woken

    def nudge(self, number: int) -> None:
        """Have the cells that wait for this task look again."""
        if (task := self.unfinished.get(number)) and task.body:
            watchers, task.body.watchers = task.body.watchers, []
            for watcher in watchers:
                watcher.set()
            self.tell(Nudged(number))

    def sweep(self) -> None:
        self.ledger.sweep(min(self.plain_cells, default=None))
