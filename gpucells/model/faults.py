"""Errors in gpucells' own threads and bookkeeping, which must not leave anyone waiting."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable

from gpucells.model.errors import GPUCellsError, describe

_log = logging.getLogger("gpucells")
_reported: set[tuple[str, type]] = set()


def survive(what: str, work: Callable[[], object]) -> bool:
    """For work that no result depends on. Return whether it went well."""
    try:
        work()
    except Exception as error:
        if (what, type(error)) not in _reported:  # once, as it may come many times a second
            _reported.add((what, type(error)))
            # As text: a handler that kept the traceback would keep all that its frames hold.
            _log.warning("gpucells could not %s (%s). The tasks go on.", what, describe(error))
        return False
    return True


def internal_error(what: str, error: BaseException) -> GPUCellsError:
    """For work that a task's result does depend on."""
    if isinstance(error, GPUCellsError):
        return error
    return GPUCellsError(
        f"gpucells could not {what} ({describe(error)}). That is a bug in gpucells. Run the cell again."
    )


def start_thread(name: str, work: Callable[[], object]) -> None:
    """A daemon that belongs to no task."""
    try:
        # In an empty context, since on free-threaded Python it would inherit this thread's.
        contextvars.Context().run(threading.Thread(target=work, name=name, daemon=True).start)
    except (RuntimeError, MemoryError) as error:
        raise GPUCellsError(
            f"The system gave gpucells no new thread ({describe(error)}). End some threads or processes, "
            "lower GPUCells.max_parallel, or raise the limit (`ulimit -u`, or a container's on processes)."
        ) from None
