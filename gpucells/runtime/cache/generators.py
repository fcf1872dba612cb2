"""A cached task's random numbers: where they started from, and what later cells go on from."""

from __future__ import annotations

from typing import Any

from gpucells.runtime.cache.rules import Uncacheable
from gpucells.runtime.randomness import Randomness
from gpucells.runtime.streams import Stream
from gpucells.runtime.task import Task

HandedOn = dict[str, tuple[int, Any]]  # by family: a key, and under "exact" the state


class Generators:
    def __init__(self, randomness: Randomness, task: Task) -> None:
        assert task.body is not None
        self._randomness = randomness
        self._families = randomness.diversion.families
        self._task = task
        self._streams: dict[str, Stream] = task.body.surroundings.generators

    def inherited(self) -> list[str]:
        """The families that it drew from before seeding them."""
        return sorted(name for name, stream in self._streams.items() if stream.inherited)

    def origin(self, name: str) -> str | None:
        """A digest of where this family starts for the task. None if it would not start there again."""
        origin = self._randomness.origin(self._task, name)
        if origin.key is None or not origin.seeded:
            return None
        if (family := self._families.get(name)) is None:
            return f"{origin.key}"
        exact = origin.exact_digest(family)
        return None if exact is None else f"{origin.key}-{exact}"

    def handed_on(self) -> HandedOn:
        found: HandedOn = {}
        for name, stream in self._streams.items():
            family = self._families.get(name)
            if not self._task.spec.exact_random:
                if stream.will_seed and stream.handed_on and stream.handed_on.key is not None:
                    found[name] = stream.handed_on.key, None
            elif (origin := stream.outcome(family)) and origin.key is not None:
                plain = family.to_plain(origin.state) if family and origin.state is not None else None
                if plain is None and not stream.forked:
                    raise Uncacheable(
                        f"later cells go on from its generator of {name}, whose state cannot be read. "
                        "Use `--seed N`"
                    )
                found[name] = origin.key, plain
        return found

    def hand_on(self, stored: HandedOn) -> None:
        for name, (key, plain) in stored.items():
            self._randomness.hand_on_stored(self._task, name, key, plain)
