"""Device memory by task.

torch's is told by stream, from snapshots of its allocator. Between two snapshots, the peak comes from
the allocator's own log of its latest allocations. CuPy's is counted as it is allocated.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gpucells.model.devices import gpu_label
from gpucells.model.patches import Patches, loaded
from gpucells.model.units import MIB

LOG_LENGTH = 512  # entries for each device; reading more would cost a busy task too much
_OWN_SEGMENT = 20 * MIB  # a larger segment was made for a single allocation
_ROUNDING = 2 * MIB  # of such a segment

StreamKey = tuple[int, int]  # a device, and the stream's handle


@dataclass(slots=True)
class _Reading:
    """What a snapshot says about one stream."""

    blocks: dict[int, int] = field(default_factory=dict)  # sizes by address
    segments: dict[int, int] = field(default_factory=dict)
    log: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Pool:
    """An allocator's memory on one device."""

    tasks: dict[int, int] = field(default_factory=dict)  # what running tasks allocated: sizes by address
    others: int = 0  # the rest of what is allocated
    cache: int = 0

    def __add__(self, other: Pool) -> Pool:
        return Pool(self.tasks | other.tasks, self.others + other.others, self.cache + other.cache)


class _Account:
    """One task's use of one stream."""

    def __init__(self, before: _Reading) -> None:
        self.current = 0
        self._foreign = dict(before.blocks)  # left there by earlier tasks
        self._segments = set(before.segments)

    def own(self, now: _Reading) -> dict[int, int]:
        return {address: size for address, size in now.blocks.items() if address not in self._foreign}

    def update(self, now: _Reading, whole_log: bool) -> tuple[int, int]:
        """Return the least and the most that it has held since the last reading."""
        changes = []
        for event in now.log:
            if event["addr"] not in self._foreign or event["action"] == "alloc":
                changes.append(event["size"] if event["action"] == "alloc" else -event["size"])
            self._foreign.pop(event["addr"], None)
        self._foreign = dict(self._foreign.items() & now.blocks.items())
        self.current = sum(size for address, size in now.blocks.items() if address not in self._foreign)
        # Backwards, because the start of the log may be lost.
        held = list(itertools.accumulate(reversed(changes), operator.sub, initial=self.current))
        grown = [size for address, size in now.segments.items() if address not in self._segments]
        self._segments = set(now.segments)
        if whole_log:
            return min(held), max(held)
        return 0, max([*held, *(size - _ROUNDING for size in grown if size > _OWN_SEGMENT)])


class Meter:
    """One task's memory. With several GPUs, the figures are those of the fullest."""

    def __init__(self, accounts: dict[StreamKey, _Account], worker_device: str | None) -> None:
        self.accounts = accounts
        self.peak = 0  # supposing that torch and CuPy, between two samples, peaked together
        self.certain_peak = 0  # without supposing that
        self.complete = True  # no allocation can have gone unseen
        self.shared = False  # another task has used one of its streams meanwhile
        self.uses_cupy = False
        self._worker_device = worker_device
        self._in_worker = 0
        self._cupy: dict[int, int] = {}
        self._cupy_current = self._cupy_least = self._cupy_most = 0

    @property
    def current(self) -> int:
        return max(each.current for each in self.accounts.values()) + self._cupy_current + self._in_worker

    def current_on(self, device: str) -> int:
        held = [each.current for (index, _), each in self.accounts.items() if gpu_label(index) == device]
        return (sum(held) + self._cupy_current if held else 0) + self.in_worker_on(device)

    def in_worker_on(self, device: str) -> int:
        return self._in_worker if device == self._worker_device else 0

    def report(self, current: int, peak: int, index: int | None = None) -> None:
        """What the task holds in its worker."""
        self._in_worker = current
        self.peak, self.certain_peak = max(self.peak, peak), max(self.certain_peak, peak)

    def cupy_blocks(self) -> dict[int, int]:
        return self._cupy.copy()

    def note_cupy(self, address: int, size: int) -> None:
        """A size of zero is a free."""
        self._cupy_current += size - self._cupy.pop(address, 0)
        self._cupy_least = min(self._cupy_least, self._cupy_current)
        if size:
            self.uses_cupy = True
            self._cupy[address] = size
            self._cupy_most = max(self._cupy_most, self._cupy_current)

    def update(self, readings: dict[StreamKey, _Reading], whole_log: bool) -> None:
        cupy_least, cupy_most = self._cupy_least, self._cupy_most
        self._cupy_least = self._cupy_most = self._cupy_current
        ranges = [account.update(readings[key], whole_log) for key, account in self.accounts.items()]
        least, most = map(max, zip(*ranges, strict=True))
        self.peak = max(self.peak, most + cupy_most)
        self.certain_peak = max(self.certain_peak, most + cupy_least, least + cupy_most, self.current)


class Meters:
    def __init__(self, patches: Patches) -> None:
        self.idle_cache: Counter[int] = Counter()  # by device: bytes that torch could give back
        self._patches = patches
        self._lock = threading.Lock()
        self._open: set[Meter] = set()
        self._readings: defaultdict[StreamKey, _Reading] = defaultdict(_Reading)
        self._record: Callable[..., None] | None = None  # set while the allocator's log is ours
        self._cache: Counter[int] | None = Counter()  # by device; None if the allocator will not say
        self._prepared = False
        self._metered: set[StreamKey] = set()  # at any time

    @property
    def cupy_in_use(self) -> bool:
        with self._lock:
            return any(meter.uses_cupy for meter in self._open)

    def in_use(self, device: str) -> int:
        """By all running tasks, at the latest sample."""
        with self._lock:
            return sum(meter.current_on(device) for meter in self._open)

    def in_workers(self, device: str) -> int:
        """The part of that which is in workers."""
        with self._lock:
            return sum(meter.in_worker_on(device) for meter in self._open)

    def pools(self) -> dict[int, Pool] | None:
        """torch's, by device. It makes no call to CUDA."""
        with self._lock:
            # While a meter is open, samples are taken anyway. Another could wait for the allocator's
            # lock with the GIL held, and so stall every task.
            if not self._open:
                self._sample()
            if self._cache is None:
                return None
            owned: defaultdict[int, dict[int, int]] = defaultdict(dict)
            for meter in self._open:
                for key, account in meter.accounts.items():
                    owned[key[0]] |= account.own(self._readings[key])
            held: Counter[int] = Counter()
            for (device, _), reading in self._readings.items():
                held[device] += sum(reading.blocks.values())
            return {
                device: Pool(owned[device], size - sum(owned[device].values()), self._cache[device])
                for device, size in held.items()
            }

    def cupy_blocks(self) -> dict[int, dict[int, int]]:
        """What running tasks allocated, by device. A task with several GPUs has all on its first."""
        found: defaultdict[int, dict[int, int]] = defaultdict(dict)
        with self._lock:
            for meter in self._open:
                found[next(iter(meter.accounts))[0]] |= meter.cupy_blocks()
        return found

    def open(
        self, streams: Iterable[StreamKey], unwatched: bool = False, worker_device: str | None = None
    ) -> Meter:
        """`unwatched` streams may have been used since the last sample."""
        with self._lock:
            if not self._prepared:
                self._prepared = unwatched = True
                self._take_the_log()
            if unwatched:
                self._sample()
            meter = Meter({key: _Account(self._readings[key]) for key in streams}, worker_device)
            for other in self._open:
                if not other.accounts.keys().isdisjoint(meter.accounts):
                    other.shared = meter.shared = True
            self._open.add(meter)
            self._metered.update(meter.accounts)
            return meter

    def close(self, meter: Meter) -> None:
        with self._lock:
            self._sample()
            self._open.discard(meter)

    def sample(self) -> None:
        with self._lock:
            self._sample()

    def _sample(self) -> None:
        readings: defaultdict[StreamKey, _Reading] = defaultdict(_Reading)
        idle: Counter[int] = Counter()
        segments, logs = self._snapshot()
        cache: Counter[int] = Counter()
        for segment in segments or ():
            cache[segment["device"]] += segment["total_size"] - segment["allocated_size"]
            reading = readings[segment["device"], segment["stream"]]
            if not segment.get("is_expandable"):
                reading.segments[segment["address"]] = segment["total_size"]
            if not segment["active_size"]:
                idle[segment["device"]] += segment["total_size"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    reading.blocks[block["address"]] = block["requested_size"]
        for device, log in enumerate(logs or ()):
            for event in log:
                if event["action"] in ("alloc", "free_requested"):
                    readings[device, event["stream"]].log.append(event)
        whole_log = logs is not None and all(len(log) < LOG_LENGTH for log in logs)
        # Any of the tasks may have made a stream of its own.
        strays = any(reading.log and key[1] and key not in self._metered for key, reading in readings.items())
        for meter in self._open:
            meter.complete &= whole_log and not strays
            meter.update(readings, whole_log)
        self._readings, self.idle_cache = readings, idle
        self._cache = None if segments is None else cache

    def _snapshot(self) -> tuple[list[Any] | None, list[Any] | None]:
        cuda = loaded("torch").cuda
        with contextlib.suppress(RuntimeError):  # as under the cudaMallocAsync allocator
            if (record := self._record) is None:
                return cuda.memory_snapshot(include_traces=False), None
            snapshot = cuda.memory._snapshot()
            record(clear_history=True)
            return snapshot["segments"], snapshot["device_traces"]
        return None, None

    def _take_the_log(self) -> None:
        """It has one switch for the whole process, so a user who wants it gets it, before or later."""
        torch = loaded("torch")
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            if torch._C._cuda_isHistoryEnabled() or not hasattr(torch.cuda.memory, "_snapshot"):
                return
            switch = torch.cuda.memory._record_memory_history
            record = functools.partial(switch, enabled="all", context=None, max_entries=LOG_LENGTH)
            record(clear_history=True)
            self._record = record

            def give_up() -> None:
                with self._lock:
                    if self._record is not None:
                        self._record = None
                        switch(enabled=None)

            @functools.wraps(switch)
            def hand_over(*args: Any, **kwargs: Any) -> Any:
                give_up()
                return switch(*args, **kwargs)

            self._patches.set(torch.cuda.memory, "_record_memory_history", hand_over)
            self._patches.on_undo(give_up)


def cupy_hook(cupy: Any, meter: Meter, before_growing: Callable[[int, int], None]) -> Any:
    """A context manager that counts this thread's CuPy allocations."""

    class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "gpucells"

        def alloc_preprocess(self, device_id: int, mem_size: int) -> None:
            before_growing(device_id, mem_size)

        def malloc_postprocess(self, mem_ptr: int, mem_size: int, **_: object) -> None:
            if mem_ptr:
                meter.note_cupy(mem_ptr, mem_size)

        def free_postprocess(self, mem_ptr: int, **_: object) -> None:
            meter.note_cupy(mem_ptr, 0)

    return Hook()
