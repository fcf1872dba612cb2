"""The GPU memory behind the notebook's variables, kept up to date a little at a time.

Between two steps it holds names and addresses, never the values.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from gpucells.analysis.objects.inspector import LiveInspector
from gpucells.cuda.memory import holdings
from gpucells.cuda.memory.holdings import Found
from gpucells.model.devices import gpu_index
from gpucells.model.overview import MOST_VARIABLES
from gpucells.model.snapshots import Holding
from gpucells.model.throttle import Throttle

_SHARE, _SAVINGS = 0.004, 0.02  # of a core, and seconds, while tasks run
_TRIES = 3


class VariableMemory:
    """For one thread at a time."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.seconds = 0.0  # of processor time, in all
        self._namespace = namespace
        self._inspector = LiveInspector(namespace)  # its own, since an inspector's caches have no lock
        self._throttle = Throttle(_SHARE, _SAVINGS)
        self._circumstances: object = None  # at the start of the latest walk
        self._names: list[str] | None = None  # those that the present walk has yet to visit, last first
        self._found: dict[str, Found] = {}  # by name, in the present walk
        self._before: dict[str, Found] = {}  # in the last
        self._largest: list[Holding] = []
        self._spans: dict[int, dict[int, int]] | None = None  # by device: sizes by address
        self._totals: Counter[int] = Counter()

    @property
    def devices(self) -> Iterable[int]:
        return self._totals.keys()

    @property
    def largest(self) -> list[Holding]:
        """By the last walk, less the variables that have been deleted or set anew since."""
        return [each for each in self._largest if self._before[each.name].is_current(self._namespace)]

    def bytes_on(self, index: int, less: Iterable[int]) -> int | None:
        """In this process, without the blocks at these addresses. None until a first walk has ended."""
        if self._spans is None:
            return None
        spans = self._spans.get(index, {})
        return self._totals[index] - sum(spans.get(address, 0) for address in less)

    def advance(self, circumstances: object, tasks_run: bool, at_once: bool = False) -> None:
        """Go on with the walk, or begin one if the circumstances are not those of the last."""
        if circumstances != self._circumstances and at_once:
            self._names = None
        elif self._names is None and circumstances == self._circumstances:
            return
        began, credit = time.thread_time(), math.inf if at_once else self._throttle.credit(tasks_run)
        if credit <= 0:
            return
        if self._names is None:
            self._circumstances, self._names = circumstances, holdings.keys(self._namespace)[::-1]
            self._found = {}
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
        if not at_once:
            self._throttle.spend(spent)
            self.seconds += spent

    def _visit(self, key: str) -> None:
        for _ in range(_TRIES):
            try:
                found = holdings.find(self._namespace, key, self._inspector)
            except Exception:  # another thread changed it, which can break the walk in any way
                continue
            if found and not found.is_whole:
                self._circumstances = None
                before = self._before.get(found.name)
                found = before if before and before.identity == found.identity else found
            if found:
                self._found[found.name] = found
            return
        self._circumstances = None  # so that there is another walk

    def _conclude(self) -> None:
        self._names, self._before = None, self._found
        pieces = list(holdings.without_overlaps(self._before.values()))
        self._largest = holdings.apportion(pieces)[:MOST_VARIABLES]
        spans: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for block, size, _ in pieces:
            if size and block.start > 0 and (index := gpu_index(block.device)) is not None:
                spans[index][block.start] = size
        self._spans = dict(spans)
        self._totals = Counter({index: sum(sizes.values()) for index, sizes in spans.items()})
