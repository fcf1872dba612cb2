"""The GPU memory behind the notebook's variables, kept up to date a little at a time.

Between two steps it holds names and addresses, never the values.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from gpucells.analysis.objects.survey import LiveInspector
from gpucells.cuda.memory import holders, readings
from gpucells.model.devices import gpu_index
from gpucells.model.overview import MOST_VARIABLES
from gpucells.model.snapshots import Holding
from gpucells.model.throttle import Throttle

_SHARE, _SAVINGS = 0.004, 0.02  # of a core, and seconds, while tasks run
_TRIES = 3


class VariableMemory:
    """For one thread at a time."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.largest: tuple[Holding, ...] = ()
        self.seconds = 0.0  # of processor time, in all
        self._namespace = namespace
        self._inspector = LiveInspector(namespace)  # its own, since an inspector's caches have no lock
        self._throttle = Throttle(_SHARE, _SAVINGS)
        self._circumstances: object = None  # at the start of the latest walk
        self._names: list[str] | None = None  # those that the present walk has yet to visit, last first
        self._found: list[readings.Block] = []
        self._results: list[readings.Block] = []  # of `Out`, which is blamed only for what nothing else holds
        self._spans: dict[int, dict[int, int]] | None = None  # by device: sizes by address
        self._totals: Counter[int] = Counter()

    @property
    def devices(self) -> Iterable[int]:
        return self._totals.keys()

    def bytes_on(self, index: int, less: Iterable[int]) -> int | None:
        """In this process, without the blocks at these addresses. None until a first walk has ended."""
        if self._spans is None:
            return None
        spans = self._spans.get(index, {})
        return self._totals[index] - sum(spans.get(address, 0) for address in less)

    def advance(self, circumstances: object, tasks_run: bool) -> None:
        """Go on with the walk, or begin one if the circumstances are not those of the last."""
        if self._names is None and circumstances == self._circumstances:
            return
        began, credit = time.thread_time(), self._throttle.credit(tasks_run)
        if credit <= 0:
            return
        if self._names is None:
            self._circumstances, self._names = circumstances, list(self._namespace)[::-1]
        deadline = time.monotonic() + credit  # the thread's own clock is too slow to read for each name
        while self._names:
            self._visit(self._names.pop())
            if time.monotonic() > deadline:
                if (left := credit - (time.thread_time() - began)) <= 0:
                    break
                deadline = time.monotonic() + left
        else:
            self._conclude()
        spent = time.thread_time() - began
        self._throttle.spend(spent)
        self.seconds += spent

    def _visit(self, name: str) -> None:
        for _ in range(_TRIES):
            try:
                blocks = readings.blocks_of(self._namespace.get(name), self._inspector)
            except Exception:  # another thread changed it, which can break the walk in any way
                continue
            if blocks and (shown := holders.shown_name(name)):
                found = self._found if shown == name else self._results
                found += [(*block, shown) for block in blocks]
            return
        self._circumstances = None  # so that there is another walk

    def _conclude(self) -> None:
        blocks = self._found + self._results
        self._names, self._found, self._results = None, [], []
        self.largest = tuple(readings.apportion(blocks, MOST_VARIABLES))
        spans: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for device, start, size, _ in readings.without_overlaps(blocks):
            if size and start > 0 and (index := gpu_index(device)) is not None:
                spans[index][start] = size
        self._spans = dict(spans)
        self._totals = Counter({index: sum(sizes.values()) for index, sizes in spans.items()})
