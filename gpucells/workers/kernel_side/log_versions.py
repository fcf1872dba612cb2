"""Lightning's loggers take their `version_N` folders in the order of cells, whichever process they are in.

A logger lists its folder only once every earlier task that writes there has set up its last trainer.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gpucells.analysis.trainer_count import most_trainers
from gpucells.core import waits
from gpucells.core.cells import Obstacle
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.isolation import lightning_loggers
from gpucells.model import paths
from gpucells.model.claims import Cause, Conflict
from gpucells.model.context import on_behalf_of
from gpucells.model.modules import own_file

_PACKAGES = frozenset({"lightning", "pytorch_lightning"})


@dataclass(slots=True)
class _Progress:
    expected: float
    set_up: int = 0


class LogVersions:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._progress: dict[int, _Progress] = {}  # by task
        lightning_loggers.watch(
            core.patches,
            lambda folder: core.shielded(lambda: self.await_turn(folder)),
            lambda: core.shielded(self.note_trainer),
        )

    def may_wait(self, task: Task) -> bool:
        claims = task.cell.claims
        has_lightning = any(name in sys.modules or name in claims.libraries for name in _PACKAGES)
        return has_lightning and bool(claims.files_written or claims.undescribed)

    def await_turn(self, folder: str) -> None:
        """For the cell that this thread works for."""
        core, conflict = self._core, Conflict(Cause.LOG_VERSION, paths.shown(folder))

        def find() -> list[Obstacle]:
            return [Obstacle(task.cell, conflict) for task in self._earlier() if self._may_add(task, folder)]

        waits.here(core).wait(find)

    def _earlier(self) -> Iterator[Task]:
        ours = self._core.caller()
        for task in reversed(self._core.live.values()):
            if task.cell.parent is None:
                if ours is None or task.number < ours.cell.order:
                    yield task
            elif ours and task.cell.parent is ours.cell.parent and task.cell.index < ours.cell.index:
                yield task

    def _may_add(self, task: Task, folder: str) -> bool:
        if (progress := self._progress.get(task.number)) and progress.set_up == progress.expected:
            return False
        claims = (task.cell.parent or task.cell).claims
        is_unknown = claims.undescribed.partition(".")[0] in _PACKAGES
        return is_unknown or any(paths.may_overlap(folder, pattern) for pattern in claims.files_written)

    def note_trainer(self) -> None:
        """The loggers of one more trainer of this thread's task have their folders."""
        core = self._core
        if (task := core.caller()) is None or (body := task.body) is None:
            return
        if task.number not in self._progress:
            given = {id(v.value) for v in list(task.cell.inputs.values()) if _is_trainer(v.value)}
            with on_behalf_of(None):  # it is not the task that reads their files
                made = most_trainers(body.source.statements, _users_code(core.notebook.to_python))
            self._progress[task.number] = _Progress(made + len(given))
            core.atomically(lambda: body.on_finish.append(lambda: self._progress.pop(task.number, None)))
        self._progress[task.number].set_up += 1
        core.nudge(task.number)


def _is_trainer(value: object) -> bool:
    names = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(value).__mro__)
    return any(f"{package}.Trainer" == name for name in names for package in _PACKAGES)


def _users_code(to_python: Callable[[str], str]) -> Iterator[ast.AST]:
    for entry in linecache.cache.copy().values():
        if len(entry) == 4 and entry[1] is None:  # a cell has no time of modification
            yield _parsed("".join(line for line in entry[2] if not line.startswith("%%")), to_python)
    for path in filter(None, map(own_file, list(sys.modules.values()))):
        if path.endswith(".py"):
            yield _parsed("".join(linecache.getlines(path)), str)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str, to_python: Callable[[str], str]) -> ast.AST:
    try:
        return ast.parse(to_python(text))
    except (SyntaxError, ValueError):  # it cannot have run
        return ast.Pass()
