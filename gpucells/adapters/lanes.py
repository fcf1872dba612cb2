"""The streams that cells work on while there are tasks.

They are not from torch's pool, which deals the same 32 to everyone. And unlike those, they are ordered
both ways with stream 0, on which extensions and numba launch, while they still overlap each other.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

from gpucells.adapters import green, native
from gpucells.model import forks
from gpucells.model.errors import CannotPlace
from gpucells.model.patches import loaded


@dataclass(eq=False, slots=True)
class Lane:
    """A stream that torch and CuPy share. It is never destroyed: their allocators remember it."""

    index: int  # of the device
    number: int  # among the device's lanes; 0 for the common one
    stream: Any
    priority: int = 0
    groups: frozenset[int] = frozenset()  # of multiprocessors, if it is confined to some
    tenant: str | None = None
    thread: threading.Thread | None = None  # that of its latest tenant
    users: set[int] = field(default_factory=set)  # the threads that are working on it
    cupy_stream: Any = None

    @property
    def key(self) -> tuple[int, int]:
        return self.index, self.stream.cuda_stream


class Lanes:
    def __init__(self) -> None:
        self._leased: dict[int, list[Lane]] = {}
        self._common: dict[int, Lane] = {}
        self._splits: dict[int, green.Split] = {}
        self._lock = forks.rlock()

    def split(self, index: int) -> green.Split:
        with self._lock:
            if index not in self._splits:
                self._splits[index] = green.Split(index)
            return self._splits[index]

    def common(self, index: int) -> Lane:
        """For plain cells, and for tasks that were placed on another device."""
        with self._lock:
            if index not in self._common:
                self._common[index] = Lane(index, 0, _new_stream(index, 0))
            return self._common[index]

    def lease(self, index: int, tenant: str, urgent: bool, sms: int | None) -> Lane:
        """A stream stays with one thread, because torch keeps a cuBLAS workspace for each pair of them."""
        priority = -int(urgent)  # no stream has a lower priority than the default
        with self._lock:
            lanes = self._leased.setdefault(index, [])
            lane = self._confined(index, priority, sms) if sms else _free(lanes, priority)
            lane = lane or self._add(index, _new_stream(index, priority), priority)
            lane.tenant, lane.thread = tenant, threading.current_thread()
            return lane

    def of(self, index: int) -> list[Lane]:
        with self._lock:
            common = [self._common[index]] if index in self._common else []
            return common + self._leased.get(index, [])

    def has(self, key: tuple[int, int]) -> bool:
        return any(lane.key == key for lane in self.of(key[0]))

    def _confined(self, index: int, priority: int, sms: int) -> Lane:
        split, lanes = self.split(index), self._leased[index]
        count = split.groups_for(sms)
        holders = [lane for lane in lanes if lane.groups and lane.tenant]
        free = set(range(split.count)).difference(*(lane.groups for lane in holders))
        if len(free) < count:
            raise CannotPlace(
                f"--sms {sms} cannot be met: the multiprocessors are held by "
                f"{', '.join(lane.tenant or '' for lane in holders)}, which cannot go on before this task "
                "ends. Add --after to that task, or ask for fewer."
            )
        for lane in lanes:
            if len(lane.groups) == count and lane.groups <= free and lane.priority == priority:
                return lane
        groups = frozenset(sorted(free)[:count])
        stream = loaded("torch").cuda.ExternalStream(split.stream(groups, priority), index)
        return self._add(index, stream, priority, groups)

    def _add(self, index: int, stream: Any, priority: int, groups: frozenset[int] = frozenset()) -> Lane:
        lanes = self._leased[index]
        lanes.append(Lane(index, len(lanes) + 1, stream, priority, groups))
        return lanes[-1]


def _free(lanes: list[Lane], priority: int) -> Lane | None:
    """This thread's own, or else one whose thread has ended."""
    free = [lane for lane in lanes if lane.priority == priority and not (lane.groups or lane.tenant)]
    own = (lane for lane in free if lane.thread is threading.current_thread())
    orphans = (lane for lane in free if not (lane.thread and lane.thread.is_alive()))
    return next(own, None) or next(orphans, None)


def _new_stream(index: int, priority: int) -> Any:
    cuda = loaded("torch").cuda
    with cuda.device(index):
        return cuda.ExternalStream(native.blocking_stream(priority), index)
