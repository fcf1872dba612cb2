"""`random` and `numpy.random`, whose functions are methods of one hidden generator."""

from __future__ import annotations

import functools
import random
import sys
from array import array
from typing import Any

from gpucells.adapters.generators.family import Dealer, Family, digest, forward
from gpucells.model.patches import Patches


class _ModuleFamily(Family):
    def __init__(self, dealer: Dealer, module: Any, real: Any) -> None:
        self.real = real
        self._module = module
        self.replacements: dict[str, tuple[Any, Any]] = {}  # the original, and what stands in for it
        for name, function in list(vars(module).items()):
            if name == "seed" or (callable(function) and getattr(function, "__self__", None) is real):
                stand_in = functools.wraps(function)(forward(dealer, self, name))
                # Pickle and the tracer both go by these.
                stand_in.__module__, stand_in.__qualname__ = module.__name__, name
                self.replacements[name] = function, stand_in

    def divert(self, patches: Patches) -> None:
        for name, (original, stand_in) in self.replacements.items():
            if vars(self._module).get(name) is original:
                patches.set(self._module, name, stand_in)


class Python(_ModuleFamily):
    name = "random"

    def __init__(self, dealer: Dealer) -> None:
        super().__init__(dealer, random, vars(random)["_inst"])

    def new(self) -> Any:
        return random.Random()

    def seed(self, generator: Any, seed: int) -> None:
        generator.seed(seed)

    def state(self, generator: Any) -> Any:
        return generator.getstate()

    def restore(self, generator: Any, state: Any) -> None:
        generator.setstate(state)

    def digest(self, state: Any) -> int:
        return digest(array("L", state[1]).tobytes())


class Numpy(_ModuleFamily):
    name = "numpy"

    def __init__(self, dealer: Dealer, module: Any) -> None:
        super().__init__(dealer, module, module.mtrand._rand)
        public = [name for name in dir(module.RandomState) if not name.startswith("_")]
        members = {name: staticmethod(forward(dealer, self, name)) for name in (*public, "__reduce__")}
        self._proxy = type("RandomState", (module.RandomState,), members | {"real": self.real})()

    def divert(self, patches: Patches) -> None:
        super().divert(patches)
        # scikit-learn and SciPy take this object when they are given no seed.
        patches.set(self._module.mtrand, "_rand", self._proxy)
        distributions = sys.modules.get("scipy.stats._distn_infrastructure")
        if base := getattr(distributions, "rv_generic", None):  # these took it when they were imported
            patches.set(base, "_random_state", self._swapped("_random_state"))

    def _swapped(self, attribute: str) -> property:
        def read(owner: object) -> Any:
            held = vars(owner)[attribute]
            return self._proxy if held is self.real else held

        return property(read, lambda owner, value: vars(owner).__setitem__(attribute, value))

    def new(self) -> Any:
        return self._module.RandomState(type(self.real._bit_generator)())

    def seed(self, generator: Any, seed: int) -> None:
        if isinstance(generator._bit_generator, self._module.MT19937):
            generator.seed(seed % 2**32)
        else:
            generator.set_state(type(generator._bit_generator)(seed).state)

    def state(self, generator: Any) -> Any:
        return generator.get_state(legacy=False)

    def restore(self, generator: Any, state: Any) -> None:
        generator.set_state(state)

    def digest(self, state: Any) -> int:
        parts = state["state"].values()
        return digest(
            b"".join(part.tobytes() if hasattr(part, "tobytes") else repr(part).encode() for part in parts)
        )

    def exact_digest(self, state: Any) -> int:
        return digest(repr((self.digest(state), state["has_gauss"], state["gauss"])).encode())
