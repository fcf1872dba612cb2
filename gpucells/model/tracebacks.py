"""A task's error as a cell would show it, and without the frames that would keep tensors alive."""

from __future__ import annotations

import contextlib
import gc
import os
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from gpucells.model import forks

_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_formatting = forks.lock()  # IPython's formatter keeps state


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            yield each
            pending += [linked for linked in (each.__cause__, each.__context__) if linked is not None]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def trim(error: BaseException, filename: str) -> None:
    """Drop the frames above the cell, and gpucells' own below it."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    files = [entry.tb_frame.f_code.co_filename for entry in entries]
    # Code that the cell did not call itself, as a generator under --map, starts below our last frame.
    ours = [at for at, file in enumerate(files) if file.startswith(_PACKAGE)]
    start = files.index(filename) if filename in files else max(ours, default=-1) + 1
    if start == len(files):
        return
    kept = None
    for entry in reversed(entries[start:]):
        if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.with_traceback(kept)  # not by assignment, which a frozen data class refuses


def render(shell: Any, error: BaseException, for_debugger: bool = False) -> list[str]:
    try:
        if own := getattr(error, "_render_traceback_", None):
            return [*own(), *getattr(error, "__notes__", ())]
        if not any(isinstance(each, BaseExceptionGroup) for each in _chain(error)):
            with _formatting:
                formatter = shell.InteractiveTB
                before = getattr(formatter, "tb", None)
                try:
                    lines = formatter.structured_traceback(
                        type(error), error, error.__traceback__, tb_offset=0
                    )
                finally:
                    if not for_debugger:
                        formatter.tb = before  # or it would keep the frames until the next error
                return list(lines)
    except Exception:  # IPython too falls back on Python's own format
        pass
    return "".join(traceback.format_exception(error)).splitlines()


def release(error: BaseException) -> None:
    # A cleared frame still holds its function, and so all that this closes over.
    if sum(map(_clear_frames, _chain(error))):
        gc.collect()


def drop_variables(error: BaseException, filename: str) -> None:
    """For an error that is shown later. Its traceback keeps its lines."""
    for each in _chain(error):
        kept = each.__traceback__
        for frame, _ in traceback.walk_tb(kept):
            is_cell = (frame.f_code.co_filename, frame.f_code.co_name) == (filename, "<module>")
            if is_cell and frame.f_locals is not frame.f_globals:
                frame.f_locals.clear()
        _clear_frames(each)
        each.with_traceback(kept)


def _clear_frames(error: BaseException) -> bool:
    """The formatter has left them in reference cycles. Return whether any is of a closure."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    has_closures = any(frame.f_code.co_freevars for frame in frames)
    while frames and (caller := frames[0].f_back) and caller.f_code.co_filename.startswith(_PACKAGE):
        frames.insert(0, caller)
    for frame in frames:
        with contextlib.suppress(RuntimeError):  # still running
            frame.clear()
            frame.f_locals  # noqa: B018  # before 3.13 this is a copy, which reading it again empties
    error.with_traceback(None)
    return has_closures
