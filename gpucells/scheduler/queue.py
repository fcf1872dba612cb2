"""Which ready task goes next.

Tasks that ask for the same thing form a line, in the order of cells, and only the heads of lines
compete: by priority, then by order. One that fits may pass one that does not, but a head that has been
passed `PATIENCE` times goes before all others on its devices. Of the lines of one kind, which differ only
in how much they ask for, the first `LOOKAHEAD` compete, so a long queue costs no more than a short one.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

from gpucells.scheduler.capacity import Capacity, Resource, Shortage
from gpucells.scheduler.entries import Entry
from gpucells.scheduler.messages import Slot

PATIENCE = 16
LOOKAHEAD = 32
_NOT_COMPETING = (Resource.EARLIER, Resource.THREAD)  # others going first is what these wait for


@dataclass(eq=False, slots=True)
class _Line:
    key: Hashable
    kind: Hashable
    priority: int
    devices: frozenset[str]
    entries: list[Entry] = field(default_factory=list)
    lacks: tuple[Resource, str] | None = None
    shut_out: bool = False  # when it was last tried, one of its devices was kept for another

    def rank(self) -> tuple[int, int]:
        return self.entries[0].rank

    def urgency(self) -> tuple[int, int, tuple[int, int]]:
        head = self.entries[0]
        return (0, 0, head.rank) if head.passed >= PATIENCE else (1, -self.priority, head.rank)


class Queue:
    def __init__(self, capacity: Capacity, has_thread: Callable[[Entry], bool]) -> None:
        self.news: list[Entry] = []  # have begun to queue, or now queue for something else
        self._capacity = capacity
        self._has_thread = has_thread
        self._lines: dict[Hashable, _Line] = {}
        self._kinds: dict[Hashable, list[_Line]] = {}  # in the order of their heads
        self._line_of: dict[int, _Line] = {}
        self._lone: Entry | None = None  # came to an empty queue, and needs no line if it fits
        self._kept_for: dict[str, int] = {}  # devices, each for a task that has been passed often enough

    def __bool__(self) -> bool:
        return bool(self._lines or self._lone)

    def add(self, entry: Entry) -> None:
        """`pop` must follow before anything is removed."""
        if not self:
            self._lone = entry
            return
        lone, self._lone = self._lone, None
        for each in filter(None, (lone, entry)):
            self._line_up(each)

    def _line_up(self, entry: Entry) -> None:
        flags = entry.started, entry.may_block, entry.is_item, entry.keeps_thread_waiting
        key = entry.demand, entry.slot, flags
        if (line := self._lines.get(key)) is None:
            devices = frozenset(device for slot in entry.slots for device in slot.devices)
            priority = entry.demand.priority if entry.demand else 0
            reserves = any(slot.memory or slot.sms for slot in entry.slots)
            # One that has its slot must not be out of sight behind those that wait for its memory.
            kind = devices, priority, reserves, entry.slot is None, flags
            line = self._lines[key] = _Line(key, kind, priority, devices)
        else:
            self._unlist(line)
        entry.passed = 0
        bisect.insort(line.entries, entry, key=lambda each: each.rank)
        self._list(line)
        self._line_of[entry.number] = line
        self.news.append(entry)

    def remove(self, entry: Entry) -> None:
        line = self._line_of.pop(entry.number)
        self._unlist(line)
        del line.entries[bisect.bisect_left(line.entries, entry.rank, key=lambda each: each.rank)]
        if line.entries:
            self._list(line)
        else:
            del self._lines[line.key]

    def _list(self, line: _Line) -> None:
        bisect.insort(self._kinds.setdefault(line.kind, []), line, key=_Line.rank)

    def _unlist(self, line: _Line) -> None:
        lines = self._kinds[line.kind]
        del lines[bisect.bisect_left(lines, line.rank(), key=_Line.rank)]
        if not lines:
            del self._kinds[line.kind]

    def shortage(self, entry: Entry) -> Shortage | None:
        if (line := self._line_of.get(entry.number)) is None:
            return None
        # A line beyond the lookahead has not been tried. If it fits, it lacks only its turn.
        lacks = line.lacks or self._choose(entry, set(line.devices))[1]
        if lacks is None:
            return None
        return self._capacity.describe(entry, [lacks])[0] if entry.demand else Shortage(lacks[0])

    def shortages(self, entry: Entry) -> list[Shortage]:
        """What keeps it from each of its slots at this moment."""
        if entry.number not in self._line_of:
            return []
        if not (entry.demand and self._has_thread(entry)):
            return [Shortage(Resource.THREAD)]
        lacking = (
            self._capacity.lacks(entry, slot) or (Resource.QUEUE_ORDER, slot.devices[0])
            for slot in entry.slots
        )
        found = self._capacity.describe(entry, list(dict.fromkeys(lacking)))
        return [replace(each, ahead=self._ahead(entry, each)) for each in found]

    def _ahead(self, entry: Entry, shortage: Shortage) -> int | None:
        if shortage.resource is Resource.EARLIER:
            return self._capacity.earlier_in_need(entry, shortage.device)
        return self._kept_for.get(shortage.device) if shortage.resource is Resource.QUEUE_ORDER else None

    def pop(self) -> tuple[Entry, Slot | None] | None:
        """The next task that may run, and where."""
        if lone := self._lone:
            self._lone = None
            slot, lacks = self._choose(lone, set())
            if lacks is None:
                return lone, slot
            self._line_up(lone)
        lines = sorted(
            (line for kind in self._kinds.values() for line in kind[:LOOKAHEAD]), key=_Line.urgency
        )
        closed: set[str] = set()
        self._kept_for = {}
        for line in lines:
            head = line.entries[0]
            slot, lacks = self._choose(head, closed)
            if lacks is None:
                self._count_passes(line, slot, lines)
                self.remove(head)
                return head, slot
            if line.lacks is None or line.lacks[0] is not lacks[0]:
                self.news.append(head)
            line.lacks, line.shut_out = lacks, not closed.isdisjoint(line.devices)
            if head.passed >= PATIENCE and self._gains_by_closing(*lacks):
                self._kept_for |= dict.fromkeys(line.devices - closed, head.number)
                closed |= line.devices
        return None

    def _gains_by_closing(self, resource: Resource, device: str) -> bool:
        if resource in (Resource.MEMORY, Resource.SMS):
            return self._capacity.is_busy(device)  # if not, those that hold it must be let back in to finish
        return resource not in _NOT_COMPETING

    def _choose(self, entry: Entry, closed: set[str]) -> tuple[Slot | None, tuple[Resource, str] | None]:
        if not self._has_thread(entry):
            return None, (Resource.THREAD, "")
        slots, lacking = entry.slots, []
        for slot in sorted(slots, key=self._capacity.preference) if len(slots) > 1 else slots:
            lacks = self._capacity.lacks(entry, slot)
            if lacks is None and closed.isdisjoint(slot.devices):
                return slot, None
            lacking.append(lacks or (Resource.QUEUE_ORDER, slot.devices[0]))
        return None, min(lacking, key=lambda lacks: lacks[0] in _NOT_COMPETING, default=None)

    def _count_passes(self, chosen: _Line, slot: Slot | None, lines: list[_Line]) -> None:
        if slot is None:
            return
        passer, everywhere = chosen.entries[0], self._capacity.most_parallel is not None
        for line in lines:
            head = line.entries[0]
            # An item ranks with its map, which must not keep out later cells for all of its length.
            was_first = head.rank < passer.rank or head.number < passer.number
            if line is not chosen and (was_first or line.priority > chosen.priority):
                head.passed += everywhere or line.shut_out or not line.devices.isdisjoint(slot.devices)
