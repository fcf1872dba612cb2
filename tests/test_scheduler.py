"""The scheduler as data: no threads, no GPU and no clock."""

from fractions import Fraction

import pytest

from gpucells.scheduler.machine import MOST_THREADS, PATIENCE, Scheduler
from gpucells.scheduler.messages import (
    AskToStop,
    Blocked,
    BodyExited,
    CancelRequested,
    Discard,
    Drained,
    Launch,
    Resume,
    Submitted,
)

WHOLE, HALF, SMALL = Fraction(1), Fraction(1, 2), Fraction(1, 100)


@pytest.fixture
def scheduler():
    return Scheduler()


def end(scheduler, task):
    return scheduler.handle(BodyExited(task)) + scheduler.handle(Drained(task))


def test_a_hundred_shares_of_a_hundredth_fit_exactly(scheduler):
    launched = [scheduler.handle(Submitted(task, SMALL)) for task in range(101)]
    assert launched == [[Launch(task)] for task in range(100)] + [[]]


def test_a_cancelled_task_keeps_its_share_until_it_has_left_the_device(scheduler):
    scheduler.handle(Submitted(1, WHOLE))
    scheduler.handle(Submitted(2, WHOLE))

    assert scheduler.handle(CancelRequested(1)) == [AskToStop(1)]
    assert scheduler.handle(BodyExited(1)) == []
    assert scheduler.handle(Drained(1)) == [Launch(2)]


def test_a_reader_starts_when_python_ends_and_after_waits_for_the_device(scheduler):
    scheduler.handle(Submitted(1, SMALL))
    scheduler.handle(Submitted(2, SMALL, after_body=frozenset({1})))
    scheduler.handle(Submitted(3, SMALL, after_device=frozenset({1})))

    assert scheduler.handle(BodyExited(1)) == [Launch(2)]
    assert scheduler.handle(Drained(1)) == [Launch(3)]


def test_a_blocked_task_yields_its_share_to_the_one_it_waits_for(scheduler):
    scheduler.handle(Submitted(1, HALF))
    scheduler.handle(Submitted(2, WHOLE))
    assert scheduler.handle(Submitted(3, HALF)) == [Launch(3)]
    assert end(scheduler, 1) == []

    assert scheduler.handle(Blocked(3, frozenset({2}))) == [Launch(2)]
    assert end(scheduler, 2) == [Resume(3)]


def test_a_task_that_never_started_is_discarded_and_a_late_cancel_does_nothing(scheduler):
    scheduler.handle(Submitted(1, WHOLE))
    scheduler.handle(Submitted(2, WHOLE))

    assert scheduler.handle(CancelRequested(2)) == [Discard(2)]
    assert scheduler.handle(CancelRequested(2)) == []
    assert end(scheduler, 1) == []


def test_small_tasks_pass_a_large_one_only_so_often(scheduler):
    scheduler.handle(Submitted(0, SMALL))
    scheduler.handle(Submitted(1, WHOLE))

    passed = [task for task in range(2, 60) if scheduler.handle(Submitted(task, SMALL))]

    assert len(passed) == PATIENCE
    assert [step for task in (0, *passed) for step in end(scheduler, task)] == [Launch(1)]


def test_blocked_tasks_use_a_bounded_number_of_threads(scheduler):
    scheduler.handle(Submitted(0, SMALL))
    launched = 1
    for task in range(1, MOST_THREADS + 10):
        if scheduler.handle(Submitted(task, SMALL)):
            launched += 1
            scheduler.handle(Blocked(task, frozenset({0})))
    assert launched == MOST_THREADS


def test_waiting_for_a_later_task_is_refused(scheduler):
    scheduler.handle(Submitted(1, SMALL))
    scheduler.handle(Submitted(2, SMALL))
    with pytest.raises(RuntimeError, match="earlier"):
        scheduler.handle(Blocked(1, frozenset({2})))
