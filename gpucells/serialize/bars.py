"""A progress bar is stored without its stream or widget, and comes back closed, with its counts.

Stored entries name this module's functions and classes, so those keep their names and arguments.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from gpucells.model.errors import VariableLost

_DISPLAY = ("fp", "sp", "dynamic_ncols")
_FOR_ASYNC = ("iterable_iterator", "iterable_next")  # `tqdm.auto` keeps these in every bar


def reduce(thing: Any, can_store: Callable[[object], bool]) -> tuple[Any, ...] | None:
    cls = type(thing)
    if issubclass(cls, getattr(sys.modules.get("tqdm.std"), "tqdm", ())):
        attributes = vars(thing) | dict.fromkeys((*_DISPLAY, *_FOR_ASYNC)) | {"disable": True}
        if attributes.pop("container", None) is not None:  # its widgets
            attributes["disp"] = _show_nothing
        if thing.disable and not can_store(thing.iterable):  # its loop has ended
            attributes["iterable"] = _LostItems()
        return object.__new__, (cls,), attributes
    if cls is getattr(sys.modules.get("rich.progress"), "Progress", None) and not thing.live.is_started:
        return _stopped, (cls, [(t.description, t.total, t.completed, t.fields) for t in thing.tasks])
    return None


def _show_nothing(*args: object, **kwargs: object) -> None:
    pass


def _stopped(cls: Any, tasks: list[tuple[str, float | None, float, dict[str, Any]]]) -> Any:
    progress = cls(disable=True)
    for description, total, completed, fields in tasks:
        progress.update(progress.add_task(description, total=total, **fields), completed=completed)
    return progress


class _LostItems:
    def __iter__(self) -> NoReturn:
        raise VariableLost(
            "This progress bar came from the cache, without the iterator that its loop went over. "
            "Run the cell that makes it without --cache."
        )
