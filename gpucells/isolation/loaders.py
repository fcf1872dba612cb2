"""A loader's dead worker fails the cell that uses it. torch raises on the main thread, in any cell."""

from __future__ import annotations

import contextlib
import re
import weakref
from typing import Any

from gpucells.isolation.children import may_serve_tasks
from gpucells.model.context import background_task
from gpucells.patching import table
from gpucells.patching.patches import Patches

# For each iterator that a task used last, what torch has said of a dead worker.
_Deaths = weakref.WeakKeyDictionary[Any, str]


def guard(patches: Patches, torch: Any) -> None:
    if table.LOADER_WORKERS.holds():
        data, deaths = torch.utils.data, _Deaths()
        _follow_users(patches, data.dataloader._MultiProcessingDataLoaderIter, deaths)
        _keep_from_main_thread(patches, data._utils.signal_handling, deaths)


def _follow_users(patches: Patches, iterator: Any, deaths: _Deaths) -> None:
    start, get = iterator.__init__, iterator._try_get_data

    def start_workers(self: Any, loader: Any) -> None:
        if background_task():
            deaths[self] = ""
        with may_serve_tasks() if loader.persistent_workers else contextlib.nullcontext():
            start(self, loader)

    def get_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if death := deaths.pop(self, ""):
            raise RuntimeError(death)
        if background_task():
            deaths[self] = ""
        try:
            return get(self, *args, **kwargs)
        except Exception as error:  # torch's own polling has found it, and knows less
            if death := deaths.get(self, ""):
                error.add_note(death)
            raise

    patches.set(iterator, "__init__", start_workers)
    patches.set(iterator, "_try_get_data", get_batch)


def _keep_from_main_thread(patches: Patches, handling: Any, deaths: _Deaths) -> None:
    check = handling._error_if_any_worker_fails

    def check_for_this_thread() -> None:
        """torch's handler of SIGCHLD calls it. Each call reports one loader, once."""
        while True:
            try:
                return check()  # type: ignore[no-any-return]
            except RuntimeError as error:
                pids = re.findall(r"pid (\d+)", str(error))
                in_tasks = (reference() for reference in deaths.keyrefs())
                owner = next((each for each in in_tasks if _has_worker(each, pids)), None)
                if owner is None:
                    raise
                deaths[owner] = str(error)

    patches.set(handling, "_error_if_any_worker_fails", check_for_this_thread)


def _has_worker(iterator: Any, pids: list[str]) -> bool:
    return any(str(worker.pid) in pids for worker in getattr(iterator, "_workers", ()))
