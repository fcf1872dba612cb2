"""tqdm takes all open bars to be on one screen, and nests them. Here each cell is a screen."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.core.hooks import Feature
from gpucells.core.task import Task
from gpucells.model import forks
from gpucells.model.context import TaskContext, on_behalf_of, originating_task
from gpucells.patching import table
from gpucells.patching.patches import Patches


def _owner() -> TaskContext | None:
    task = originating_task()
    return None if task is None or task.foreground else task


class _Bars:
    """In place of the set of open bars. Going through it gives only those of the current cell."""

    def __init__(self, bars: weakref.WeakSet[Any]) -> None:
        self.owners: weakref.WeakKeyDictionary[Any, TaskContext | None] = weakref.WeakKeyDictionary()
        self._bars = bars

    def add(self, bar: Any) -> None:
        self.owners[bar] = _owner()
        self._bars.add(bar)

    def __iter__(self) -> Iterator[Any]:
        owner = _owner()
        return iter([bar for bar in self._bars if self.owners.get(bar) is owner])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getattr__(self, name: str) -> Any:
        """The monitor thread takes a `copy`, which has every cell's."""
        return getattr(self._bars, name)


class TqdmBars(Feature):
    def __init__(self, patches: Patches, has_cells: bool) -> None:
        self._patches = patches
        self._has_cells = has_cells
        self._locks: type | None = None
        patches.when_supported(table.TQDM_BARS, self._separate)

    def _separate(self, std: Any) -> None:
        self._locks = std.TqdmDefaultWriteLock
        forks.freed_in_child(std.TqdmDefaultWriteLock.th_lock)
        if not self._has_cells:
            return
        bars = _Bars(std.tqdm._instances)

        def refresh(original: Callable[..., object], bar: Any, *args: Any, **options: Any) -> object:
            if not isinstance(threading.current_thread(), std.TMonitor):
                return original(bar, *args, **options)
            with on_behalf_of(bars.owners.get(bar)):
                return original(bar, *args, **options)

        self._patches.set(std.tqdm, "_instances", bars)
        self._patches.wrap(std.tqdm, "refresh", refresh)
        self._patches.wrap(std.TMonitor, "__init__", _for_all_cells)

    def start(self, task: Task, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(self._unlock)

    def _unlock(self) -> None:
        """tqdm keeps its lock if it is interrupted while it draws, and other threads' bars would hang."""
        for name in ("th_lock", "mp_lock"):
            if lock := getattr(self._locks, name, None):
                with contextlib.suppress(RuntimeError, AssertionError):  # once this thread does not hold it
                    while True:
                        lock.release()


def _for_all_cells(start: Callable[..., None], *args: Any, **options: Any) -> None:
    with on_behalf_of(None):
        start(*args, **options)
