"""Look at a variable of a running task, without waiting for it."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any

from gpucells.core import reasons
from gpucells.core.hooks import Feature
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.execute import frames
from gpucells.execute.frames import Scope
from gpucells.execute.namespace import ABSENT


class Peek(Feature):
    def __init__(self, core: Core) -> None:
        self._core = core
        self._threads: dict[Task, int] = {}

    def start(self, task: Task, cleanup: ExitStack) -> None:
        self._threads[task] = threading.get_ident()
        cleanup.callback(self._threads.pop, task)

    def find(self, variable: str, name: str | None) -> Any:
        core = self._core
        with core.lock:
            wholes = [core.history.find(name)] if name is not None else core.unfinished_tasks()[::-1]
            setting = (task for task in wholes if variable in task.cell.claims.binds or name is not None)
            newest = next(setting, None) or next((task for task in wholes if _changes(task, variable)), None)
            # One that takes the variable from the notebook means that one by the name.
            tasks = [
                (each, whole is newest, variable in whole.cell.claims.reads - whole.cell.claims.binds)
                for whole in wholes
                for each in _with_items(whole)
            ]
        for task, is_newest, is_input in tasks:
            value = self._in_worker(task, variable, Scope.CELL) if is_newest else ABSENT
            if value is ABSENT:
                value = self._set_by(task, variable, is_named=name is not None)
            if value is ABSENT and not is_input:
                value = self._local(task, variable, Scope.OWN_FUNCTIONS)
            if value is not ABSENT:
                return value
        if (value := self._in_notebook(variable, wholes[0] if name is not None else None)) is not ABSENT:
            return value
        for task, _, _ in tasks:
            if (value := self._local(task, variable, Scope.LIBRARY_FUNCTIONS)) is not ABSENT:
                return value
        where = f"in {reasons.label(name)} or the notebook" if name else "in any task or the notebook"
        raise NameError(f"name {variable!r} is not defined yet, {where}", name=variable)

    def _in_worker(self, task: Task, variable: str, scope: Scope) -> Any:
        peek = body.peek if (body := task.body) else None
        return peek(variable, scope) if peek else ABSENT

    def _set_by(self, task: Task, variable: str, is_named: bool) -> Any:
        with self._core.lock:
            if task.body is None or task.body.namespace is None:
                return ABSENT
            if not is_named and self._core.dependencies.is_superseded(task.cell, variable):
                return ABSENT
            return task.body.namespace.written().get(variable, ABSENT)

    def _local(self, task: Task, variable: str, scope: Scope) -> Any:
        body, thread = task.body, self._threads.get(task)
        if body is None or thread is None:
            return ABSENT
        if body.peek:  # a worker that is starting would keep us waiting
            return self._in_worker(task, variable, scope) if body.clock.running else ABSENT
        return frames.find(thread, body.program.filename, variable, scope)

    def _in_notebook(self, variable: str, task: Task | None) -> Any:
        """As that task sees it."""
        dependencies = self._core.dependencies
        with self._core.lock:
            for each in _with_items(task) if task else ():
                namespace = each.body.namespace if each.body else None
                if namespace is not None and variable not in namespace.shared:
                    if (value := dependencies.version(each.cell, variable).value) is not ABSENT:
                        return value
            return dependencies.current(variable).value


def _with_items(task: Task) -> list[Task]:
    return [*reversed(task.body.items.values()), task] if task.body else [task]


def _changes(task: Task, variable: str) -> bool:
    return any(touch.variable == variable for touch in task.cell.claims.changes)
