"""Where a task's checkpoint is kept: under its notebook, name and source, and its item in a map."""

from __future__ import annotations

import ast
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpucells.backends.checkpoint import Checkpoint
from gpucells.backends.fingerprint import Fingerprint, digest
from gpucells.execution.namespace import ABSENT
from gpucells.model.errors import BadRequest
from gpucells.model.notebooks import notebook_path
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task
from gpucells.store import folder
from gpucells.store.entry import Part, Unreadable
from gpucells.store.folder import CHECKPOINTS, Store, trouble

T = TypeVar("T")


def in_kernel(shared: Shared, task: Task) -> Checkpoint:
    def variable(name: str) -> Any:
        namespace = task.body.namespace if task.body else None
        if namespace is None or name in namespace.shared:
            return shared.ledger.namespace.get(name, ABSENT)
        return namespace.get(name, shared.ledger.version(task.cell, name).value)

    return Checkpoint(shelf_of(shared, task), shared.ledger.namespace, variable)


def shelf_of(shared: Shared, task: Task) -> Shelf:
    assert task.body is not None
    if task.spec.name != task.spec.identity:
        raise BadRequest("gpucells.checkpoint needs a task with a name. Write `%%gputask NAME`.")
    shelf: Shelf = task.body.shelf or Shelf(shared, task)
    task.body.shelf = shelf
    return shelf


class Shelf:
    def __init__(self, shared: Shared, task: Task) -> None:
        assert task.body is not None
        self._task = task
        self._store = Store()
        self._about = {"task": task.cell.name, "notebook": notebook_path(shared.ledger.namespace)}
        source = [ast.unparse(statement) for statement in task.body.program.statements]
        prefix = digest([self._about["notebook"], task.spec.name, source])
        self._name = f"{prefix}-{_item(shared, task)}"
        # An item that has succeeded keeps its checkpoint, since a new run of the map would repeat it.
        whole = shared.live[task.cell.order]
        assert whole.body is not None
        whole.body.on_success[prefix] = lambda: self._remove_all(prefix)

    def put(self, parts: list[Part]) -> None:
        try:
            self._store.put(CHECKPOINTS, self._name, self._about, parts)
        except OSError as error:
            self._warn(f"A checkpoint was not saved: {trouble(error)}. Any earlier one is kept.")

    def get(self, read: Callable[[Iterator[bytearray]], T]) -> T | None:
        with contextlib.ExitStack() as opened:
            try:
                entry = opened.enter_context(self._store.open(self._store.path(CHECKPOINTS, self._name)))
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
        self._task.note("It loaded a checkpoint.")
        return found

    def _start_afresh(self, error: Exception) -> None:
        what = error if isinstance(error, Unreadable) else f"cannot be read ({trouble(error)})"
        self._warn(f"The checkpoint {what}, so the task starts without it.")

    def _warn(self, message: str) -> None:
        if message not in self._task.notes:
            print(f"gpucells: {message}", file=sys.stderr)
        self._task.note(message)

    def _remove_all(self, prefix: str) -> None:
        with contextlib.suppress(OSError):
            for each in self._store.find(CHECKPOINTS, prefix):
                folder.remove(each.path)


def _item(shared: Shared, task: Task) -> str:
    """By its value too, so that an edited list does not hand one item another's progress."""
    if task.cell.parent is None:
        return "whole"
    given = task.cell.inputs.maps[0]  # type: ignore[attr-defined]
    fingerprint = Fingerprint(shared.ledger.namespace, shared.notebook.inspector)
    for name, version in given.items():
        try:
            fingerprint.take(name, version.value)
        except Exception:  # it cannot be pickled
            return digest([task.cell.name, type(version.value).__name__])
    return digest([task.cell.name, fingerprint.digests()])
