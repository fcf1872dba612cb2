"""What a task used: time and memory."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from gpucells.cuda.context import Cuda


class Stopwatch:
    def __init__(self) -> None:
        self._state: tuple[float, float | None] = 0.0, None  # one value, so that any thread can read it

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total if since is None else total + time.monotonic() - since

    @property
    def running(self) -> bool:
        return self._state[1] is not None

    def start(self) -> None:
        self._state = self.seconds, time.monotonic()

    def stop(self) -> None:
        self._state = self.seconds, None


@dataclass(slots=True)
class Usage:
    """Of a map or scatter: times are summed over the items, and the peak is the largest item's."""

    peak: int | None = None
    needed: int = 0  # the peak, and the allocation that then failed
    touched_gpu: bool | None = False  # None if that cannot be told
    python: float = 0.0  # seconds, less waits
    processor: float = 0.0  # of its own thread
    in_turns: float = 0.0  # seconds in which it and other cells took turns at the GIL
    short_of_cores: float = 0.0  # in which every core was busy, and it had less than one
    for_autocast: float = 0.0  # spent waiting for other cells to leave it
    drain: float = 0.0  # from the end of its Python to that of its GPU work
    polls: int = 0
    busy_polls: int = 0  # at which its stream had work
    shared_polls: int = 0  # at which another task's stream on its GPU had work too
    item_waits: int = 0  # how many items waited
    timeline_row: str | None = None  # "stream 2", "thread 1", "worker 1", "notebook"
    devices: dict[str, None] = field(default_factory=dict)

    def absorb(self, item: Usage) -> None:
        if item.peak is not None:
            self.peak = max(self.peak or 0, item.peak)
        self.needed = max(self.needed, item.needed)
        if item.touched_gpu is not False:
            self.touched_gpu = self.touched_gpu or item.touched_gpu
        self.python += item.python
        self.processor += item.processor
        self.in_turns += item.in_turns
        self.short_of_cores += item.short_of_cores
        self.shared_polls += item.shared_polls
        self.for_autocast += item.for_autocast
        self.drain += item.drain
        self.polls += item.polls
        self.busy_polls += item.busy_polls
        self.devices |= item.devices


class Timed:
    """What `%%time` prints. Not a generator, through which an error that refuses assignment cannot pass."""

    def __init__(self, cuda: Cuda, wanted: bool) -> None:
        self._cuda = cuda
        self._wanted = wanted

    def __enter__(self) -> None:
        self._began = time.thread_time(), time.perf_counter()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._wanted and failure is None:
            if fence := self._cuda.fence():
                self._cuda.wait_for(fence)
            processor, wall = time.thread_time() - self._began[0], time.perf_counter() - self._began[1]
            print(f"CPU times: total: {processor:.3g} s\nWall time: {wall:.3g} s")
