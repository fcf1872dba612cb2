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
        if origin.key is None:
            return None
        if (family := self._families.get(name)) is None:
            return f"{origin.key}"
        # The same origin is a bare seed while earlier tasks run, and a state once they have ended.
        origin.load(family, generator := family.new())
        exact = family.exact_digest(family.state(generator))
        return None if exact is None else f"{origin.key}-{exact}"

    def handed_on(self) -> HandedOn:
        found: HandedOn = {}
        for name, stream in self._streams.items():
            family, origin = self._families.get(name), stream.handed_on
            if not stream.exact:
                if stream.will_seed and origin and origin.key is not None:
                    found[name] = origin.key, None
            elif stream.generator is not None or origin:  # the second, if it ran in a worker
                state = origin.state if origin else family and family.state(stream.generator)
                if family is None or state is None or (plain := family.to_plain(state)) is None:
                    raise Uncacheable(f'rng is "exact", and the generator of {name} cannot be stored')
                found[name] = family.digest(state), plain
        return found

    def hand_on(self, stored: HandedOn) -> None:
        for name, (key, plain) in stored.items():
            self._randomness.hand_on_from_elsewhere(self._task, name, key, plain)
