"""Tells a runner how each task is doing, even while a cell keeps the kernel busy.

A request whose metadata has `gpucells_reports` turns this on. `headless/runner.py` reads the messages.
"""

from __future__ import annotations

import dataclasses
import threading
import time
import uuid
from typing import Any

from gpucells.core.task import Task
from gpucells.jupyter.client import Request, send
from gpucells.jupyter.session import Session
from gpucells.model import forks, slice_names
from gpucells.model.faults import start_thread, survive

_EVERY = 0.1  # seconds


class _Reporter:
    def __init__(self, session: Session) -> None:
        self._shell = session.shell
        self._runtime = session.runtime
        self._load = uuid.uuid4().hex  # numbers start again when the extension is reloaded
        self._request: Request | None = None
        self._followed: dict[Task, object] = {}  # each with its signs at the last report
        self._newest = -1
        self._sending = forks.lock()
        self._closed = threading.Event()

    def begin_if_asked(self) -> None:
        if self._request is None and (request := Request.current(self._shell)).wants_reports:
            self._request = request
            start_thread("gpucells reports", self._watch)

    def follow_newest(self) -> None:
        """Called under the runtime's lock at every change, so that not even the shortest run is missed."""
        if self._request is None:
            return
        shared = self._runtime.core
        for tasks in (shared.finished, shared.unfinished.values()):
            if (task := next(reversed(tasks), None)) and task.number > self._newest:
                self._newest, self._followed[task] = task.number, None

    def report(self) -> None:
        if self._request is None:
            return
        with self._sending:
            if runs := self._runtime.core.atomically(self._changed_runs):
                send(self._shell, self._request, "gpucells_report", {"runs": runs})

    def _changed_runs(self) -> list[dict[str, Any]]:
        changed = [task for task, signs in self._followed.items() if signs != _signs(task)]
        runs = [self._describe(task) for task in changed]
        for task in changed:
            self._followed[task] = _signs(task)
            if task.state.finished:
                del self._followed[task]
        return runs

    def close(self) -> None:
        self._closed.set()
        self.report()

    def _watch(self) -> None:
        pause = _EVERY
        while not self._closed.wait(pause):
            began = time.thread_time()
            survive("report to the runner", self.report)
            pause = _EVERY + (time.thread_time() - began) * 10  # a long queue must not crowd out the tasks

    def _describe(self, task: Task) -> dict[str, Any]:
        info = self._runtime.snapshot(task)
        return {
            "key": f"{self._load} {task.number}",
            "cell_id": task.cell_id,
            "task": dataclasses.asdict(info) | {"device": slice_names.in_text(info.device)},
            "pauses": [
                (wait.at, None if wait.ended is None else wait.at + wait.ended - wait.began, wait.what)
                for wait in (task.waits if task.state.finished else task.waits[-1:])
            ],
        }


def _signs(task: Task) -> object:
    return task.state, task.attempts, task.progress, len(task.waits), task.current_wait is None


def link(session: Session) -> None:
    reporter, patches = _Reporter(session), session.patches
    observers = session.runtime.core.observers
    observers.append(reporter.follow_newest)
    patches.on_undo(lambda: observers.remove(reporter.follow_newest))
    patches.on_undo(reporter.close)
    patches.listen(session.shell.events, "pre_execute", reporter.begin_if_asked)
    # So by the end of a cell, the runner knows of every task that it submitted.
    patches.listen(session.shell.events, "post_execute", reporter.report)
    reporter.begin_if_asked()
