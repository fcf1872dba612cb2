"""`cupy.random`, which keeps a generator for each device in one dictionary.

cuRAND's state cannot be read, so a task is handed the generators themselves.
"""

from __future__ import annotations

import functools
from typing import Any

from gpucells.adapters.generators.family import Dealer, Family, digest
from gpucells.model.patches import Patches


class _CurrentCells:
    def __init__(self, dealer: Dealer, family: Cupy) -> None:
        self._dealer = dealer
        self._family = family

    def get(self, device: int, default: Any = None) -> Any:
        return self._dealer.to_draw(self._family).get(device, default)

    def setdefault(self, device: int, generator: Any) -> Any:
        return self._dealer.to_draw(self._family).setdefault(device, generator)

    def __setitem__(self, device: int, generator: Any) -> None:
        self._dealer.to_seed(self._family)[device] = generator
        self._dealer.seeded(self._family, restored=False)


class Cupy(Family):
    name = "cupy"

    def __init__(self, dealer: Dealer, module: Any) -> None:
        self._module = module
        self._table = _CurrentCells(dealer, self)
        self.real = module._generator._random_states

        @functools.wraps(module.seed)
        def seed_this_cell(seed: Any = None) -> None:
            module.set_random_state(module.RandomState(seed))

        self.replacements = {"seed": (module.seed, seed_this_cell)}

    def divert(self, patches: Patches) -> None:
        self.real = self._module._generator._random_states  # `reset_states` rebinds it
        patches.set(self._module._generator, "_random_states", self._table)
        patches.set(self._module, "seed", self.replacements["seed"][1])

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
