"""Random workloads, in which tasks block, are cancelled and end in any order."""

from fractions import Fraction

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from gpucells.scheduler.machine import PATIENCE, Phase, Scheduler
from gpucells.scheduler.messages import (
    AskToStop,
    Blocked,
    BodyExited,
    CancelRequested,
    Discard,
    Drained,
    Launch,
    Nudged,
    Resume,
    Submitted,
)

SHARES = [Fraction(0), Fraction(1, 100), Fraction(1, 8), Fraction(1, 3), Fraction(1, 2), Fraction(1)]


class Simulation:
    """Plays the runtime's part, and keeps its own books to check the scheduler's against."""

    def __init__(self, random):
        self.random = random
        self.scheduler = Scheduler()
        self.submitted = {}
        self.running, self.blocked, self.draining = set(), set(), set()
        self.holding, self.cancelled, self.exited, self.gone = set(), set(), set(), set()
        self.launched = set()
        self.overtaken = {}

    def tell(self, event):
        for instruction in self.scheduler.handle(event):
            task = instruction.task
            match instruction:
                case Launch():
                    assert task not in self.launched | self.cancelled
                    assert self.submitted[task].after_body <= self.exited
                    assert self.submitted[task].after_device <= self.gone
                    self.launched.add(task)
                    self.admit(task)
                case Resume():
                    self.blocked.remove(task)
                    self.admit(task)
                case AskToStop():
                    assert task in self.running | self.blocked
                case Discard():
                    assert task not in self.launched
                    self.exited.add(task)
                    self.gone.add(task)
        self.check()

    def admit(self, task):
        self.running.add(task)
        self.overtaken.pop(task, None)
        if task not in self.cancelled:
            self.holding.add(task)
            for other in range(task):
                if self.scheduler.phase(other) is Phase.READY:
                    self.overtaken[other] = self.overtaken.get(other, 0) + 1

    def check(self):
        assert sum(self.submitted[task].share for task in self.holding) <= 1, "over-committed"
        assert max(self.overtaken.values(), default=0) <= PATIENCE, "starved"
        if self.submitted.keys() - self.gone:
            assert self.running or self.draining, "deadlocked"

    def some_earlier(self, task):
        return frozenset(self.random.sample(range(task), min(task, self.random.choice([0, 0, 1, 2]))))

    def submit(self):
        task = len(self.submitted)
        event = Submitted(task, self.random.choice(SHARES), self.some_earlier(task), self.some_earlier(task))
        self.submitted[task] = event
        self.tell(event)

    def cancel(self):
        task = self.random.choice(list(self.submitted))
        self.cancelled.add(task)
        self.overtaken.pop(task, None)
        self.tell(CancelRequested(task))

    def advance(self):
        task = self.random.choice(sorted(self.running | self.draining))
        if task in self.draining:
            self.draining.remove(task)
            self.holding.discard(task)
            self.gone.add(task)
            self.tell(Drained(task))
        elif self.random.random() < 0.1:
            self.tell(Nudged(task))
        elif task not in self.cancelled and (on := self.some_earlier(task) - self.exited):
            self.running.remove(task)
            self.holding.remove(task)
            self.blocked.add(task)
            self.tell(Blocked(task, on))
        else:
            self.running.remove(task)
            self.draining.add(task)
            self.exited.add(task)
            self.tell(BodyExited(task))


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(st.randoms(use_true_random=True), st.integers(1, 80))
def test_never_over_committed_deadlocked_or_starved(random, tasks):
    simulation = Simulation(random)
    while len(simulation.gone) < tasks:
        idle = not (simulation.running or simulation.draining)
        if len(simulation.submitted) < tasks and (idle or random.random() < 0.4):
            simulation.submit()
        elif random.random() < 0.05:
            simulation.cancel()
        else:
            simulation.advance()
