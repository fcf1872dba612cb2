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


@dataclass(eq=False, slots=True)
class Stream:
    """One task's use of one library's generator."""

    task: int
    before: Stream | Origin
    exact: bool
    will_seed: bool
    generator: Any = None  # once it has drawn or seeded
    drew: bool = False
    ended: bool = False
    handed_on: Origin | None = None

    @property
    def undecided(self) -> bool:
        return self.handed_on is None and not self.ended and (self.exact or self.will_seed)


def resolve(source: Stream | Origin) -> Stream | Origin:
    """What follows `source`, or the stream of the task that has yet to decide it."""
    passed: list[Stream] = []
    while isinstance(source, Stream):
        if source.undecided:
            return source
        if source.handed_on is None:
            passed.append(source)
        source = source.handed_on or source.before
    for stream in reversed(passed):
        stream.before = source
        source = stream.handed_on = source if stream.exact else source.next()
    return source
