"""Which task a draw waits for, at the end of a long queue."""

from types import SimpleNamespace

from gpucells.model.claims import Claims
from gpucells.rng.sequence import UNSEEDED, GeneratorUse, Origin, resolve


def queue(origin, length):
    """Every other task draws, beginning with the first."""
    uses = [origin]
    for at in range(length):
        cell = SimpleNamespace(claims=Claims(draws=set() if at % 2 else {"torch"}))
        uses.append(GeneratorUse("torch", cell, uses[-1], exact=True))
    return uses[1:]


def test_after_a_seed_the_search_ends_at_the_nearest_task_that_draws():
    uses = queue(Origin(1), 100)

    found = resolve(uses[-1])
    assert (found.awaited, found.running) == (uses[-2], uses[-2:])

    uses[-2].ended = True  # without having drawn
    assert resolve(uses[-1]).awaited is uses[-4]


def test_without_a_seed_a_draw_overtakes_them_all():
    uses = queue(UNSEEDED, 100)

    found = resolve(uses[-1])

    assert (found.awaited, found.running) == (None, uses)
