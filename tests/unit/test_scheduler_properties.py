"""Random workloads, in which tasks reserve, block, retry, fan out, are cancelled and end in any order."""

from dataclasses import dataclass, replace
from fractions import Fraction
from unittest import mock

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from gpucells.scheduler import machine, queue
from gpucells.scheduler.messages import (
    AskToStop,
    Blocked,
    BodyExited,
    CancelRequested,
    Deferred,
    Demand,
    Discard,
    Drained,
    Launch,
    Limited,
    Measured,
    Nudged,
    Requested,
    Resume,
    Slot,
    Submitted,
)
from gpucells.scheduler.needs import Needs

SHARES = [Fraction(0), Fraction(1, 100), Fraction(1, 8), Fraction(1, 3), Fraction(1, 2), Fraction(1)]
MEMORY = 16
PATIENCE = 3  # small limits, so that short workloads reach them


@dataclass(eq=False)
class Task:
    number: int
    rank: tuple
    demand: Demand
    event: Submitted
    state: str = "new"  # then: running, asking (for room), blocked, draining, gone
    declared: bool = False  # the scheduler knows its demand
    slot: Slot | None = None
    has_share: bool = False
    spent: int = 0
    cancelled: bool = False
    has_begun: bool = False
    blockers: frozenset = frozenset()
    items_left: int | None = None  # None unless it is a map
    parent: "Task | None" = None


class Simulation:
    """Plays the runtime's part, and keeps its own books. It never looks inside the scheduler."""

    def __init__(self, random):
        self.random = random
        self.scheduler = machine.Scheduler()
        self.devices = [f"cuda:{index}" for index in range(random.choice([1, 1, 2, 3]))]
        self.variables = dict.fromkeys(self.devices, 0)  # memory that no task holds
        self.most_parallel = None
        self.live, self.count = {}, 0
        self.oldest, self.overtaken = None, 0

    # The books

    def on(self, device):
        return [task for task in self.live.values() if task.slot and device in task.slot.devices]

    def free(self, device, part):
        if part == "sms":
            return 1 - sum(task.slot.sms for task in self.on(device))
        held = sum(max(task.slot.memory, task.spent) for task in self.on(device))
        return MEMORY - self.variables[device] - held

    def has_exited(self, number):
        return number not in self.live or self.live[number].state == "draining"

    def items(self, whole):
        return [task for task in self.live.values() if task.parent is whole]

    def is_ready(self, task):
        if task.state == "new" and task.blockers:  # it was deferred
            return any(map(self.has_exited, task.blockers))
        if task.state == "new":
            event = task.event
            return all(map(self.has_exited, event.after_body)) and event.after_device.isdisjoint(self.live)
        return task.state == "asking" or (
            task.state == "blocked" and any(map(self.has_exited, task.blockers))
        )

    def can_advance(self, task):
        if task.state == "running" and task.items_left is not None:
            return len(self.items(task)) < (3 if task.items_left and not task.cancelled else 1)
        return task.state in ("running", "draining")

    # The properties

    def check_room(self, task, slot):
        assert slot == task.slot if task.slot else slot in task.demand.slots
        if self.most_parallel:
            assert sum(other.has_share for other in self.live.values()) < self.most_parallel, (
                "over max_parallel"
            )
        for device in slot.devices:
            others = [other for other in self.on(device) if other is not task]
            shares = sum(other.demand.share for other in others if other.has_share)
            assert shares + task.demand.share <= 1, "over-committed shares"
            for part in () if task.slot else ("memory", "sms"):
                if getattr(slot, part):
                    self.check_reservation(task, device, part, getattr(slot, part), others)

    def check_reservation(self, task, device, part, amount, others):
        left = self.free(device, part) - amount
        # It may go over only if waiting is hopeless: all who hold room there may be waiting for it.
        for other in others if left < 0 else ():
            if other.slot.memory or other.slot.sms or (other.has_share and other.demand.share):
                assert other.state == "blocked", f"over-committed {part}"
                assert other.rank > task.rank, f"over-committed {part}"
        for other in self.live.values() if task.event.may_block else ():
            needs_room = other.declared and not other.slot and not self.has_exited(other.number)
            if needs_room and other.rank < task.rank and other is not task.parent and not other.cancelled:
                for theirs in other.demand.slots:
                    if device in theirs.devices:
                        assert getattr(theirs, part) <= max(0, left), f"took {part} from an earlier task"

    def check_overtaking(self, task, slot):
        """The oldest task that lacks only a share is passed a bounded number of times."""
        ready = (each for each in self.live.values() if self.is_ready(each))
        oldest = min(ready, key=lambda each: each.rank, default=None)
        if oldest is not self.oldest or oldest is task:
            self.oldest, self.overtaken = oldest, 0
        if oldest in (None, task) or oldest.items_left is not None or not oldest.declared:
            return
        slots = [oldest.slot] if oldest.slot else oldest.demand.slots
        may_lack_thread = oldest.state == "new" and self.count > machine.MOST_FOR_WAITING
        if not may_lack_thread and not any(each.memory or each.sms for each in slots):
            self.overtaken += any(set(each.devices) & set(slot.devices) for each in slots)
            assert self.overtaken <= PATIENCE, "starved by overtaking"

    def tell(self, event, books=lambda: None):
        """As in the runtime, a measurement comes before the event."""
        spent = {task.number: task.spent for task in self.live.values() if task.slot}
        available = {
            device: MEMORY - self.variables[device] - sum(task.spent for task in self.on(device))
            for device in self.devices
        }
        self.carry_out(Measured(available, spent))
        books()
        self.carry_out(event)
        assert not self.live or any(map(self.can_advance, self.live.values())), "deadlocked"

    def carry_out(self, event):
        for instruction in self.scheduler.handle(event):
            task = self.live[instruction.task]
            match instruction:
                case Launch():
                    assert task.state == "new"
                    assert self.is_ready(task)
                    self.admit(task, instruction.slot)
                case Resume() if event == CancelRequested(task.number):
                    assert task.state in ("blocked", "asking")
                    task.state = "running"
                case Resume():
                    assert task.state != "new"
                    assert self.is_ready(task)
                    self.admit(task, instruction.slot)
                case AskToStop():
                    assert task.state in ("running", "blocked", "asking")
                case Discard():
                    assert task.state == "new"
                    del self.live[task.number]
        for number, shortage in self.scheduler.newly_queued():
            assert self.is_ready(self.live[number])
            assert shortage.at_once >= 1

    def admit(self, task, slot):
        assert (slot is not None) == (task.declared and task.items_left is None)
        if slot:
            self.check_room(task, slot)
            self.check_overtaking(task, slot)
            task.slot, task.has_share = slot, True
        task.state = "running"

    # The runtime's part

    def some_demand(self):
        choice, devices = self.random.choice, self.devices
        share, groups = choice(SHARES), choice([[(choice(devices),)]] * 2 + [[(each,) for each in devices]])
        if len(devices) > 1 and self.random.random() < 0.15:
            share, groups = Fraction(1), [tuple(devices[:2])]
        memory, sms = choice([0, 0, 0, 1, 3, 6, 10, MEMORY]), Fraction(choice([0] * 8 + [1, 2, 3]), 4)
        return Demand(
            share, tuple(Slot(group, memory, sms, choice([0, 1])) for group in groups), choice([-1, 0, 0, 1])
        )

    def some_before(self, rank):
        earlier = [t.number for t in self.live.values() if t.rank < rank and t.rank != (rank[0], 0)]
        return frozenset(self.random.sample(earlier, min(len(earlier), self.random.choice([0, 0, 1, 2]))))

    def submit(self, demand, parent=None, items=None, independent=False):
        number = self.count = self.count + 1
        rank = (parent.number, number) if parent else (number, 0)
        declared = items is None and len(demand.slots) == 1
        event = Submitted(number, demand if declared else None, parent=parent and parent.number)
        if not independent:
            event = replace(event, may_block=self.random.random() < 0.5)
        if not independent and not parent:
            event = replace(event, after_body=self.some_before(rank), after_device=self.some_before(rank))
        task = Task(number, rank, demand, event, declared=declared, items_left=items, parent=parent)

        def books():
            self.live[number] = task
            if parent:
                parent.declared |= declared

        self.tell(event, books)

    def change(self, task, event, **fields):
        self.tell(event, lambda: vars(task).update(fields))

    def request(self, task, demand):
        def books():
            vars(task).update(
                state="asking", demand=demand, declared=True, slot=None, has_share=False, spent=0
            )
            if task.parent:
                task.parent.declared = True

        self.tell(Requested(task.number, demand), books)

    def cancel(self, task):
        self.change(task, CancelRequested(task.number), cancelled=True)
        for item in reversed(self.items(task)):
            self.cancel(item)

    def nudge(self, task):
        def books():
            for other in self.live.values():
                if other.state in ("blocked", "new") and task.number in other.blockers:
                    other.blockers = frozenset({0})  # no task has this number, so it counts as ended

        self.tell(Nudged(task.number), books)

    def advance(self, task):
        roll = self.random.random()
        on = frozenset(number for number in self.some_before(task.rank) if not self.has_exited(number))
        may_defer = task.state == "running" and not (task.has_begun or task.cancelled or task.parent)
        task.has_begun = True
        if may_defer and roll > 0.7 and (on or self.scheduler.is_short_of_threads(task.number)):
            unstarted = {"state": "new", "has_begun": False, "slot": None, "has_share": False}
            self.change(task, Deferred(task.number, on), blockers=on, **unstarted)
        elif task.state == "draining":
            self.tell(Drained(task.number), lambda: self.live.pop(task.number))
        elif roll < 0.1:
            if task.slot and task.slot.memory:
                task.spent = self.random.randint(0, task.slot.memory + 1)
            self.nudge(task)
        elif on and (task.event.may_block or roll < 0.2):  # some waits cannot be foreseen
            self.change(task, Blocked(task.number, on), state="blocked", blockers=on, has_share=False)
        elif task.items_left and not task.cancelled:
            task.items_left -= 1
            self.submit(task.demand, parent=task)
        elif task.items_left is None and not task.cancelled and not task.slot:
            self.request(task, task.demand)
        elif task.slot and not task.cancelled and not task.parent and roll > 0.92:
            share = self.random.choice([task.demand.share, Fraction(1)])
            self.request(task, replace(task.demand, slots=(task.slot,), share=share))
        else:
            self.change(task, BodyExited(task.number), state="draining")

    def movable(self):
        return [task for task in self.live.values() if self.can_advance(task)]

    def play(self, cells):
        random = self.random
        while cells:
            roll = random.random()
            if not self.live or roll < 0.4:
                cells -= 1
                self.submit(self.some_demand(), items=random.randint(0, 8) if roll < 0.04 else None)
            elif roll < 0.43:
                self.cancel(random.choice(list(self.live.values())))
            elif roll < 0.45:
                limit = random.choice([None, 1, 2, 4])
                self.tell(Limited(limit), lambda limit=limit: setattr(self, "most_parallel", limit))
            elif roll < 0.48:
                self.variables[random.choice(self.devices)] = random.choice([0, 0, 2, 8])
            else:
                self.advance(random.choice(self.movable()))

    def finish_under_pressure(self):
        """Small urgent tasks keep coming and no device is left idle, yet all the others must end."""
        last, steps = self.count, 200 * (len(self.live) + 8)
        while any(task.rank[0] <= last for task in self.live.values()):
            assert (steps := steps - 1), "starved under pressure"
            for device in self.devices:
                small = Demand(Fraction(1, 100), (Slot((device,), memory=1),), priority=1)
                while sum(t.rank[0] > last and t.demand == small for t in self.live.values()) < 2:
                    self.submit(small, independent=True)
            task = min(self.movable(), key=lambda task: task.rank[0] > last)
            if task.rank[0] > last and task.state == "running":
                self.change(task, BodyExited(task.number), state="draining")
            else:
                self.advance(task)


@seed(0)
@settings(max_examples=150, deadline=None, database=None)
@given(
    st.randoms(use_true_random=True), st.integers(1, 40), st.sampled_from([3, 512]), st.sampled_from([1, 32])
)
def test_never_over_committed_deadlocked_or_starved(random, cells, threads, lookahead):
    with (
        mock.patch.multiple(queue, PATIENCE=PATIENCE, LOOKAHEAD=lookahead),
        mock.patch.multiple(machine, MOST_THREADS=threads, MOST_FOR_WAITING=threads - 1),
    ):
        simulation = Simulation(random)
        simulation.play(cells)
        if random.random() < 0.3:
            simulation.finish_under_pressure()
        while simulation.live:
            simulation.advance(random.choice(simulation.movable()))
        assert not simulation.scheduler.wants_memory


RANKS = st.tuples(st.integers(0, 20), st.sampled_from([0, 1, 2, 77, 2**32 - 1]))


@seed(0)
@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(RANKS, st.integers(0, 5), RANKS), max_size=40))
def test_the_largest_earlier_need_is_that_found_by_looking_at_all(steps):
    needs, plain = Needs(), {}
    for rank, need, asked in steps:
        needs.set(rank, need)
        plain[rank] = need
        assert needs.largest_before(asked) == max((n for r, n in plain.items() if r < asked), default=0)
