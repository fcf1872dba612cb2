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
from gpucells.rng.libraries.redirection import Redirection


def _inside(
    context: Callable[[], AbstractContextManager[None]], work: Callable[..., Any]
) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with context():
            return work(*args, **kwargs)

    return run


def follow_tasks_into_threads(patches: Patches, redirection: Redirection) -> None:
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_for_task(thread: threading.Thread) -> None:
        task = current_task()
        if task or redirection.active:
            # A plain cell's thread too must take the lock when it draws, or it would disturb a task's draw.
            run = _inside(task.entered if task else redirection.on_this_thread, thread.run)

            def run_once() -> None:
                del vars(thread)["run"]  # a cycle would keep the thread's arguments alive
                run()

            vars(thread)["run"] = run_once
        start(thread)

    @functools.wraps(submit)
    def submit_for_task(pool: ThreadPoolExecutor, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        task = current_task()
        if task is None:
            work = _inside(redirection.on_this_thread, work) if redirection.active else work
            return submit(pool, work, *args, **kwargs)
        with on_behalf_of(None):  # a worker that this starts will serve other cells too
            return submit(pool, _inside(task.entered, work), *args, **kwargs)

    patches.set(threading.Thread, "start", start_for_task)
    patches.set(ThreadPoolExecutor, "submit", submit_for_task)
