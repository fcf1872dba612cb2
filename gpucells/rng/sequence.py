"""Where each task's random numbers come from. It depends on the order of cells, never on timing.

Under "exact", what comes after a task continues from its final state. Under "split", it continues from a
seed that is hashed from the task's start, or from its first seed if its source shows that it sets one.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from typing import Any

from gpucells.core.cells import Cell
from gpucells.model.errors import GPUCellsError
from gpucells.rng.libraries.family import Family, Placeholder, digest


class SequenceBroken(GPUCellsError):
    """A cell cannot have, or did not get, the random numbers that it gets top to bottom."""


@dataclass(frozen=True, slots=True)
class Origin:
    key: int | None = None  # what later seeds are hashed from, and the seed if there is no state
    state: Any = None
    seeded: bool = True  # else it goes back to the system's entropy, and there is no sequence to keep
    left_in: str | None = None  # the task in whose worker the state had to stay

    @classmethod
    def independent(cls) -> Origin:
        return cls(secrets.randbits(63), seeded=False)

    def next(self) -> Origin:
        return Origin(None if self.key is None else digest(self.key.to_bytes(8)), seeded=self.seeded)

    def for_item(self, index: int) -> Origin:
        if self.key is None and not self.seeded:
            return Origin.independent()
        return Origin(digest((self.key or 0).to_bytes(8) + index.to_bytes(8)), seeded=self.seeded)

    def generator(self, family: Family) -> Any:
        generator = family.new()
        if self.state is not None:
            family.restore(generator, self.state)
        elif self.key is not None:
            family.seed(generator, self.key)
        return generator

    def exact_digest(self, family: Family) -> int | None:
        """The same whether it is a bare seed or the state that follows from that."""
        state = family.state(self.generator(family)) if self.state is None else self.state
        return family.exact_digest(state)


UNSEEDED = Origin(seeded=False)


@dataclass(frozen=True, slots=True)
class Fork:
    """Where one item of a map starts: from a seed hashed from the map's start and the item's index."""

    whole: GeneratorUse
    index: int


@dataclass(eq=False, slots=True)
class GeneratorUse:
    """One task's use of one library's generator."""

    name: str  # the family's
    cell: Cell
    before: Source | Fork
    exact: bool = False
    own: bool = False  # it has `--seed`, so the notebook's sequence passes it by
    fans_out: bool = False
    will_seed: bool = False  # as its source showed at submit
    start: Origin | None = None  # fixed at the first draw, for all attempts
    generator: Any = None  # once it has drawn or seeded
    placeholder: Placeholder | None = None
    seed: int | None = None  # a digest of the first that it set
    forked: bool = False  # other seeds were derived from its start
    final: Origin | None = None  # from a worker or a stored run
    overtaken_by: str | None = None  # a later cell that did not wait for it
    ended: bool = False
    handed_on: Origin | None = None
    follows_seed: bool = field(init=False)  # as was certain at submit

    def __post_init__(self) -> None:
        before = self.before
        if isinstance(before, GeneratorUse) and before.handed_on is None:
            self.follows_seed = before.follows_seed
        else:
            origin = before.handed_on if isinstance(before, GeneratorUse) else before
            self.follows_seed = isinstance(origin, Origin) and origin.seeded

    @property
    def library(self) -> str:
        return self.name.partition(":")[0]

    @property
    def inherited(self) -> bool:
        """Whether it, or one of its items, drew before seeding."""
        return self.start is not None and not self.own

    @property
    def may_seed(self) -> bool:
        claims = self.cell.claims
        foreseen = self.library in claims.seeds or bool(claims.undescribed and self.may_draw)
        return self.seed is not None or (foreseen and not self.fans_out)  # an item's seed is its own

    @property
    def may_draw(self) -> bool:
        return self.name.partition(".")[0] in self.cell.claims.draws or self.inherited

    def outcome(self, family: Family | None) -> Origin | None:
        """What it leaves under "exact", or None if that is what it found."""
        if self.own:
            return None
        if self.forked and self.start:
            return self.start.next()
        if self.final or family is None or self.generator is None:
            return self.final
        if (state := family.state(self.generator)) is None:
            return None
        return Origin(family.digest(state), state, self.is_seeded)

    @property
    def is_seeded(self) -> bool:
        return self.seed is not None or bool(self.start and self.start.seeded)


Source = GeneratorUse | Origin


@dataclass(slots=True)
class Resolution:
    """What follows a source, as things stand."""

    origin: Origin  # if none of the running tasks changes the state
    seeded: bool  # or may be by then
    decider: GeneratorUse | None = None  # the latest task that may change it
    running: list[GeneratorUse] = field(default_factory=list)  # all that a cell would overtake, oldest first

    @property
    def awaited(self) -> GeneratorUse | None:
        return self.decider if self.seeded else None


def unsettled(source: Source | Fork) -> tuple[list[GeneratorUse], Origin]:
    """The uses that have handed nothing on yet, oldest first, and what comes before them.

    It stops at one that a draw must wait for in any case, so that a long queue is not walked for each task.
    """
    chain: list[GeneratorUse] = []
    while isinstance(source, GeneratorUse):
        if source.handed_on is None:
            chain.append(source)
            if source.follows_seed and source.exact and not (source.ended or source.own) and source.may_draw:
                return chain[::-1], Origin(seeded=True)
        source = source.handed_on or source.before
    assert isinstance(source, Origin)  # no cell follows on from an item
    return chain[::-1], source


def resolve(source: Source | Fork) -> Resolution:
    """Expects the provider's lock to be held. It shortens the chain as far as that is decided."""
    chain, origin = unsettled(source)
    found = Resolution(origin, origin.seeded)
    for use in chain:
        before = found.origin
        if not (use.ended or use.own):
            may_seed = use.may_seed if use.exact else use.will_seed
            found.seeded |= may_seed
            if may_seed or (use.exact and use.may_draw):
                found.decider = use
            if use.exact:
                found.running.append(use)
        if not (use.exact or use.own):
            found.origin = before.next()
        if not (found.decider or found.running):
            use.before, use.handed_on = before, found.origin
    return found
