"""Cells that fight over the GIL take turns at it, each for a while.

Turns are kept only while they get more done, and one that waits loses its turn, so cells that wait for each
other still meet.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from gpucells.core.hooks import Feature, Proceed
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.core.usage import Usage
from gpucells.execute.interrupter import Interrupter
from gpucells.gil import clocks, openmp
from gpucells.gil.contention import FIGHTING, IDLE, LOOK, CellThread, cores_for, find_contenders, look
from gpucells.gil.suspend import Suspender, can_suspend
from gpucells.model import forks
from gpucells.model.faults import start_thread, survive
from gpucells.model.free_threading import has_gil
from gpucells.rng.libraries.torch import is_drawing

SWITCH_INTERVAL = 0.0005  # seconds that pure Python keeps the GIL from a waiting thread. Python's is 0.005
_TURN, _ROUND = 0.075, 1.5  # seconds
# Seconds between looks at a turn. Each takes the GIL from the holder, so they get rarer while it stays busy.
_TICK, _LONGEST_TICK = 0.02, 0.08
_CYCLE = 0.5  # seconds that a few tasks share out between them, since each change of turn starts cold
_WORTH_OVERLAP = 1.15  # cores' worth of work
_JOB = "let cells take turns at the GIL"


class TurnTaking(Feature):
    def __init__(self, core: Core) -> None:
        self._core = core
        self._threads: set[CellThread] = set()
        self._rotation: list[CellThread] = []  # those that take turns now
        self._lock = forks.rlock()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.local()
        self._watching = False
        self._users = 0
        self._workers: set[Callable[[int], object]] = set()  # they want cores, but not this GIL
        self._busy = 0  # the cores that the threads used at the last look
        self._interval = sys.getswitchinterval()

    def attempt(self, task: Task, proceed: Proceed) -> None:
        body = task.body
        assert body is not None
        leave = self._join(task.usage, body.interrupter, lambda: body.ending)
        try:
            proceed()
        finally:
            leave()

    def plain_cell(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(self._join())

    def idle(self) -> None:
        openmp.dismiss_team()

    def _join(
        self,
        usage: Usage | None = None,
        interrupter: Interrupter | None = None,
        is_stopping: Callable[[], object] = bool,
    ) -> Callable[[], None]:
        """On the cell's thread. Return how to leave. A plain cell gives no arguments."""
        thread = None
        if clocks.AVAILABLE and not getattr(self._thread, "joined", False):  # one cell can run another
            if not hasattr(self._thread, "suspender"):
                self._thread.suspender, self._thread.clock = (
                    Suspender(openmp.dismiss_team),
                    clocks.ThreadClock(),
                )
            thread = CellThread(self._thread.suspender, self._thread.clock, usage, is_stopping)
            thread.suspender.may_stop = lambda: (
                not (is_stopping() or self._keeps_others_out())
                and (interrupter is None or interrupter.is_exposed_here())
            )
            if interrupter:  # by then a retry may have begun
                thread.suspender.cancel_again = lambda: interrupter.request() if is_stopping() else None
            self._thread.joined = True
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._interval = sys.getswitchinterval()
                sys.setswitchinterval(min(self._interval, SWITCH_INTERVAL))
            if thread:
                self._threads.add(thread)
            self._start_watching()
        return lambda: self._leave(thread)

    def join_from(self, tell_worker: Callable[[int], object]) -> Callable[[], object]:
        """For a worker on this machine, which is told how many cores others use. Return how to leave."""
        if not clocks.AVAILABLE:
            return bool

        def update(change: Callable[[Any], object]) -> None:
            with self._lock:
                change(tell_worker)
                self._tell_workers(self._busy)
                self._start_watching()

        update(self._workers.add)
        return lambda: update(self._workers.remove)

    def _tell_workers(self, busy: int) -> None:
        with self._lock:
            self._busy = busy
            for tell in self._workers:
                tell(busy + len(self._workers) - 1)

    @property
    def _has_several(self) -> bool:
        return len(self._threads) + len(self._workers) > 1

    def _start_watching(self) -> None:
        if self._has_several and not self._watching:
            self._watching = survive(_JOB, lambda: start_thread("gpucells turns", self._run))

    def _run(self) -> None:
        if not survive(_JOB, self._watch):
            with self._lock:
                self._watching = False  # the next cell to join tries again

    def _keeps_others_out(self) -> bool:
        is_locked = self._core.is_locked_here() or self._lock._is_owned()  # type: ignore[attr-defined]
        return is_locked or is_drawing() or self._core.autocast.is_held_here()

    def _leave(self, thread: CellThread | None) -> None:
        with self._lock:
            self._users -= 1
            if (
                not self._users and round(sys.getswitchinterval(), 6) == SWITCH_INTERVAL
            ):  # or it is the user's
                sys.setswitchinterval(self._interval)
            if thread:
                self._thread.joined = False
                thread.suspender.may_stop, thread.suspender.cancel_again = bool, None
                self._threads.remove(thread)
                if thread in self._rotation:
                    self._rotation.remove(thread)
                    thread.suspender.release()
                    self._wake.put(None)

    def _watch(self) -> None:
        pause = LOOK
        spin_limit = openmp.SpinLimit()  # which ends with this thread
        while True:
            with self._lock:
                if not self._has_several:
                    self._tell_workers(0)
                    self._watching = False
                    return
                threads = list(self._threads)
            busy, sleep_rate = look(threads, pause)
            spin_limit.expect(len(self._workers) + cores_for(sorted(busy.values())[:-1]))
            self._tell_workers(cores_for(busy.values()))  # again and again, since one may yet load OpenMP
            contenders, done = (
                find_contenders([*busy]) if sleep_rate > 2 * FIGHTING and has_gil() else ([], 0.0)
            )
            pause = min(2 * pause, 4 * LOOK)
            while len(contenders) > 1 and done < _WORTH_OVERLAP and has_gil() and can_suspend():
                spin_limit.expect(
                    len(self._workers) + cores_for([busy[each] for each in busy.keys() - contenders])
                )
                self._take_turns(contenders, done)
                contenders, done = find_contenders([*self._threads.copy()])
                pause = LOOK
            del threads, busy, contenders

    def _take_turns(self, contenders: list[CellThread], done_side_by_side: float) -> None:
        with self._lock:
            self._rotation = rotation = [each for each in contenders if each in self._threads]
        holder, end = None, time.monotonic() + _ROUND
        try:
            while len(waiting := rotation.copy()) > 1 and (began := time.monotonic()) < end and has_gil():
                # Somebody is waiting for a plain cell, so it gets every other turn.
                others = (each for each in waiting if each is not holder)
                holder = min(others, key=lambda each: (each.usage is not None, each.last_turn))
                sleeps = clocks.sleeps_of_all_threads()
                length = max(_TURN, _CYCLE / len(waiting) * all(each.usage for each in waiting))
                self._judge(holder, self._turn(holder, length) >= 0.75 * min(1, done_side_by_side))
                holder.last_turn = now = time.monotonic()
                for each in waiting:
                    if each.usage:
                        each.usage.in_turns += now - began
                is_noisy = clocks.sleeps_of_all_threads() - sleeps > 4 * FIGHTING * (now - began)
                if is_noisy and any(each.may_fight(now) for each in self._threads.copy() - {*waiting}):
                    return  # a newcomer may be fighting with whoever has the turn
        finally:
            with self._lock:
                self._rotation = []
                for each in rotation:
                    each.suspender.release()

    def _turn(self, holder: CellThread, length: float) -> float:
        """Return how much of a core it used."""
        began = at = time.monotonic()
        first = seen = holder.clock.seconds()
        tick = 0.0
        while at - began < length:
            with self._lock:  # under which the threads in the rotation are alive
                if holder not in self._rotation or len(self._rotation) < 2:
                    return 1.0
                for each in self._rotation:
                    if each is holder or each.is_stopping():
                        each.suspender.release()
                    else:
                        each.suspender.apply()
                is_alone = all(each.suspender.stopped for each in self._rotation if each is not holder)
            tick = max(_TICK, min(4 * tick * is_alone, _LONGEST_TICK, began + length - at))
            with contextlib.suppress(Empty):
                self._wake.get(timeout=tick)
                continue
            before, was, at, seen = at, seen, time.monotonic(), holder.clock.seconds()
            if seen - was < IDLE * (at - before):
                return 0.0
        return (seen - first) / (at - began)

    def _judge(self, holder: CellThread, used_its_turn: bool) -> None:
        holder.excused_for = LOOK if used_its_turn else min(2 * holder.excused_for, _ROUND)
        with self._lock:
            if not used_its_turn and holder in self._rotation:
                holder.excused_until = time.monotonic() + holder.excused_for
                self._rotation.remove(holder)
