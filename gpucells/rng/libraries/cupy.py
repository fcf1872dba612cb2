"""`cupy.random`, which keeps a generator for each device in one dictionary.

cuRAND's state cannot be read, so a task is handed the generators themselves.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.rng.libraries.family import Family, Provider, digest
from gpucells.rng.libraries.functions import Functions


class _CurrentCells:
    def __init__(self, provider: Provider, family: Cupy) -> None:
        self._provider = provider
        self._family = family

    def get(self, device: int, default: Any = None) -> Any:
        return self._provider.to_draw(self._family).get(device, default)

    def setdefault(self, device: int, generator: Any) -> Any:
        return self._provider.to_draw(self._family).setdefault(device, generator)

    def __setitem__(self, device: int, generator: Any) -> None:
        self._provider.to_seed(self._family)[device] = generator
        self._provider.seeded(self._family)


class Cupy(Family):
    name = "cupy"

    def __init__(self, provider: Provider, module: Any, namespace: dict[str, Any], patches: Patches) -> None:
        table.CUPY_GENERATOR.require()
        self._module = module
        self._table = _CurrentCells(provider, self)
        self.real = module._generator._random_states
        self._unseeded: weakref.WeakSet[Any] = weakref.WeakSet()
        seed_one = module.RandomState.seed

        def seed_and_note(generator: Any, seed: Any = None) -> None:
            seed_one(generator, seed)
            (self._unseeded.add if seed is None else self._unseeded.discard)(generator)

        def seed_this_cell(seed: Any = None) -> None:
            module.set_random_state(module.RandomState(seed))

        patches.set(module.RandomState, "seed", seed_and_note)
        self._functions = Functions([(module.seed, seed_this_cell)], namespace)

    def redirect(self, patches: Patches) -> None:
        self.real = self._module._generator._random_states  # `reset_states` rebinds it
        patches.set(self._module._generator, "_random_states", self._table)
        self._functions.redirect(patches)

    def is_seeded(self) -> bool:
        return "CUPY_SEED" in os.environ or any(each not in self._unseeded for each in self.real.values())

    def note_seeded(self, seeded: bool) -> None:
        (self._unseeded.difference_update if seeded else self._unseeded.update)(self.real.values())

    def new(self) -> Any:
        return {}

    def seed(self, generator: Any, seed: int) -> None:
        generator.clear()
        generator[self._module._generator.cuda.Device().id] = self._module.RandomState(seed)

    def state(self, generator: Any) -> Any:
        return dict(generator) or None

    def restore(self, generator: Any, state: Any) -> None:
        generator.clear()
        generator.update(state)

    def digest(self, state: Any) -> int:
        return digest(repr(sorted(int(each._rk_seed) for each in state.values())).encode())

    def to_plain(self, state: Any) -> Any:
        return None
