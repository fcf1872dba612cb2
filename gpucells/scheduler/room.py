"""The books of who holds what on each device."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction

from gpucells.scheduler.entries import Entry, Phase
from gpucells.scheduler.messages import Measured, Seat
from gpucells.scheduler.needs import LAST, Needs


class Resource(enum.Enum):
    SHARE = enum.auto()
    MEMORY = enum.auto()
    SMS = enum.auto()
    PARALLEL = enum.auto()  # the `max_parallel` setting
    EARLIER = enum.auto()  # memory or multiprocessors that an earlier task still needs
    TURN = enum.auto()  # it fits, but a task that has been passed often enough goes first
    THREAD = enum.auto()


@dataclass(frozen=True, slots=True)
class Shortage:
    resource: Resource
    device: str = ""
    free: int = 0  # bytes
    at_once: int = 1  # how many such tasks fit together


class Room:
    def __init__(self) -> None:
        self.most_parallel: int | None = None
        # By rank, the devices on which tasks will need memory or multiprocessors, and have none yet.
        self._wanting: dict[tuple[int, int], set[str]] = {}
        self._memory_needs: defaultdict[str, Needs] = defaultdict(Needs)
        self._sms_needs: defaultdict[str, Needs] = defaultdict(Needs)
        self._parallel = 0
        self._free: defaultdict[str, Fraction] = defaultdict(lambda: Fraction(1))
        self._working: Counter[str] = Counter()  # tasks whose end would make room
        self._keeping: defaultdict[str, dict[Entry, Seat]] = defaultdict(dict)
        self.measured = Measured({}, {})

    @property
    def is_wanted(self) -> bool:
        return bool(self._wanting)

    def is_busy(self, device: str) -> bool:
        return bool(self._working[device])

    def expect(self, entry: Entry) -> None:
        self._want(entry.rank, entry.seats)

    def expect_more_items(self, whole: Entry, item: Entry) -> None:
        """Later cells must leave room for the next item too, although it has not been submitted."""
        self._want((whole.number, LAST), item.seats)

    def expect_later(self, entry: Entry, seats: tuple[Seat, ...]) -> None:
        self._want(entry.rank if entry.is_item else (entry.number, LAST), seats)

    def expect_no_more(self, entry: Entry) -> None:
        for rank in (entry.rank, (entry.number, LAST)):
            for device in self._wanting.pop(rank, ()):
                self._memory_needs[device].set(rank, 0)
                self._sms_needs[device].set(rank, 0)

    def _want(self, rank: tuple[int, int], seats: tuple[Seat, ...]) -> None:
        for seat in seats:
            for device in seat.devices if seat.memory or seat.sms else ():
                self._wanting.setdefault(rank, set()).add(device)
                self._memory_needs[device].raise_to(rank, seat.memory)
                self._sms_needs[device].raise_to(rank, seat.sms)

    def take(self, entry: Entry, seat: Seat) -> None:
        self.expect_no_more(entry)
        entry.seat = seat
        if seat.memory or seat.sms:
            for device in seat.devices:
                self._keeping[device][entry] = seat
        self._hold_share(entry, 1)

    def yield_share(self, entry: Entry) -> None:
        if entry.holds_share:
            self._hold_share(entry, -1)

    def leave(self, entry: Entry) -> None:
        self.yield_share(entry)
        self.expect_no_more(entry)
        for device in entry.seat.devices if entry.seat else ():
            self._keeping[device].pop(entry, None)
        entry.seat = None

    def _hold_share(self, entry: Entry, sign: int) -> None:
        assert entry.demand is not None and entry.seat is not None
        share, seat = entry.demand.share, entry.seat
        entry.holds_share = sign > 0
        self._parallel += sign
        for device in seat.devices:
            free = self._free[device]
            self._free[device] = free - share if sign > 0 else free + share
            self._working[device] += sign * bool(share or seat.memory or seat.sms)

    def preference(self, seat: Seat) -> tuple[int, Fraction]:
        return seat.cost, -min(self._free[device] for device in seat.devices)

    def lacks(self, entry: Entry, seat: Seat) -> tuple[Resource, str] | None:
        """What keeps a task from this seat, and on which of its devices."""
        assert entry.demand is not None
        is_new = entry.seat is None and bool(seat.memory or seat.sms)
        for device in seat.devices if is_new and entry.may_block else ():
            if self._would_deprive_earlier(entry, seat, device):
                return Resource.EARLIER, device
        for device in seat.devices:
            if entry.demand.share > self._free[device]:
                return Resource.SHARE, device
            if is_new and self._may_gain_room(entry, device):
                if seat.memory and seat.memory > self._free_memory(device):
                    return Resource.MEMORY, device
                if seat.sms and seat.sms > self._free_sms(device):
                    return Resource.SMS, device
        if self.most_parallel is not None and self._parallel >= self.most_parallel:
            return Resource.PARALLEL, ""
        return None

    def _may_gain_room(self, entry: Entry, device: str) -> bool:
        """Whether a task there will end without this one. A later one that is blocked may not."""
        return self.is_busy(device) or any(
            other.rank < entry.rank or other.phase is not Phase.BLOCKED for other in self._keeping[device]
        )

    def _would_deprive_earlier(self, entry: Entry, seat: Seat, device: str) -> bool:
        memory = self._memory_needs[device].largest_before(entry.rank) if seat.memory else 0
        if memory and memory + seat.memory > self._free_memory(device):
            return True
        sms = self._sms_needs[device].largest_before(entry.rank) if seat.sms else 0
        return bool(sms) and sms + seat.sms > self._free_sms(device)

    def _free_memory(self, device: str) -> int:
        spent, keeping = self.measured.spent, self._keeping[device]
        unspent = (max(0, seat.memory - spent.get(entry.number, 0)) for entry, seat in keeping.items())
        return self.measured.available.get(device, 0) - sum(unspent)

    def _free_sms(self, device: str) -> Fraction:
        return 1 - sum((seat.sms for seat in self._keeping[device].values()), Fraction(0))

    def describe(self, entry: Entry, resource: Resource, device: str) -> Shortage:
        assert entry.demand is not None
        share, spent = entry.demand.share, self.measured.spent
        fitting = 0
        for seat in entry.seats:
            first = seat.devices[0]
            counts = [1 // part for part in (share, seat.sms) if part]
            if seat.memory:
                in_use = sum(spent.get(other.number, 0) for other in self._keeping[first])
                counts.append((self.measured.available.get(first, 0) + in_use) // seat.memory)
            fitting += min(counts, default=self.most_parallel or 1)
        at_once = max(1, min(fitting, self.most_parallel or fitting))
        return Shortage(resource, device, max(0, self._free_memory(device)), at_once)
