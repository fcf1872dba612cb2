"""The books of who holds what on each device."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction

from gpucells.scheduler.entries import Entry, Phase
from gpucells.scheduler.messages import Measured, Slot
from gpucells.scheduler.needs import LAST, Needs


class Resource(enum.Enum):
    SHARE = enum.auto()
    MEMORY = enum.auto()
    SMS = enum.auto()
    PARALLEL = enum.auto()  # the `max_parallel` setting
    EARLIER = enum.auto()  # memory or multiprocessors that an earlier task still needs
    QUEUE_ORDER = enum.auto()  # it fits, but a task that has been passed often enough goes first
    THREAD = enum.auto()


@dataclass(frozen=True, slots=True)
class Shortage:
    resource: Resource
    device: str = ""
    free: int = 0  # bytes
    at_once: int = 1  # how many such tasks fit together
    ahead: int | None = field(default=None, compare=False)  # the task that goes first, if that is the reason


class Capacity:
    def __init__(self) -> None:
        self.most_parallel: int | None = None
        # By rank, the devices on which tasks will need memory or multiprocessors, and have none yet.
        self._wanting: dict[tuple[int, int], set[str]] = {}
        self._memory_needs: defaultdict[str, Needs] = defaultdict(Needs)
        self._sms_needs: defaultdict[str, Needs] = defaultdict(Needs)
        self._running: dict[Entry, Slot] = {}  # those that hold their share
        self._free: defaultdict[str, Fraction] = defaultdict(lambda: Fraction(1))
        self._working: Counter[str] = Counter()  # tasks whose end would make room
        self._keeping: defaultdict[str, dict[Entry, Slot]] = defaultdict(dict)
        self.measured = Measured({}, {})

    @property
    def is_wanted(self) -> bool:
        return bool(self._wanting)

    def is_busy(self, device: str) -> bool:
        return bool(self._working[device])

    def expect(self, entry: Entry) -> None:
        self._want(entry.rank, entry.slots)

    def expect_more_items(self, whole: Entry, item: Entry) -> None:
        """Later cells must leave room for the next item too, although it has not been submitted."""
        self._want((whole.number, LAST), item.slots)

    def expect_later(self, entry: Entry, slots: tuple[Slot, ...]) -> None:
        self._want(entry.rank if entry.is_item else (entry.number, LAST), slots)

    def expect_no_more(self, entry: Entry) -> None:
        for rank in (entry.rank, (entry.number, LAST)):
            for device in self._wanting.pop(rank, ()):
                self._memory_needs[device].set(rank, 0)
                self._sms_needs[device].set(rank, 0)

    def _want(self, rank: tuple[int, int], slots: tuple[Slot, ...]) -> None:
        for slot in slots:
            for device in slot.devices if slot.memory or slot.sms else ():
                self._wanting.setdefault(rank, set()).add(device)
                self._memory_needs[device].raise_to(rank, slot.memory)
                self._sms_needs[device].raise_to(rank, slot.sms)

    def take(self, entry: Entry, slot: Slot) -> None:
        self.expect_no_more(entry)
        entry.slot = slot
        if slot.memory or slot.sms:
            for device in slot.devices:
                self._keeping[device][entry] = slot
        self._hold_share(entry, 1)

    def yield_share(self, entry: Entry) -> None:
        if entry.holds_share:
            self._hold_share(entry, -1)

    def leave(self, entry: Entry) -> None:
        self.yield_share(entry)
        self.expect_no_more(entry)
        for device in entry.slot.devices if entry.slot else ():
            self._keeping[device].pop(entry, None)
        entry.slot = None

    def _hold_share(self, entry: Entry, sign: int) -> None:
        assert entry.demand is not None and entry.slot is not None
        share, slot = entry.demand.share, entry.slot
        entry.holds_share = sign > 0
        if sign > 0:
            self._running[entry] = slot
        else:
            del self._running[entry]
        for device in slot.devices:
            free = self._free[device]
            self._free[device] = free - share if sign > 0 else free + share
            self._working[device] += sign * bool(share or slot.memory or slot.sms)

    def preference(self, slot: Slot) -> tuple[int, Fraction]:
        return slot.cost, -min(self._free[device] for device in slot.devices)

    def lacks(self, entry: Entry, slot: Slot) -> tuple[Resource, str] | None:
        """What keeps a task from this slot, and on which of its devices."""
        assert entry.demand is not None
        is_new = entry.slot is None and bool(slot.memory or slot.sms)
        for device in slot.devices if is_new and entry.may_block else ():
            if self._would_deprive_earlier(entry, slot, device):
                return Resource.EARLIER, device
        for device in slot.devices:
            if entry.demand.share > self._free[device]:
                return Resource.SHARE, device
            if is_new and self._may_gain_capacity(entry, device):
                if slot.memory and slot.memory > self._free_memory(device):
                    return Resource.MEMORY, device
                if slot.sms and slot.sms > self._free_sms(device):
                    return Resource.SMS, device
        if self.most_parallel is not None and len(self._running) >= self.most_parallel:
            return Resource.PARALLEL, ""
        return None

    def _may_gain_capacity(self, entry: Entry, device: str) -> bool:
        """Whether a task there will end without this one. A later one that is blocked may not."""
        return self.is_busy(device) or any(
            other.rank < entry.rank or other.phase is not Phase.BLOCKED for other in self._keeping[device]
        )

    def _would_deprive_earlier(self, entry: Entry, slot: Slot, device: str) -> bool:
        memory = self._memory_needs[device].largest_before(entry.rank) if slot.memory else 0
        if memory and memory + slot.memory > self._free_memory(device):
            return True
        sms = self._sms_needs[device].largest_before(entry.rank) if slot.sms else 0
        return bool(sms) and sms + slot.sms > self._free_sms(device)

    def _free_memory(self, device: str) -> int:
        spent, keeping = self.measured.spent, self._keeping[device]
        unspent = (max(0, slot.memory - spent.get(entry.number, 0)) for entry, slot in keeping.items())
        return self.measured.available.get(device, 0) - sum(unspent)

    def _free_sms(self, device: str) -> Fraction:
        return 1 - sum((slot.sms for slot in self._keeping[device].values()), Fraction(0))

    def holders(self, resource: Resource, device: str) -> dict[int, int | Fraction]:
        """How much each task has been given."""
        running, keeping = self._running.items(), self._keeping[device].items()
        match resource:
            case Resource.SHARE:
                there = (entry for entry, slot in running if device in slot.devices)
                return {each.number: each.demand.share for each in there if each.demand and each.demand.share}
            case Resource.MEMORY:
                return {entry.number: slot.memory for entry, slot in keeping if slot.memory}
            case Resource.SMS:
                return {entry.number: slot.sms for entry, slot in keeping if slot.sms}
            case Resource.PARALLEL:
                return {entry.number: 1 for entry, _ in running}
        return {}

    def earlier_in_need(self, entry: Entry, device: str) -> int | None:
        needs = self._memory_needs if any(slot.memory for slot in entry.slots) else self._sms_needs
        return needs[device].neediest_before(entry.rank)

    def describe(self, entry: Entry, lacking: list[tuple[Resource, str]]) -> list[Shortage]:
        assert entry.demand is not None
        share, spent = entry.demand.share, self.measured.spent
        fitting = 0
        for slot in entry.slots:
            first = slot.devices[0]
            counts = [1 // part for part in (share, slot.sms) if part]
            if slot.memory:
                in_use = sum(spent.get(other.number, 0) for other in self._keeping[first])
                counts.append((self.measured.available.get(first, 0) + in_use) // slot.memory)
            fitting += min(counts, default=self.most_parallel or 1)
        at_once = max(1, min(fitting, self.most_parallel or fitting))
        return [
            Shortage(kind, device, max(0, self._free_memory(device)), at_once) for kind, device in lacking
        ]
