"""What one task has allocated on one stream, from the log of torch's allocator and from its snapshots."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpucells.model.units import MIB

_OWN_SEGMENT = 20 * MIB  # a larger segment was made for a single allocation
_ROUNDING = 2 * MIB  # of such a segment

Event = dict[str, Any]  # an entry of the log


@dataclass(slots=True)
class Blocks:
    """Memory on one stream: sizes by address."""

    allocated: dict[int, int] = field(default_factory=dict)
    segments: dict[int, int] = field(default_factory=dict)

    def apply(self, event: Event) -> None:
        match event["action"]:
            case "free_requested":
                self.allocated.pop(event["addr"], None)
            case "alloc":
                self.allocated[event["addr"]] = event["size"]
            case "segment_alloc":
                self.segments[event["addr"]] = event["size"]
            case "segment_free":
                self.segments.pop(event["addr"], None)


class Account:
    """Its figures leave out one block of each size that a cuBLAS workspace has. Nothing else marks those."""

    def __init__(self, left: Blocks, knows_left: bool, workspaces: frozenset[int]) -> None:
        """`left` is what was on the stream before. It is kept up to date, and added to on closing."""
        self.own: dict[int, int] = {}
        self.least = self.most = 0  # held since the last reading
        self._left = left
        self._knows_left = knows_left
        self._workspaces = workspaces
        self._sizes: Counter[int] = Counter()  # of `own`
        self.total = 0  # of `own`
        self._before_gap = 0  # what it held when entries of the log were lost

    @property
    def current(self) -> int:
        return max(self._before_gap, self._held(self.total, self._sizes))

    @property
    def assumed(self) -> int:
        """The part of `current` that it may have freed while entries of the log were lost."""
        return self.current - self._held(self.total, self._sizes)

    def assume_less(self, nbytes: int) -> None:
        self._before_gap -= nbytes

    def _held(self, total: int, sizes: Counter[int]) -> int:
        return total - sum(size for size in self._workspaces if sizes[size] > 0)

    def follow(self, log: list[Event], whole: bool) -> None:
        """After a gap in the log, only what it has allocated since then is sure to be there."""
        if not whole:
            self._before_gap = self.current
            self._set_own({})
        changes = []
        for event in log:
            if event["action"] == "alloc":
                self._left.allocated.pop(event["addr"], None)
                if event["addr"] in self.own:  # a snapshot has already shown it
                    changes.append(-self.own[event["addr"]])
                self.own[event["addr"]] = event["size"]
                changes.append(event["size"])
            elif event["action"] == "free_requested" and event["addr"] in self.own:
                changes.append(-self.own.pop(event["addr"]))
            else:
                self._left.apply(event)
        self.total += sum(changes)
        for change in changes:
            self._sizes[abs(change)] += 1 if change > 0 else -1
        self._measure(changes, whole)

    def correct(self, log: list[Event], whole: bool, now: Blocks) -> None:
        """By a snapshot, which the log leads up to."""
        left, changes = self._left, []
        for event in log:
            address, size = event["addr"], event["size"]
            if event["action"] == "alloc":
                left.allocated.pop(address, None)
                self.own[address] = size
                changes.append(size)
            elif event["action"] == "free_requested" and left.allocated.pop(address, None) is None:
                if self._knows_left or address in self.own:
                    changes.append(-size)
            elif event["action"] == "segment_free":
                left.apply(event)
        grown = [size for at, size in now.segments.items() if at not in left.segments and self._knows_left]
        if self._knows_left:
            left.allocated = dict(left.allocated.items() & now.allocated.items())
        else:
            left.allocated = dict(now.allocated.items() - self.own.items())
        left.segments, self._knows_left, self._before_gap = now.segments, True, 0
        self._set_own(dict(now.allocated.items() - left.allocated.items()))
        self._measure(changes, whole)
        if not whole:  # a large block that came and went unseen has left its segment behind
            self.most = max([self.most, *self._single_blocks(grown)])

    def _single_blocks(self, segments: Iterable[int]) -> Iterable[int]:
        workspaces = {-(-size // _ROUNDING) * _ROUNDING for size in self._workspaces}
        return (size - _ROUNDING for size in segments if size > _OWN_SEGMENT and size not in workspaces)

    def _set_own(self, blocks: dict[int, int]) -> None:
        self.own, self._sizes, self.total = blocks, Counter(blocks.values()), sum(blocks.values())

    def _measure(self, changes: list[int], whole: bool) -> None:
        """Backwards, because the start of the log may be lost."""
        total, sizes = self.total, Counter({size: self._sizes[size] for size in self._workspaces})
        levels = [self._held(total, sizes)]
        for change in reversed(changes):
            total -= change
            sizes[abs(change)] -= 1 if change > 0 else -1
            levels.append(self._held(total, sizes))
        self.least, self.most = max(0, min(levels)) if whole else 0, max(levels)

    def close(self) -> None:
        self._left.allocated.update(self.own)
