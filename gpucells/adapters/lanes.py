"""The streams that tasks lease."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass, field
from typing import Any

from gpucells.adapters import green
from gpucells.model.errors import CannotPlace
from gpucells.model.patches import loaded

# torch deals streams from a pool of 32 per device and priority, so a 33rd would be the first again.
STREAMS_PER_DEVICE = 32


@dataclass(eq=False, slots=True)
class Lane:
    """A stream that torch and CuPy share."""

    index: int  # of the device
    number: int  # among the device's lanes
    stream: Any
    priority: int
    groups: frozenset[int] = frozenset()  # of multiprocessors, if it is confined to some
    tenants: list[str] = field(default_factory=list)
    exclusive: bool = False
    cupy_stream: Any = None


class Lanes:
    def __init__(self) -> None:
        self._lanes: dict[int, list[Lane]] = {}
        self._splits: dict[int, green.Split] = {}
        self._lock = threading.RLock()

    def split(self, index: int) -> green.Split:
        with self._lock:
            if index not in self._splits:
                self._splits[index] = green.Split(index)
            return self._splits[index]

    def lease(self, index: int, tenant: str, urgent: bool, sms: int | None, exclusive: bool) -> Lane:
        """The first free stream, so that few streams build up a cache. Past the limit, they are shared."""
        priority = -int(urgent)  # no stream has a lower priority than the default
        with self._lock:
            lanes = self._lanes.setdefault(index, [])
            if sms:
                lane = self._confined(index, priority, sms)
            else:
                alike = [lane for lane in lanes if lane.priority == priority and not lane.groups]
                free = next((lane for lane in alike if not lane.tenants), None)
                lane = free or self._another(index, priority, alike, exclusive)
            lane.tenants.append(tenant)
            lane.exclusive = exclusive and len(lane.tenants) == 1
            return lane

    def of(self, index: int) -> list[Lane]:
        with self._lock:
            return list(self._lanes.get(index, ()))

    def release(self, lane: Lane, tenant: str) -> None:
        with self._lock:
            lane.tenants.remove(tenant)

    def _another(self, index: int, priority: int, alike: list[Lane], exclusive: bool) -> Lane:
        cuda = loaded("torch").cuda
        if len(alike) < STREAMS_PER_DEVICE:
            return self._add(index, cuda.Stream(index, priority), priority)
        sharable = [lane for lane in alike if not lane.exclusive]
        if exclusive or not sharable:  # memory is told by stream, and a limit must not hit another task
            with contextlib.suppress(ImportError, AttributeError, RuntimeError), cuda.device(index):
                flags = int(green.driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
                handle = int(green.call("cuStreamCreate", flags)[0])
                return self._add(index, cuda.ExternalStream(handle, index), priority)
        return min(sharable or alike, key=lambda lane: len(lane.tenants))

    def _confined(self, index: int, priority: int, sms: int) -> Lane:
        split, lanes = self.split(index), self._lanes[index]
        count = split.groups_for(sms)
        holders = [lane for lane in lanes if lane.groups and lane.tenants]
        free = set(range(split.count)).difference(*(lane.groups for lane in holders))
        if len(free) < count:
            raise CannotPlace(
                f"--sms {sms} cannot be met: the multiprocessors are held by "
                f"{', '.join(lane.tenants[0] for lane in holders)}, which cannot go on before this task "
                "ends. Add --after to that task, or ask for fewer."
            )
        for lane in lanes:
            if len(lane.groups) == count and lane.groups <= free and lane.priority == priority:
                return lane
        groups = frozenset(sorted(free)[:count])
        stream = loaded("torch").cuda.ExternalStream(split.stream(groups, priority), index)
        return self._add(index, stream, priority, groups)

    def _add(self, index: int, stream: Any, priority: int, groups: frozenset[int] = frozenset()) -> Lane:
        lanes = self._lanes[index]
        lanes.append(Lane(index, len(lanes) + 1, stream, priority, groups))
        return lanes[-1]
