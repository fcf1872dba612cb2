"""A named task's progress. It is kept across retries, cancels and kernel restarts, until the task succeeds.

%%gputask train --retries 2
for epoch in range(gpucells.checkpoint.load(default=0), 100):
    ...
    gpucells.checkpoint.save(epoch + 1)
"""

from __future__ import annotations

from typing import Any

from gpucells.model import context as _context
from gpucells.model.errors import BadRequest as _BadRequest

__all__ = ["load", "save"]


def save(obj: object) -> None:
    """Replace the checkpoint with a copy of this object. If the disk fails, the earlier one stays."""
    _current().save(obj)


def load(default: object = None) -> Any:
    """The object that was last saved with the same values of what the task only reads, or else `default`.

    Tensors that were on a GPU come to the task's.
    """
    return _current().load(default)


def _current() -> _context.Progress:
    task = _context.current_task()
    if task is None or task.checkpoint is None:
        raise _BadRequest("gpucells.checkpoint works only in a task. Start the cell with `%%gputask NAME`.")
    return task.checkpoint()
