"""Keep work that is only for show within a share of one core."""

from __future__ import annotations

import time

_SHARE_WHEN_IDLE = 0.1
_SAVINGS_WHEN_IDLE = 0.25  # seconds


class Throttle:
    """Processor time is earned as wall time passes, and spent by working. For one thread at a time."""

    def __init__(self, share: float, savings: float) -> None:
        """While tasks run, it earns this share of the wall time and can save up this many seconds."""
        self._terms = share, savings
        self._credit = _SAVINGS_WHEN_IDLE
        self._at = time.monotonic()

    def credit(self, tasks_run: bool) -> float:
        """The seconds that may be spent now. Below zero after overspending."""
        share, savings = self._terms if tasks_run else (_SHARE_WHEN_IDLE, _SAVINGS_WHEN_IDLE)
        before, self._at = self._at, time.monotonic()
        self._credit = min(savings, self._credit + (self._at - before) * share)
        return self._credit

    def spend(self, seconds: float) -> None:
        self._credit -= seconds
