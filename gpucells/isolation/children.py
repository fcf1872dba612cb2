"""Keep the processes that tasks start from a Stop that is meant for another cell, and show their output."""

from __future__ import annotations

import contextlib
import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from gpucells.isolation.child_output import ChildOutput, captured_streams
from gpucells.isolation.process_groups import Group
from gpucells.model import forks
from gpucells.model.context import TaskContext, background_task
from gpucells.patching import table
from gpucells.patching.patches import Patches

# Forks and multiprocessing's workers. A pool may go on to serve other cells, so no task's end affects them.
_WORKERS = 0
_NEW_SESSION, _GROUP = 15, 16  # among the arguments of `fork_exec`
_BEFORE_STDIN = 4  # arguments of `Popen.__init__`. stdout and stderr follow
_for_tasks: ContextVar[bool] = ContextVar("gpucells_workers_for_tasks", default=False)


@contextlib.contextmanager
def may_serve_tasks() -> Iterator[None]:
    """Workers that a plain cell starts meanwhile are treated as a task's."""
    token = _for_tasks.set(True)
    try:
        yield
    finally:
        _for_tasks.reset(token)


class Children:
    def __init__(self, shielded: Callable[[Callable[[], Any]], Any]) -> None:
        """`shielded` runs code in which the calling task's cancellation must not land."""
        self._shielded = shielded
        self._groups: dict[int, Group] = {}  # by task
        self._left: list[Group] = []  # with processes that have outlived their task
        self._streams = captured_streams()
        self._outputs: dict[TaskContext, ChildOutput] = {}
        self._lock = forks.rlock()

    def guard(self, patches: Patches) -> None:
        if table.CHILD_PROCESSES.holds():
            patches.on_undo(lambda: self.release(_WORKERS))
            patches.wrap(subprocess.Popen, "__init__", self._popen)
            patches.wrap(subprocess.Popen, "wait", self._wait)
            patches.wrap(os, "system", _system)
            patches.wrap(os, "posix_spawn", self._spawn)
            patches.wrap(os, "posix_spawnp", self._spawn)
            patches.wrap(os, "fork", self._fork)
            patches.wrap(importlib.import_module("_posixsubprocess"), "fork_exec", self._fork_exec)
            patches.when_supported(
                table.JOBLIB_WORKERS,
                lambda loky: patches.wrap(loky.ProcessPoolExecutor, "_adjust_process_count", _for_all_cells),
            )

    def interrupt(self, task: int) -> None:
        """As Stop would in a plain cell."""
        with self._lock:
            if group := self._groups.get(task):
                group.interrupt()

    def release(self, task: int) -> None:
        """On the task's thread."""
        if (context := background_task()) and (output := self._outputs.pop(context, None)):
            output.close()
        with self._lock:
            if group := self._groups.pop(task, None):
                # In rotation, so that many lasting programs do not slow every task's end.
                due, self._left = [*self._left[:2], group], self._left[2:]
                self._left += [each for each in due if not each.close()]

    def disown(self) -> None:
        with self._lock:
            for group in (*self._groups.values(), *self._left):
                group.disown()

    def _group(self, owner: int) -> int:
        def find() -> int:
            with self._lock:
                if owner not in self._groups or not self._groups[owner].exists:
                    self._groups[owner] = Group()
                return self._groups[owner].id

        return int(self._shielded(find))

    def _pipe(self, task: TaskContext, descriptor: int) -> int:
        """What a program gets in place of one of the kernel's own descriptors."""

        def find() -> int:
            with self._lock:
                if task not in self._outputs:
                    self._outputs[task] = ChildOutput(task, self._streams)
                return self._outputs[task].ends[descriptor]

        stream = self._streams.get(descriptor)
        return int(self._shielded(find)) if stream and stream.is_in_place() else descriptor

    def _wait(self, wait: Callable[..., int], *args: Any, **options: Any) -> int:
        """What it wrote comes before whatever the task prints next."""
        status = wait(*args, **options)
        if (task := background_task()) and (output := self._outputs.get(task)):
            self._shielded(output.copy)
        return status

    def _popen(self, start: Callable[..., None], *args: Any, **options: Any) -> None:
        task = background_task()
        if task and not options.get("start_new_session") and options.get("process_group") is None:
            options["process_group"] = self._group(task.number)
            if len(args) <= _BEFORE_STDIN and options.get("stdin") is None and os.isatty(0):
                options["stdin"] = subprocess.DEVNULL  # touching the terminal would suspend it
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            if task and len(args) <= _BEFORE_STDIN + descriptor:
                given = _descriptor(options.get(name), descriptor)
                if given in self._streams and (pipe := self._pipe(task, given)) != given:
                    options[name] = pipe
        start(*args, **options)

    def _spawn(self, spawn: Callable[..., int], *args: Any, **options: Any) -> int:
        if (task := background_task()) and not options.get("setsid") and "setpgroup" not in options:
            options["setpgroup"] = self._group(task.number)
            moves = [(os.POSIX_SPAWN_DUP2, self._pipe(task, each), each) for each in self._streams]
            options["file_actions"] = [*moves, *(options.get("file_actions") or ())]
        return spawn(*args, **options)

    def _fork(self, fork: Callable[[], int]) -> int:
        if not _starts_for_tasks():
            return fork()
        group, child = self._group(_WORKERS), fork()
        with contextlib.suppress(OSError):  # on both sides, since either may run first
            os.setpgid(child, group)
        return child

    def _fork_exec(self, fork_exec: Callable[..., int], *args: Any) -> int:
        """multiprocessing and joblib look it up when they call it. `subprocess` has its own reference."""
        if _starts_for_tasks() and args[_NEW_SESSION : _GROUP + 1] == (False, -1):
            args = (*args[:_GROUP], self._group(_WORKERS), *args[_GROUP + 1 :])
        return fork_exec(*args)


def _descriptor(given: object, inherited: int) -> int:
    """Of what `Popen` is given for a stream. Negative if it is not one of the kernel's own."""
    if given is None:
        return inherited
    if given is sys.__stdout__ or given is sys.__stderr__:
        return 1 if given is sys.__stdout__ else 2
    return given if isinstance(given, int) else -1


def _system(system: Callable[[Any], int], command: Any) -> int:
    """C's own would also make the whole kernel ignore Stop until it returns."""
    if not background_task():
        return system(command)
    code = subprocess.call(os.fspath(command), shell=True, close_fds=False)
    return -code if code < 0 else code << 8


def _for_all_cells(start_workers: Callable[[Any], object], pool: Any) -> object:
    """All cells share joblib's workers. It ends them itself when a cell that uses them is stopped."""
    with may_serve_tasks():
        return start_workers(pool)


def _starts_for_tasks() -> bool:
    return not forks.in_child() and bool(background_task() or _for_tasks.get())
