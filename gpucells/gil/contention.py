"""Measure how running cells compete for the GIL and for cores.

A small operator gives up the GIL for microseconds, and taking it back from another thread costs more than
that. Such threads sleep thousands of times a second, which is how they are found.
"""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gpucells.core.usage import Usage
from gpucells.gil import clocks
from gpucells.gil.suspend import Suspender

LOOK = 0.025  # seconds
FIGHTING = 400  # sleeps a second, of one thread
IDLE = 0.2  # of a core
_AT_WORK = 0.002  # seconds on a core. Starting a cell takes less, and as many sleeps as a fight


@dataclass(eq=False, slots=True)
class CellThread:
    """A cell whose thread may be held."""

    suspender: Suspender
    clock: clocks.ThreadClock
    usage: Usage | None  # None for a plain cell
    is_stopping: Callable[[], object]
    used_before: float = field(default_factory=time.thread_time)  # by its thread, on which this is made
    last_turn: float = 0.0
    excused_until: float = 0.0
    excused_for: float = LOOK
    queued: tuple[float, float] | None = None  # when it was last asked, and its seconds in line by then

    def may_fight(self, now: float) -> bool:
        return self.excused_until < now and self.clock.seconds() - self.used_before > _AT_WORK

    def share_queued(self) -> float:
        """How much of the time since the last call it was ready to run, and had no core."""
        before, self.queued = self.queued, (time.monotonic(), self.clock.seconds_queued())
        return (self.queued[1] - before[1]) / (self.queued[0] - before[0]) if before else 0.0


def look(threads: list[CellThread], seconds: float) -> tuple[dict[CellThread, float], float]:
    """Those that ran meanwhile with their shares of a core, and the sleeps a second of the whole process."""
    began, sleeps, used = time.monotonic(), clocks.sleeps_of_all_threads(), time.process_time()
    before = [each.clock.seconds() for each in threads]
    time.sleep(seconds)
    elapsed = time.monotonic() - began
    shares = {
        each: (each.clock.seconds() - then) / elapsed for each, then in zip(threads, before, strict=True)
    }
    fills_the_cores = (time.process_time() - used) / elapsed > 0.85 * clocks.cores()
    for each, share in shares.items():
        # Only its time in line shows that other processes have the cores.
        if each.usage and 0.05 < share < 0.7 and (fills_the_cores or each.share_queued() > IDLE):
            each.usage.short_of_cores += elapsed
    busy = {each: share for each, share in shares.items() if share > 0.005}
    return busy, (clocks.sleeps_of_all_threads() - sleeps) / elapsed


def cores_for(shares: Iterable[float]) -> int:
    return math.ceil(sum(shares) - IDLE)


def find_contenders(threads: list[CellThread]) -> tuple[list[CellThread], float]:
    """Those that fight, and the cores' worth of work that they get done side by side."""
    now = time.monotonic()
    if len(threads := [each for each in threads if each.may_fight(now)]) < 2:
        return [], 0.0
    before = list(map(_read, threads))
    cost = 1.5 * statistics.median(_cost_of_sleeping() for _ in range(9))  # waking a thread costs too
    contenders, done = [], 0.0
    for thread, then in zip(threads, before, strict=True):
        elapsed, used, sleeps = (new - old for new, old in zip(_read(thread), then, strict=True))
        if sleeps > FIGHTING * elapsed:
            contenders.append(thread)
            done += max(0, used - cost * sleeps) / elapsed
    return contenders, done


def _read(thread: CellThread) -> tuple[float, float, float]:
    sleeps = thread.clock.sleeps()
    return time.monotonic(), thread.clock.seconds(), sleeps


def _cost_of_sleeping() -> float:
    """It differs tenfold between machines."""
    began = time.thread_time()
    time.sleep(0.001)
    return time.thread_time() - began
