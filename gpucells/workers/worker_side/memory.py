"""The device memory that a worker's task holds."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator

from gpucells.cuda.context import with_context
from gpucells.cuda.memory import allocator, cupy_pool
from gpucells.model import forks
from gpucells.patching.patches import loaded
from gpucells.workers.messages import Memory


def give_back_memory() -> None:
    """Other processes cannot use an idle worker's cache."""
    torch, cupy = loaded("torch"), loaded("cupy")
    with contextlib.suppress(RuntimeError):
        if torch and torch.cuda.is_initialized():
            torch.cuda.empty_cache()
            if cupy and cupy.cuda.runtime.getDevice() in with_context():  # else it would make one
                cupy.get_default_memory_pool().free_all_blocks()


def has_space_to_spare(gpu: int, nbytes: int) -> bool:
    """Whether a backup of this size leaves three quarters of the GPU free for tasks."""
    with contextlib.suppress(RuntimeError):  # there is no room for a context
        free, total = importlib.import_module("torch").cuda.mem_get_info(gpu)
        return bool(free - nbytes >= 0.75 * total)
    return False


class MemoryReporter:
    def __init__(self, gpu: int, every: float, tell: Callable[[Memory], None]) -> None:
        self._gpu = gpu
        self._tell = tell
        self._lock = forks.rlock()
        self._closed = threading.Event()
        self._told = Memory(0, 0)
        self._foreign = self._allocated()[0]  # its inputs, and what earlier tasks left
        loaded("torch").cuda.reset_peak_memory_stats(gpu)
        threading.Thread(target=self._watch, args=(every,), daemon=True).start()

    def _allocated(self) -> tuple[int, int]:
        figure = "requested_bytes" if allocator.backend() == "native" else "allocated_bytes"
        stats = loaded("torch").cuda.memory_stats_as_nested_dict(self._gpu).get(figure, {})
        totals, pool = stats.get("all", {}), cupy_pool.figures(self._gpu)
        arrays = pool[0] if pool else 0
        return totals.get("current", 0) + arrays, totals.get("peak", 0) + arrays

    def report(self) -> None:
        with self._lock:
            current, peak = (max(0, size - self._foreign) for size in self._allocated())
            reading = Memory(current, max(peak, self._told.peak))
            if reading != self._told and not self._closed.is_set():
                self._told = reading
                self._tell(reading)

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        with self._lock:
            self.report()
            before = self._allocated()[0]
            try:
                yield
            finally:
                self._foreign += self._allocated()[0] - before
                loaded("torch").cuda.reset_peak_memory_stats(self._gpu)

    def close(self) -> None:
        with self._lock:
            self._closed.set()

    def _watch(self, every: float) -> None:
        while not self._closed.wait(every):
            self.report()
