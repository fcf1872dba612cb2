"""Which ready task goes next.

Tasks that ask for the same thing form a line, in the order of cells, and only the heads of lines
compete: by priority, then by order. One that fits may pass one that does not, but a head that has been
passed `PATIENCE` times goes before all others on its devices.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from gpucells.scheduler.entries import Entry
from gpucells.scheduler.messages import Seat
from gpucells.scheduler.room import Resource, Room, Shortage

PATIENCE = 16
_NOT_COMPETING = (Resource.EARLIER, Resource.THREAD)  # others going first is what these wait for


@dataclass(eq=False, slots=True)
class _Line:
    key: Hashable
    priority: int
    devices: frozenset[str]
    entries: list[Entry] = field(default_factory=list)
    lacks: tuple[Resource, str] | None = None

    def urgency(self) -> tuple[int, int, tuple[int, int]]:
        head = self.entries[0]
        return (0, 0, head.rank) if head.passed >= PATIENCE else (1, -self.priority, head.rank)


class Queue:
    def __init__(self, room: Room, has_thread: Callable[[Entry], bool]) -> None:
        self.news: list[Entry] = []  # have begun to queue, or now queue for something else
        self._room = room
        self._has_thread = has_thread
        self._lines: dict[Hashable, _Line] = {}
        self._line_of: dict[int, _Line] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, entry: Entry) -> None:
        key = entry.demand, entry.seat, entry.started, entry.may_block, entry.is_item
        if (line := self._lines.get(key)) is None:
            devices = frozenset(device for seat in entry.seats for device in seat.devices)
            line = self._lines[key] = _Line(key, entry.demand.priority if entry.demand else 0, devices)
        entry.passed = 0
        bisect.insort(line.entries, entry, key=lambda each: each.rank)
        self._line_of[entry.number] = line
        self.news.append(entry)

    def remove(self, entry: Entry) -> None:
        line = self._line_of.pop(entry.number)
        del line.entries[bisect.bisect_left(line.entries, entry.rank, key=lambda each: each.rank)]
        if not line.entries:
            del self._lines[line.key]

    def shortage(self, entry: Entry) -> Shortage | None:
        line = self._line_of.get(entry.number)
        if line is None or line.lacks is None:
            return None
        return self._room.describe(entry, *line.lacks) if entry.demand else Shortage(line.lacks[0])

    def pop(self) -> tuple[Entry, Seat | None] | None:
        """The next task that may run, and where."""
        lines = sorted(self._lines.values(), key=_Line.urgency)
        closed: set[str] = set()
        for line in lines:
            head = line.entries[0]
            seat, lacks = self._choose(head, closed)
            if lacks is None:
                self._count_passes(line, seat, lines)
                self.remove(head)
                return head, seat
            if line.lacks is None or line.lacks[0] is not lacks[0]:
                self.news.append(head)
            line.lacks = lacks
            if head.passed >= PATIENCE and lacks[0] not in _NOT_COMPETING:
                closed |= line.devices
        return None

    def _choose(self, entry: Entry, closed: set[str]) -> tuple[Seat | None, tuple[Resource, str] | None]:
        if not self._has_thread(entry):
            return None, (Resource.THREAD, "")
        seats, lacking = entry.seats, []
        for seat in sorted(seats, key=self._room.preference) if len(seats) > 1 else seats:
            lacks = self._room.lacks(entry, seat)
            if lacks is None and closed.isdisjoint(seat.devices):
                return seat, None
            lacking.append(lacks or (Resource.TURN, seat.devices[0]))
        return None, min(lacking, key=lambda lacks: lacks[0] in _NOT_COMPETING, default=None)

    def _count_passes(self, chosen: _Line, seat: Seat | None, lines: list[_Line]) -> None:
        if seat is None:
            return
        rank, everywhere = chosen.entries[0].rank, self._room.most_parallel is not None
        for line in lines:
            head = line.entries[0]
            if line is not chosen and (head.rank < rank or line.priority > chosen.priority):
                head.passed += everywhere or not line.devices.isdisjoint(seat.devices)
