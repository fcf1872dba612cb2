"""A task's error as a cell would show it, and without the frames that would keep tensors alive."""

from __future__ import annotations

import contextlib
import gc
import os
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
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


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def entries(error: BaseException) -> list[TracebackType]:
    found, entry = [], error.__traceback__
    while entry is not None:
        found.append(entry)
        entry = entry.tb_next
    return found


def from_cell(error: BaseException, filename: str) -> list[TracebackType]:
    """Without the frames above the cell, and gpucells' own below it."""
    found = entries(error)
    files = [entry.tb_frame.f_code.co_filename for entry in found]
    # Code that the cell did not call itself, as a generator under --map, starts below our last frame.
    ours = [at for at, entry in enumerate(found) if is_ours(entry.tb_frame)]
    start = files.index(filename) if filename in files else max(ours, default=-1) + 1
    return [entry for entry in found[start:] if not is_ours(entry.tb_frame)]


def trim(error: BaseException, filename: str) -> None:
    kept = None
    for entry in reversed(from_cell(error, filename)):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    if kept is not None:
        error.with_traceback(kept)  # not by assignment, which a frozen data class refuses


def render(shell: Any, error: BaseException) -> list[str]:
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
    while frames and (caller := frames[0].f_back) and is_ours(caller):
        frames.insert(0, caller)
    for frame in frames:
        with contextlib.suppress(RuntimeError):  # still running
            frame.clear()
            frame.f_locals  # noqa: B018  # before 3.13 this is a copy, which reading it again empties
    error.with_traceback(None)
    return has_closures
