"""The scheduler as data: no threads, no GPU and no clock."""

import sys
from fractions import Fraction

import pytest

from gpucells.scheduler.capacity import Resource, Shortage
from gpucells.scheduler.machine import MOST_THREADS, Scheduler
from gpucells.scheduler.messages import (
    AskToStop,
    Blocked,
    BodyExited,
    CancelRequested,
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
from gpucells.scheduler.queue import LOOKAHEAD, PATIENCE

WHOLE, HALF, SMALL = Fraction(1), Fraction(1, 2), Fraction(1, 100)
GIB = 2**30
FIRST, SECOND = "cuda:0", "cuda:1"
HIGH, LOW = 1, -1


def demand(share=SMALL, gib=0, on=(FIRST,), sms=Fraction(0), priority=0):
    return Demand(share, (Slot(on, int(gib * GIB), sms),), priority)


class Machine(Scheduler):
    """Two GPUs of 8 GiB. The methods that send events return the tasks that may then run."""

    def __init__(self):
        super().__init__()
        self.measure(8)

    def tell(self, event):
        return [step.task for step in self.handle(event) if isinstance(step, Launch | Resume)]

    def submit(self, task, *share, after=(), may_block=False, parent=None, **wanted):
        return self.tell(
            Submitted(task, demand(*share, **wanted), frozenset(after), frozenset(), may_block, parent)
        )

    def block(self, task, on):
        return self.tell(Blocked(task, frozenset({on})))

    def end(self, task):
        return self.tell(BodyExited(task)) + self.tell(Drained(task))

    def measure(self, free, spent=()):
        return self.tell(
            Measured({FIRST: free * GIB, SECOND: 8 * GIB}, {task: gib * GIB for task, gib in spent})
        )

    def reason(self, task):
        return dict(self.newly_queued())[task]


@pytest.fixture
def gpus():
    return Machine()


# Order


def test_a_reader_starts_when_python_ends_and_after_waits_for_the_device(gpus):
    gpus.submit(1)
    gpus.submit(2, after={1})
    gpus.tell(Submitted(3, demand(), after_device=frozenset({1})))

    assert gpus.tell(BodyExited(1)) == [2]
    assert gpus.tell(Drained(1)) == [3]


def test_a_nudge_wakes_the_blocked_but_not_those_yet_to_start(gpus):
    gpus.submit(1)
    gpus.submit(2, after={1})
    gpus.submit(3)
    gpus.block(3, on=1)

    assert gpus.tell(Nudged(1)) == [3]
    assert gpus.end(1) == [2]


def test_waiting_for_a_later_task_is_refused(gpus):
    gpus.submit(1)
    gpus.submit(2)
    with pytest.raises(RuntimeError, match="earlier"):
        gpus.block(1, on=2)


def test_blocked_tasks_use_a_bounded_number_of_threads(gpus):
    gpus.submit(0)
    launched = 1
    for task in range(1, MOST_THREADS + 10):
        if gpus.submit(task):
            launched += 1
            gpus.block(task, on=0)

    assert launched == MOST_THREADS
    assert gpus.reason(MOST_THREADS).resource is Resource.THREAD


# Cancelling


def test_a_cancelled_task_keeps_its_share_until_it_has_left_the_device(gpus):
    gpus.submit(1, WHOLE)
    gpus.submit(2, WHOLE)

    assert gpus.handle(CancelRequested(1)) == [AskToStop(1)]
    assert gpus.tell(BodyExited(1)) == []
    assert gpus.tell(Drained(1)) == [2]


def test_a_task_that_never_started_is_discarded_and_a_late_cancel_does_nothing(gpus):
    gpus.submit(1, WHOLE)
    gpus.submit(2, WHOLE)

    assert gpus.handle(CancelRequested(2)) == [Discard(2)]
    assert gpus.handle(CancelRequested(2)) == []
    assert gpus.end(1) == []


def test_a_cancelled_task_unwinds_without_waiting_for_room(gpus):
    gpus.submit(1, WHOLE)
    gpus.tell(Submitted(2, None))
    gpus.tell(Requested(2, demand(gib=1)))

    assert gpus.handle(CancelRequested(2)) == [AskToStop(2), Resume(2)]
    assert not gpus.wants_memory


# Shares and devices


@pytest.mark.parametrize("parts", [3, 9, 10, 100])
def test_shares_are_exact_fractions(gpus, parts):
    launched = [gpus.submit(task, Fraction(1, parts)) for task in range(parts + 1)]

    assert launched == [[task] for task in range(parts)] + [[]]
    assert gpus.reason(parts) == Shortage(Resource.SHARE, FIRST, 8 * GIB, at_once=parts)


def test_a_task_with_no_share_runs_beside_one_with_the_whole_gpu(gpus):
    gpus.submit(1, WHOLE)
    assert gpus.submit(2, Fraction(0)) == [2]


def test_a_blocked_task_yields_its_share_to_the_one_it_waits_for(gpus):
    gpus.submit(1, HALF)
    gpus.submit(2, WHOLE)
    assert gpus.submit(3, HALF) == [3]
    assert gpus.end(1) == []

    assert gpus.block(3, on=2) == [2]
    assert gpus.end(2) == [3]


def test_a_task_on_two_gpus_takes_both_or_neither(gpus):
    gpus.submit(1, on=(SECOND,))
    assert gpus.submit(2, WHOLE, on=(FIRST, SECOND)) == []
    assert gpus.submit(3, WHOLE) == [3]

    assert gpus.end(1) == []
    assert gpus.end(3) == [2]
    assert gpus.submit(4) + gpus.submit(5, on=(SECOND,)) == []
    assert gpus.end(2) == [4, 5]


def test_any_device_means_the_cheapest_that_fits_and_then_the_least_busy(gpus):
    def place(task, *costs):
        slots = tuple(Slot((device,), cost=cost) for device, cost in zip((FIRST, SECOND), costs, strict=True))
        gpus.tell(Submitted(task, None))
        (resume,) = gpus.handle(Requested(task, Demand(Fraction(1, 3), slots)))
        return resume.slot.devices[0]

    assert [place(1, 0, 0), place(2, 0, 0)] == [FIRST, SECOND]
    assert [place(3, 9, 0), place(4, 9, 0), place(5, 9, 0)] == [SECOND, SECOND, FIRST]


def test_a_retry_that_must_run_alone_waits_for_the_others(gpus):
    gpus.submit(1, HALF)
    gpus.submit(2, HALF)

    assert gpus.tell(Requested(1, demand(WHOLE))) == []
    assert gpus.end(2) == [1]


def test_multiprocessors_are_not_given_twice(gpus):
    assert [gpus.submit(task, sms=HALF) for task in (1, 2, 3)] == [[1], [2], []]
    assert gpus.reason(3).resource is Resource.SMS
    assert gpus.end(2) == [3]


# Memory


def test_memory_is_admitted_against_what_is_free_less_unspent_reservations(gpus):
    gpus.submit(1, gib=6)

    assert gpus.submit(2, gib=3) == []
    assert gpus.reason(2) == Shortage(Resource.MEMORY, FIRST, free=2 * GIB, at_once=2)
    assert gpus.end(1) == [2]


def test_what_a_task_has_spent_is_not_counted_twice(gpus):
    gpus.submit(1, gib=6)
    gpus.measure(free=3, spent=[(1, 5)])

    assert gpus.submit(2, gib=2) == [2]
    assert gpus.submit(3, gib=1) == []


def test_a_task_starts_when_a_plain_cell_frees_memory(gpus):
    gpus.measure(free=2)
    gpus.submit(1)
    assert gpus.submit(2, gib=4) == []
    assert gpus.wants_memory

    assert gpus.measure(free=4) == [2]
    assert not gpus.wants_memory


def test_with_nothing_else_running_a_task_starts_whatever_is_free(gpus):
    gpus.measure(free=2)
    assert gpus.submit(1, gib=6) == [1]


def test_a_blocked_task_keeps_its_memory(gpus):
    gpus.submit(1, on=(SECOND,))
    gpus.submit(2, gib=6, may_block=True)
    gpus.block(2, on=1)

    assert gpus.submit(3, gib=6) == []
    assert gpus.end(1) == [2]
    assert gpus.end(2) == [3]


def test_a_task_that_has_queued_for_long_lets_the_holder_of_its_memory_finish(gpus):
    gpus.submit(1, on=(SECOND,))
    gpus.submit(2, gib=6, may_block=True)
    gpus.block(2, on=1)
    gpus.submit(3, gib=6)
    for task in range(4, 4 + PATIENCE):
        gpus.submit(task)
        gpus.end(task)

    assert gpus.end(1) == [2]
    assert gpus.end(2) == [3]


@pytest.mark.parametrize(
    ("large", "small"), [({"gib": 6}, {"gib": 2}), ({"sms": Fraction(3, 4)}, {"sms": Fraction(1, 4)})]
)
def test_a_task_that_may_block_leaves_room_for_an_earlier_one(gpus, large, small):
    gpus.submit(1)
    gpus.submit(2, after={1}, **large)

    assert gpus.submit(3, may_block=True, **large) == []
    assert gpus.reason(3).resource is Resource.EARLIER
    assert gpus.submit(4, may_block=True, **small) == [4]
    assert gpus.submit(5, may_block=True, **small) == []
    assert gpus.end(1) == [2]


def test_a_task_that_may_block_leaves_room_for_an_earlier_one_that_has_yet_to_ask(gpus):
    assert gpus.tell(Submitted(1, None, expects=demand(gib=6).slots)) == [1]

    assert gpus.submit(2, may_block=True, gib=6) == []
    assert gpus.reason(2).resource is Resource.EARLIER
    assert gpus.tell(Requested(1, demand(gib=6))) == [1]
    assert gpus.end(1) == [2]


def test_a_task_that_cannot_block_may_borrow_what_an_earlier_one_needs(gpus):
    gpus.submit(1)
    gpus.submit(2, gib=6, after={1})

    assert gpus.submit(3, gib=6) == [3]
    assert gpus.end(1) == []
    assert gpus.end(3) == [2]


def test_a_task_starts_rather_than_hang_if_its_memory_is_held_by_one_that_waits_for_it(gpus):
    gpus.submit(1)
    gpus.submit(2, gib=6, after={1})
    gpus.submit(3, gib=6)
    gpus.block(3, on=2)

    assert gpus.end(1) == [2]


# Priority, max_parallel and fairness


def test_the_queue_goes_by_priority_and_then_by_order(gpus):
    gpus.submit(0, WHOLE)
    for task, priority in enumerate([LOW, 0, HIGH, 0, HIGH], start=1):
        gpus.submit(task, WHOLE, priority=priority)

    assert [gpus.end(task) for task in (0, 3, 5, 2, 4)] == [[3], [5], [2], [4], [1]]


def test_high_priority_passes_low_only_so_often(gpus):
    gpus.submit(0, WHOLE)
    gpus.submit(1, WHOLE, priority=LOW)
    order = [0]
    for task in range(2, 60):
        gpus.submit(task, WHOLE, priority=HIGH)
        order += gpus.end(order[-1])

    assert order.index(1) == PATIENCE + 1


def test_max_parallel_spans_devices_and_can_change(gpus):
    gpus.tell(Limited(2))
    assert gpus.submit(1) + gpus.submit(2) + gpus.submit(3, on=(SECOND,)) + gpus.submit(4) == [1, 2]
    assert gpus.reason(3).resource is Resource.PARALLEL

    assert gpus.block(2, on=1) == [3]
    assert gpus.tell(Limited(1)) + gpus.end(3) == []
    assert gpus.tell(Limited(None)) == [4]


@pytest.mark.parametrize("large", [demand(WHOLE), demand(gib=8), demand(WHOLE, on=(FIRST, SECOND))])
def test_small_tasks_pass_a_large_one_only_so_often(gpus, large):
    gpus.submit(0, gib=0.1)
    gpus.tell(Submitted(1, large))

    passed = [task for task in range(2, 60) if gpus.submit(task, gib=0.1)]

    assert len(passed) == PATIENCE
    assert gpus.reason(59).resource is Resource.QUEUE_ORDER
    assert [started for task in (0, *passed) for started in gpus.end(task)] == [1]


def test_a_queue_for_one_gpu_does_not_hold_up_another(gpus):
    gpus.submit(0, HALF)
    for task in range(1, 100):
        gpus.submit(task, WHOLE, gib=task / 100)
    for task in range(100, 150):
        gpus.submit(task)

    assert gpus.submit(150, gib=1, on=(SECOND,)) == [150]


def test_a_small_task_passes_any_number_of_equal_ones(gpus):
    for task in range(200):
        gpus.submit(task, gib=6)
    assert gpus.submit(200, gib=1) == [200]


def test_tasks_beyond_the_lookahead_say_why_they_wait_and_get_their_turn(gpus):
    large, small = LOOKAHEAD + 1, LOOKAHEAD + 2
    for task in range(large + 1):
        gpus.submit(task, gib=6 + task / 100)
    assert gpus.reason(large).resource is Resource.MEMORY
    assert gpus.submit(small, gib=1) == []
    assert gpus.reason(small).resource is Resource.QUEUE_ORDER

    assert gpus.end(0) + gpus.end(1) == [1, 2, small]


def test_the_holder_of_memory_is_never_left_beyond_the_lookahead(gpus):
    holder = LOOKAHEAD + 1
    gpus.submit(0, on=(SECOND,))
    for task in range(1, holder):
        gpus.tell(Submitted(task, None))
    gpus.submit(holder, gib=6)
    gpus.submit(holder + 1)
    gpus.block(holder, on=0)
    for task in range(1, holder):
        gpus.tell(Requested(task, demand(gib=6 + task / 100)))

    assert gpus.end(0) == [holder]


def test_a_task_that_is_shut_out_of_an_idle_gpu_gets_its_turn(gpus):
    gpus.tell(Submitted(0, None))
    gpus.submit(1, gib=6, on=(SECOND,))
    gpus.block(1, on=0)
    gpus.submit(2, WHOLE, gib=6, on=(FIRST, SECOND))
    for task in range(3, 3 + PATIENCE):
        gpus.submit(task)
        gpus.end(task)
    order = gpus.submit(100, WHOLE, priority=HIGH)
    assert gpus.end(0) == []

    for task in range(101, 102 + PATIENCE):
        gpus.submit(task, WHOLE, priority=HIGH)
        order += gpus.end(task - 1)

    assert 1 in order


# Maps


def test_a_map_holds_nothing_and_its_items_take_its_place_in_the_order(gpus):
    gpus.tell(Limited(1))
    gpus.tell(Submitted(1, None))
    assert gpus.submit(2, parent=1) == [2]
    gpus.submit(3)
    gpus.submit(4, parent=1)

    assert gpus.end(2) == [4]
    assert gpus.end(4) == [3]


def test_an_item_may_wait_for_an_earlier_item_but_not_for_a_later_cell(gpus):
    gpus.tell(Submitted(1, None))
    gpus.submit(2)
    gpus.submit(3, parent=1)
    gpus.submit(4, parent=1)
    gpus.block(4, on=3)

    assert gpus.end(3) == [4]
    with pytest.raises(RuntimeError, match="earlier"):
        gpus.block(4, on=2)


def test_a_long_map_does_not_starve_a_later_large_task(gpus):
    gpus.tell(Submitted(0, None))
    gpus.submit(1, HALF, parent=0)
    gpus.submit(2, WHOLE)
    running, item = 1, 3
    while gpus.submit(item, HALF, parent=0) and item < 100:
        gpus.end(running)
        running, item = item, item + 1

    assert item - 3 == PATIENCE
    assert gpus.end(running) == [2]


def test_memory_is_kept_for_a_map_between_its_items(gpus):
    gpus.tell(Submitted(1, None))
    gpus.submit(2, gib=6, may_block=True, parent=1)
    gpus.submit(3, gib=6, may_block=True)

    assert gpus.end(2) == []
    assert gpus.submit(4, gib=6, may_block=True, parent=1) == [4]
    assert gpus.end(4) == []
    assert gpus.end(1) == [3]


# Long queues

BACKLOGS = {
    "equal": lambda task: Submitted(task, demand(WHOLE)),
    "each its own share": lambda task: Submitted(task, demand(1 - Fraction(task, 10**5))),
    "each its own memory": lambda task: Submitted(task, demand(gib=5 + task / 10**5)),
    "may block": lambda task: Submitted(task, demand(WHOLE, gib=1), may_block=True),
    "may block, each its own memory": lambda task: Submitted(
        task, demand(WHOLE, gib=1 + task / 10**5), may_block=True
    ),
    "behind the first": lambda task: Submitted(task, demand(WHOLE, gib=1), frozenset({0})),
}


def calls_to_serve(backlog, queued):
    """Function calls are counted because, unlike seconds, they are the same on every run."""
    gpus, calls = Machine(), 0
    gpus.tell(Submitted(0, None))
    running = [started for task in range(1, queued) for started in gpus.tell(backlog(task))]
    gpus.newly_queued()

    def count(*_):
        nonlocal calls
        calls += 1

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        for task in range(queued, queued + 10):
            running += gpus.submit(task, WHOLE, gib=1, may_block=True) + gpus.tell(Nudged(0))
            running += gpus.end(running.pop())
            gpus.newly_queued()
    finally:
        sys.setprofile(previous)
    return calls


@pytest.mark.parametrize("backlog", BACKLOGS.values(), ids=BACKLOGS)
def test_work_per_event_does_not_grow_with_the_queue(backlog):
    assert calls_to_serve(backlog, 600) < 1.3 * calls_to_serve(backlog, 60)
