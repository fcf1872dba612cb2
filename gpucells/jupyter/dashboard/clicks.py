"""A widget's button reports a double click as two clicks, and by the second another row may be under it."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

from gpucells.jupyter.client import Request

_DOUBLE_CLICK = timedelta(seconds=0.7)


def without_double_clicks(shell: Any, action: Callable[[int], None]) -> Callable[[int], None]:
    """It goes by the page's clock: a busy kernel hears clicks together that were made long apart."""
    latest: datetime | None = None

    def click(run: int) -> None:
        nonlocal latest
        at = Request.current(shell).header.get("date")
        if latest and at and abs(at - latest) < _DOUBLE_CLICK:
            return
        latest = at
        action(run)

    return click
