"""Threads that a task starts, and work that it gives to a pool, belong to the task."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from gpucells.model.context import current_task, on_behalf_of
from gpucells.patching.patches import Patches

Setup = Callable[[], AbstractContextManager[None]]


def _inside(setup: Setup, work: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with setup():
            return work(*args, **kwargs)

    return run


def follow_tasks_into_threads(patches: Patches, for_plain_cell: Callable[[], Setup | None]) -> None:
    """`for_plain_cell` gives what to enter on a thread that works for no task."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_for_task(thread: threading.Thread) -> None:
        task = current_task()
        if setup := task.entered if task else for_plain_cell():
            run = _inside(setup, thread.run)

            def run_once() -> None:
                del vars(thread)["run"]  # a cycle would keep the thread's arguments alive
                run()

            vars(thread)["run"] = run_once
        start(thread)

    @functools.wraps(submit)
    def submit_for_task(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        task = current_task()
        if task is None:
            work = _inside(setup, work) if (setup := for_plain_cell()) else work
            return submit(pool, work, *args, **kwargs)
        with on_behalf_of(None):  # a worker that this starts will serve other cells too
            return submit(pool, _inside(task.entered, work), *args, **kwargs)

    patches.set(threading.Thread, "start", start_for_task)
    patches.set(ThreadPoolExecutor, "submit", submit_for_task)
