"""Device memory by task.

torch's is told by stream, from the log of its allocator. A snapshot is taken only when the log has
overflowed. CuPy's is counted as it is allocated.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gpucells.cuda.memory import allocator, workspaces
from gpucells.cuda.memory.accounts import Account, Blocks
from gpucells.cuda.memory.allocator import Reading, StreamKey
from gpucells.model import forks
from gpucells.model.devices import gpu_label
from gpucells.patching.patches import Patches

_FEW_BLOCKS = 10_000  # a snapshot of these takes a few milliseconds, with the GIL held
_REST = 50  # times as long as a larger one took, before the next


@dataclass(frozen=True, slots=True)
class Pool:
    """An allocator's memory on one device."""

    tasks: dict[int, int] = field(default_factory=dict)  # what running tasks allocated: sizes by address
    others: int = 0  # the rest of what is allocated
    cache: int = 0
    unseen: int = 0  # what running tasks have beyond that, while the log has a gap

    def __add__(self, other: Pool) -> Pool:
        return Pool(
            self.tasks | other.tasks,
            self.others + other.others,
            self.cache + other.cache,
            self.unseen + other.unseen,
        )


class Meter:
    """One task's memory. With several GPUs, the figures are those of the fullest."""

    def __init__(self, exact: bool, worker_device: str | None) -> None:
        self.accounts: dict[StreamKey, Account] = {}
        self.exact = exact  # it gets a snapshot when it needs one, whatever that costs
        self.peak = 0  # supposing that torch and CuPy, between two samples, peaked together
        self.certain_peak = 0  # without supposing that
        self.torch_peaks: Counter[int] = Counter()  # by device, since the task reset them
        self.complete = True  # no allocation can have gone unseen
        self.allocated = False  # anything at all, workspaces included
        self.overlapped = False
        self.uses_cupy = False
        self._worker_device = worker_device
        self._in_worker = 0
        self._cupy: dict[int, int] = {}
        self._cupy_current = self._cupy_least = self._cupy_most = 0

    @property
    def current(self) -> int:
        return max(self.torch_on(index) for index, _ in self.accounts) + self._cupy_current + self._in_worker

    @property
    def first_gpu(self) -> int:
        """CuPy's memory all counts there."""
        return next(iter(self.accounts))[0]

    def torch_on(self, index: int) -> int:
        return sum(each.current for key, each in self.accounts.items() if key[0] == index)

    def current_on(self, device: str) -> int:
        held = [each.current for (index, _), each in self.accounts.items() if gpu_label(index) == device]
        cupy = self._cupy_current if gpu_label(self.first_gpu) == device else 0
        return sum(held) + cupy + self.in_worker_on(device)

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

    def update(self) -> None:
        cupy_least, cupy_most = self._cupy_least, self._cupy_most
        self._cupy_least = self._cupy_most = self._cupy_current
        for (index, _), account in self.accounts.items():
            self.torch_peaks[index] = max(self.torch_peaks[index], account.most)
        least = max(account.least for account in self.accounts.values())
        most = max(account.most for account in self.accounts.values())
        self.peak = max(self.peak, most + cupy_most)
        self.certain_peak = max(self.certain_peak, most + cupy_least, least + cupy_most)


class Meters:
    def __init__(self, patches: Patches, is_ours: Callable[[StreamKey], bool]) -> None:
        self.idle_cache: Counter[int] = Counter()  # by device: bytes that torch could give back
        self._patches = patches
        self._is_ours = is_ours
        self._lock = forks.lock()
        self._open: set[Meter] = set()
        self._log: allocator.Log | None = None  # from the first task on, if the allocator has one
        self._totals: dict[int, allocator.Totals] = {}
        self._unowned: defaultdict[StreamKey, Blocks] = defaultdict(Blocks)  # by no running task
        self._apart_from_tasks: dict[int, int] = {}  # by device, when that was last known
        self._operations = 0  # up to the last reading of the log
        self._gap = True  # the log lacks entries from just after that
        self._stale = True  # there has been a gap since the last snapshot
        self._snapshot_after = 0.0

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
        """torch's, by device, or None if its allocator will not say. It makes no call to CUDA."""
        if allocator.backend() != "native":
            return None
        with self._lock:
            # While a meter is open, samples are taken anyway. Another could wait for the allocator's
            # lock with the GIL held, and so stall every task.
            if not self._open:
                self._totals = allocator.totals()
            pools = {}
            for device, totals in self._totals.items():
                accounts = self._accounts_on(device)
                own = {address: size for each in accounts for address, size in each.own.items()}
                rest = max(0, totals.requested - sum(own.values()))
                others = (
                    min(rest, self._apart_from_tasks.get(device, rest)) if self._stale and accounts else rest
                )
                pools[device] = Pool(own, others, totals.cache, rest - others)
            return pools

    def _accounts_on(self, index: int) -> list[Account]:
        return [each for meter in self._open for key, each in meter.accounts.items() if key[0] == index]

    def others_on(self, index: int, apart_from: Meter) -> int:
        """torch's memory in the other running tasks, by a new sample."""
        with self._lock:
            self._sample()
            return sum(meter.torch_on(index) for meter in self._open - {apart_from})

    def cupy_blocks(self) -> dict[int, dict[int, int]]:
        """What running tasks allocated, by device. A task with several GPUs has all on its first."""
        found: defaultdict[int, dict[int, int]] = defaultdict(dict)
        with self._lock:
            for meter in self._open:
                found[meter.first_gpu] |= meter.cupy_blocks()
        return found

    def start(self) -> None:
        """On the notebook's thread: torch complains if another than the one that began the log ends it."""
        if allocator.backend() == "native":
            self._log = allocator.Log(self._patches, self._lock)

    def open(self, streams: Iterable[StreamKey], exact: bool, worker_device: str | None = None) -> Meter:
        meter = Meter(exact, worker_device)
        self.extend(meter, streams)
        return meter

    def extend(self, meter: Meter, streams: Iterable[StreamKey]) -> None:
        """No other open meter may have these streams."""
        with self._lock:
            self._sample(meter.exact)
            new = {
                key: Account(self._unowned[key], not self._stale, workspaces.sizes(key[0]))
                for key in streams
                if key not in meter.accounts
            }
            meter.accounts = meter.accounts | new  # other threads read it without the lock
            meter.complete &= self._log is not None
            self._open.add(meter)
            for each in self._open if len(self._open) > 1 else ():
                each.overlapped = True

    def read(self, meter: Meter, has_workspaces: bool) -> None:
        with self._lock:
            self._sample()
            if not has_workspaces:  # so all that it holds counts, whatever its size
                held = max(account.total for account in meter.accounts.values())
                meter.peak, meter.certain_peak = max(meter.peak, held), max(meter.certain_peak, held)

    def close(self, meter: Meter) -> None:
        with self._lock:
            self._open.discard(meter)
            for account in meter.accounts.values():
                account.close()

    def sample(self, exact: bool = False) -> None:
        with self._lock:
            self._sample(exact)

    def _sample(self, exact: bool = False) -> None:
        exact = exact or any(meter.exact for meter in self._open)
        self._totals = totals = allocator.totals()
        self.idle_cache = Counter({index: each.idle for index, each in totals.items()})
        operations = _operations(totals)
        if self._log and (operations != self._operations or self._gap or self._stale):
            reading = self._read(self._log, operations - self._operations, exact)
            self._apply(reading, reading.whole and not self._gap)
            self._operations = operations
            self._gap = reading.emptied and _operations(allocator.totals()) != operations
        else:
            self._apply(Reading(defaultdict(list), True, None), whole=True)
        for index, each in totals.items():
            self._fit(index, each.requested)

    def _fit(self, index: int, allocated: int) -> None:
        """After a gap, tasks that took turns with one block may each be assumed to have it still."""
        accounts = self._accounts_on(index)
        if not (self._stale and accounts):
            self._apart_from_tasks[index] = max(0, allocated - sum(each.total for each in accounts))
        elif assumed := sum(each.assumed for each in accounts):
            excess = sum(each.current for each in accounts) + self._apart_from_tasks.get(index, 0) - allocated
            for each in accounts if excess > 0 else ():
                each.assume_less(each.assumed * min(excess, assumed) // assumed)

    def _read(self, log: allocator.Log, operations: int, exact: bool) -> Reading:
        needs_snapshot = self._stale or self._gap or not log.may_hold(operations)
        is_small = sum(each.blocks for each in self._totals.values()) <= _FEW_BLOCKS
        began = time.monotonic()
        if not (needs_snapshot and (exact or is_small or began >= self._snapshot_after)):
            return log.read(operations, with_snapshot=False)
        reading = log.read(operations, with_snapshot=True)
        self._snapshot_after = began + (time.monotonic() - began) * _REST * (not is_small)
        return reading

    def _apply(self, reading: Reading, whole: bool) -> None:
        events, snapshot = reading.events, reading.snapshot
        # Any of the tasks may have made a stream of its own.
        strays = any(key[1] and not self._is_ours(key) for key in events)
        owned = set()
        for meter in self._open:
            meter.complete &= whole and not strays
            for key, account in meter.accounts.items():
                owned.add(key)
                meter.allocated |= any(event["action"] == "alloc" for event in events[key])
                if snapshot is None:
                    account.follow(events[key], whole)
                else:
                    account.correct(events[key], whole, snapshot[key])
            meter.update()
        if snapshot is None:
            for key in events.keys() - owned:
                for event in events[key]:
                    self._unowned[key].apply(event)
        else:
            for key in {*snapshot, *self._unowned} - owned:
                self._unowned[key] = snapshot[key]
        self._stale = snapshot is None and (self._stale or not whole)


def _operations(totals: dict[int, allocator.Totals]) -> int:
    return sum(each.operations for each in totals.values())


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
