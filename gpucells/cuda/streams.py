"""The streams that cells work on while there are tasks.

They are not from torch's pool, which gives the same 32 to everyone. And unlike those, they are ordered
both ways with stream 0, on which extensions and numba launch, while they still overlap each other.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import Any

from gpucells.cuda import green, native
from gpucells.model import forks
from gpucells.model.errors import CannotPlace
from gpucells.patching.patches import loaded


@dataclass(eq=False, slots=True)
class Stream:
    """A stream that torch and CuPy share. It is never destroyed: their allocators remember it."""

    index: int  # of the device
    number: int  # among the device's streams; 0 for the common one
    torch_stream: Any
    priority: int = 0
    groups: frozenset[int] = frozenset()  # of multiprocessors, if it is confined to some
    owner: str | None = None
    thread: threading.Thread | None = None  # that of its latest owner
    users: set[int] = field(default_factory=set)  # the threads that are working on it
    cupy_stream: Any = None

    @property
    def key(self) -> tuple[int, int]:
        return self.index, self.torch_stream.cuda_stream


class StreamPool:
    def __init__(self) -> None:
        self._leased: dict[int, list[Stream]] = {}
        self._common: dict[int, Stream] = {}
        self._splits: dict[int, green.Split] = {}
        self._lock = forks.rlock()

    def split(self, index: int) -> green.Split:
        with self._lock:
            if index not in self._splits:
                self._splits[index] = green.Split(index)
            return self._splits[index]

    def common(self, index: int) -> Stream:
        """For plain cells, and for tasks that were placed on another device."""
        with self._lock:
            if index not in self._common:
                self._common[index] = Stream(index, 0, _new_stream(index, 0))
            return self._common[index]

    def lease(self, index: int, owner: str, urgent: bool, sms: int | None) -> Stream:
        """A stream stays with one thread, because torch keeps a cuBLAS workspace for each pair of them."""
        priority = -int(urgent)  # no stream has a lower priority than the default
        with self._lock:
            streams = self._leased.setdefault(index, [])
            stream = self._confined(index, priority, sms) if sms else _free(streams, priority)
            stream = stream or self._add(index, _new_stream(index, priority), priority)
            stream.owner, stream.thread = owner, threading.current_thread()
            return stream

    def of(self, index: int) -> list[Stream]:
        with self._lock:
            common = [self._common[index]] if index in self._common else []
            return common + self._leased.get(index, [])

    def has(self, key: tuple[int, int]) -> bool:
        return any(stream.key == key for stream in self.of(key[0]))

    def _confined(self, index: int, priority: int, sms: int) -> Stream:
        split, streams = self.split(index), self._leased[index]
        count = split.groups_for(sms)
        holders = [stream for stream in streams if stream.groups and stream.owner]
        free = set(range(split.count)).difference(*(stream.groups for stream in holders))
        if len(free) < count:
            raise CannotPlace(
                f"--sms {sms} cannot be met: the multiprocessors are held by "
                f"{', '.join(stream.owner or '' for stream in holders)}, which cannot go on before this task "
                "ends. Add --after to that task, or ask for fewer."
            )
        for stream in streams:
            if len(stream.groups) == count and stream.groups <= free and stream.priority == priority:
                return stream
        groups = frozenset(sorted(free)[:count])
        confined = loaded("torch").cuda.ExternalStream(split.stream(groups, priority), index)
        return self._add(index, confined, priority, groups)

    def _add(self, index: int, stream: Any, priority: int, groups: frozenset[int] = frozenset()) -> Stream:
        streams = self._leased[index]
        streams.append(Stream(index, len(streams) + 1, stream, priority, groups))
        return streams[-1]


def _free(streams: list[Stream], priority: int) -> Stream | None:
    """This thread's own, or else one whose thread has ended."""
    free = [
        stream for stream in streams if stream.priority == priority and not (stream.groups or stream.owner)
    ]
    own = (stream for stream in free if stream.thread is threading.current_thread())
    orphans = (stream for stream in free if not (stream.thread and stream.thread.is_alive()))
    return next(own, None) or next(orphans, None)


def _new_stream(index: int, priority: int) -> Any:
    cuda = loaded("torch").cuda
    with cuda.device(index):
        return cuda.ExternalStream(native.new_stream(priority, blocking=True), index)
