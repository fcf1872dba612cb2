"""A cached task's random numbers: where they started from, and what later cells go on from."""

from __future__ import annotations

from typing import Any

from gpucells.cache.rules import Uncacheable
from gpucells.core.task import Task
from gpucells.rng.feature import Randomness
from gpucells.rng.sequence import GeneratorUse

HandedOn = dict[str, tuple[int, Any]]  # by family: a key, and under "exact" the state


class Generators:
    def __init__(self, randomness: Randomness, task: Task) -> None:
        assert task.body is not None
        self._randomness = randomness
        self._families = randomness.redirection.families
        self._task = task
        self._uses: dict[str, GeneratorUse] = task.body.context.generators

    def inherited(self) -> list[str]:
        """The families that it drew from before seeding them."""
        return sorted(name for name, use in self._uses.items() if use.inherited)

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
        for name, use in self._uses.items():
            family = self._families.get(name)
            if not self._task.spec.exact_random:
                if use.will_seed and use.handed_on and use.handed_on.key is not None:
                    found[name] = use.handed_on.key, None
            elif (origin := use.outcome(family)) and origin.key is not None:
                plain = family.to_plain(origin.state) if family and origin.state is not None else None
                if plain is None and not use.forked:
                    raise Uncacheable(
                        f"later cells go on from its generator of {name}, whose state cannot be read. "
                        "Use `--seed N`"
                    )
                found[name] = origin.key, plain
        return found

    def hand_on(self, stored: HandedOn) -> None:
        for name, (key, plain) in stored.items():
            self._randomness.hand_on_stored(self._task, name, key, plain)
