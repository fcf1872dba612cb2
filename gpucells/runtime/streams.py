"""Where each task's random numbers come from. It depends on the order of cells, never on timing.

Under "split", a task takes the notebook's state, and whatever comes next continues from a seed that is
hashed from it, or from the task's first seed if its source shows that it sets one. Under "exact", what
comes next continues from the task's final state.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpucells.adapters.generators.family import Family, digest


@dataclass(frozen=True, slots=True)
class Origin:
    key: int | None = None  # what later seeds are hashed from, and the seed if there is no state
    state: Any = None

    def next(self) -> Origin:
        return Origin(None if self.key is None else digest(self.key.to_bytes(8)))

    def load(self, family: Family, generator: Any) -> None:
        if self.state is not None:
            family.restore(generator, self.state)
        elif self.key is not None:
            family.seed(generator, self.key)


UNSEEDED = Origin()


@dataclass(frozen=True, slots=True)
class Fork:
    """Where one item of a map starts: from a seed hashed from the map's start and the item's index."""

    whole: Stream
    index: int


@dataclass(eq=False, slots=True)
class Stream:
    """One task's use of one library's generator."""

    task: int
    before: Source
    exact: bool
    will_seed: bool
    generator: Any = None  # once it has drawn or seeded
    drew: bool = False
    inherited: bool = False  # it, or one of its items, drew before seeding
    ended: bool = False
    handed_on: Origin | None = None

    def inherit(self) -> None:
        (self.before.whole if isinstance(self.before, Fork) else self).inherited = True

    @property
    def undecided(self) -> bool:
        return self.handed_on is None and not self.ended and (self.exact or self.will_seed)


Source = Stream | Fork | Origin


def resolve(source: Source) -> Stream | Origin:
    """What follows `source`, or the stream of the task that has yet to decide it."""
    if isinstance(source, Fork):
        start = resolve(source.whole.before)
        if isinstance(start, Stream) or start.key is None:
            return start
        return Origin(digest(start.key.to_bytes(8) + source.index.to_bytes(8)))
    passed: list[Stream] = []
    while isinstance(source, Stream):
        if source.undecided:
            return source
        if source.handed_on is None:
            passed.append(source)
        source = source.handed_on or source.before
    assert isinstance(source, Origin)  # no cell follows on from an item
    for stream in reversed(passed):
        stream.before = source
        source = stream.handed_on = source if stream.exact else source.next()
    return source
