"""Which checkpoint a task gets.

Each run writes files of its own, named by its notebook, name and source, its item in a map, and a random
token. It takes over an ended run's file only if that was saved with the same parameters.
"""

from __future__ import annotations

import ast
import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from gpucells.cache.key import subject
from gpucells.checkpoint.contents import Checkpoint
from gpucells.checkpoint.parameters import Parameters
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.core.waits import TaskWaiter
from gpucells.execute.namespace import ABSENT
from gpucells.model import forks
from gpucells.model.errors import BadRequest
from gpucells.model.notebooks import notebook_path
from gpucells.serialize.fingerprint import Fingerprint, digest
from gpucells.store import folder, locks
from gpucells.store.entry import Damaged, Part, Unreadable
from gpucells.store.folder import CHECKPOINTS, Store, trouble

T = TypeVar("T")
_MOST_NAMED = 4
_runs: dict[int, _Run] = {}  # by the id of the task, until its Python has ended
_lock = forks.lock()


def in_kernel(core: Core, task: Task) -> Checkpoint:
    def variable(name: str) -> Any:
        namespace = task.body.namespace if task.body else None
        if namespace is None or name in namespace.shared:
            return core.namespace.get(name, ABSENT)
        return namespace.get(name, core.dependencies.version(task.cell, name).value)

    return Checkpoint(storage_of(core, task), core.namespace, variable)


def storage_of(core: Core, task: Task) -> Storage:
    assert task.body is not None
    if task.spec.name != task.spec.identity:
        raise BadRequest("gpucells.checkpoint needs a task with a name. Write `%%gputask NAME`.")
    shielded = task.body.interrupter.shielded
    run = shielded(lambda: _run_of(core, task))
    if (number := task.number) not in run.storages:
        names = shielded(run.parameters.names)
        shielded(lambda: TaskWaiter.of(task).await_whole(names))
        run.parameters.take(names, task.in_worker)
        run.storages[number] = Storage(run, task, f"{run.prefix}-{_item(core, task)}")
        task.body.on_finish.append(lambda: run.storages.pop(number, None))
    return run.storages[number]


def _run_of(core: Core, task: Task) -> _Run:
    whole = core.live[task.cell.order]
    with _lock:
        if id(whole) not in _runs:
            _runs[id(whole)] = _Run(core, whole, task)
        return _runs[id(whole)]


class _Found(NamedTuple):
    path: Path
    saved_at: float
    differences: list[str] | None  # None if it does not say what it was saved with
    is_in_use: bool = False
    error: Exception | None = None

    @property
    def is_superseded(self) -> bool:
        """By a later save with the same parameters, or by success."""
        return not (self.is_in_use or self.differences) and isinstance(self.error, Damaged | None)

    @property
    def when(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self.saved_at))

    @property
    def contrast(self) -> str:
        names = list(map(subject, self.differences or ()))
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"] * (len(names) > _MOST_NAMED)
        return f"{', '.join(names)} {'differ' if names[1:] else 'differs'}"


class _Run:
    """One run of a task, with all of its attempts and items."""

    def __init__(self, core: Core, whole: Task, first: Task) -> None:
        assert whole.body is not None and first.body is not None
        self.store = Store()
        self.token = secrets.token_hex(8)
        self.notebook = notebook_path(core.namespace)
        source = [ast.unparse(statement) for statement in first.body.program.statements]
        self.prefix = digest([self.notebook, whole.spec.name, source])
        self.parameters = Parameters(core, whole, self.prefix)
        self.taken: set[Path] = set()  # other runs' files that it has resumed from
        self.storages: dict[int, Storage] = {}  # by the number of the task or item
        self._whole = whole
        self._held: contextlib.ExitStack | None = None
        self._lock = forks.lock()
        body = whole.body
        body.on_exit.append(self._exit)
        # An item that has succeeded keeps its checkpoint, since a new run of the map would repeat it.
        body.on_finish.append(lambda: None if body.ending else self.remove_superseded(self.prefix))

    def announce(self) -> None:
        """Before its first file appears."""
        with self._lock:
            if self._held is None:
                self.store.prepare(CHECKPOINTS)
                held = contextlib.ExitStack()
                held.enter_context(locks.held(self._lock_file(self.token)))
                self._held = held

    def find(self, prefix: str) -> list[_Found]:
        """The newest first."""
        found, ours = [], self.parameters.at_start
        for path, _, saved_at in self.store.find(CHECKPOINTS, prefix):
            try:
                with self.store.open(path) as entry:
                    theirs = entry.about.get("parameters")
            except FileNotFoundError:  # another run has just taken it over
                continue
            except (OSError, Unreadable) as error:
                found.append(_Found(path, saved_at, None, error=error))
                continue
            differences = theirs and [
                label for label in theirs if ours.get(label) not in (theirs[label], None)
            ]
            found.append(_Found(path, saved_at, differences, self._is_in_use(path.stem.rpartition("-")[2])))
        return found

    def remove_superseded(self, prefix: str, but: Path | None = None) -> None:
        with contextlib.suppress(OSError):
            for each in self.find(prefix):
                if each.path != but and (each.is_superseded or each.path in self.taken):
                    folder.remove(each.path)

    def _is_in_use(self, token: str) -> bool:
        """By another run, which has not been told to stop."""
        for run in list(_runs.values()):
            if run.token == token:
                return run is not self and not run._whole.cell.stopping
        return locks.is_held(self._lock_file(token))

    def _lock_file(self, token: str) -> Path:
        return self.store.root / CHECKPOINTS / f"{token}{locks.SUFFIX}"

    def _exit(self) -> None:
        if self._held:
            self._held.close()
        del _runs[id(self._whole)]
        self.parameters.note_exit()


class Storage:
    def __init__(self, run: _Run, task: Task, prefix: str) -> None:
        self._run = run
        self._task = task
        self._prefix = prefix
        self._name = f"{prefix}-{run.token}"
        self._own = run.store.path(CHECKPOINTS, self._name)
        self._saved_in: int | None = None  # the attempt

    def put(self, parts: list[Part]) -> None:
        run = self._run
        about = {
            "task": self._task.cell.name,
            "notebook": run.notebook,
            "parameters": run.parameters.unchanged(),
        }
        try:
            run.announce()
            run.store.put(CHECKPOINTS, self._name, about, parts)
        except OSError as error:
            self._say(f"A checkpoint was not saved: {trouble(error)}. Any earlier one is kept.")
            return
        if self._saved_in is None:
            run.remove_superseded(self._prefix, but=self._own)
        self._saved_in = self._task.attempts

    def get(self, read: Callable[[Iterator[bytearray]], T]) -> T | None:
        with contextlib.ExitStack() as opened:
            try:
                if (chosen := self._choose()) is None:
                    return None
                entry = opened.enter_context(self._run.store.open(chosen[0]))
            except (FileNotFoundError, NotADirectoryError):
                return None
            except (OSError, Unreadable) as error:
                self._start_afresh(error)
                return None
            try:
                found = read(entry.parts())
            except Unreadable as error:
                self._start_afresh(error)
                return None
        self._run.taken.add(chosen[0])
        if chosen[1]:
            self._say(chosen[1])
        return found

    def _choose(self) -> tuple[Path, str] | None:
        """A file, and what to say once it has been loaded."""
        task, name = self._task, f"Task '{self._task.cell.name}'"
        if self._saved_in is not None:
            is_retry = self._saved_in != task.attempts
            return self._own, f"{name} resumed from its checkpoint, in attempt {task.attempts}." * is_retry
        found = self._run.find(self._prefix)
        free = [each for each in found if not (each.is_in_use or each.error)]
        if not free:
            if error := next((each.error for each in found if each.error), None):
                raise error
            if found:
                self._say(f"{name} starts afresh, because another run is still using its checkpoint.")
            return None
        best, *others = sorted(free, key=lambda each: len(each.differences or ()))
        is_forced = task.spec.resume or os.environ.get("GPUCELLS_RESUME") == "1"
        if best.differences and not is_forced:
            self._say(
                f"{name} starts afresh, because {best.contrast} from when its checkpoint of {best.when} was "
                "saved. That checkpoint is kept, and --resume takes it anyway."
            )
            return None
        report = f"{name} resumed from its checkpoint of {best.when}"
        if best.differences:
            report += f", as --resume asks, though {best.contrast}"
        elif best.differences is None:
            report += ", which does not record the values that it was saved with"
        elif is_forced and others and others[0].differences:
            report += f", which has the same values. That of {others[0].when} is kept: {others[0].contrast}"
        return best.path, f"{report}."

    def _start_afresh(self, error: Exception) -> None:
        what = error if isinstance(error, Unreadable) else f"cannot be read ({trouble(error)})"
        self._say(f"The checkpoint {what}, so the task starts without it.")

    def _say(self, message: str) -> None:
        if message not in self._task.notes:
            sys.stderr.write(f"gpucells: {message}\n")
        self._task.note(message)


def _item(core: Core, task: Task) -> str:
    """By its value too, so that an edited list does not hand one item another's progress."""
    if task.cell.parent is None:
        return "whole"
    given = task.cell.inputs.maps[0]  # type: ignore[attr-defined]
    fingerprint = Fingerprint(core.namespace, core.notebook.inspector)
    for name, version in given.items():
        try:
            fingerprint.take(name, version.value)
        except Exception:  # it cannot be pickled
            return digest([task.cell.name, type(version.value).__name__])
    return digest([task.cell.name, fingerprint.digests()])
