"""`random` and `numpy.random`, whose functions are methods of one hidden generator."""

from __future__ import annotations

import copyreg
import functools
import random
import sys
from array import array
from collections.abc import Callable
from typing import Any

from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.rng.libraries import twister
from gpucells.rng.libraries.family import RESTORING, SEEDING, Family, Provider, digest, forward
from gpucells.rng.libraries.functions import Functions


def mentions_a_seed(namespace: dict[str, Any]) -> bool:
    """In the cells that have run, which IPython keeps. The last is still running."""
    cells = namespace.get("_ih") or [""]
    so_far = [*cells[:-1], cells[-1].partition("load_ext")[0]]
    return any(word in cell.lower() for cell in so_far for word in ("seed", "setstate", "set_bit_generator"))


class _ModuleFamily(Family):
    def __init__(self, provider: Provider, module: Any, real: Any, namespace: dict[str, Any]) -> None:
        self.real = real
        self._module = module
        self._seeded = False
        calls: dict[bool, list[tuple[Any, Callable[..., Any]]]] = {True: [], False: []}
        for name, function in list(vars(module).items()):
            if getattr(function, "__self__", None) is real or name.endswith("et_bit_generator"):
                calls[name in SEEDING + RESTORING].append((function, forward(provider, self, name)))
        # The state does not show that it has been set, so these are watched while no task runs too.
        self.seeders = Functions(calls[True], namespace)
        self._others = Functions(calls[False], namespace)

    def redirect(self, patches: Patches) -> None:
        self._others.redirect(patches)

    def is_seeded(self) -> bool:
        return self._seeded

    def note_seeded(self, seeded: bool) -> None:
        self._seeded = seeded


class Python(_ModuleFamily):
    name = "random"
    saved_by_compiler = True

    def __init__(self, provider: Provider, namespace: dict[str, Any]) -> None:
        table.PYTHON_GENERATOR.require()
        super().__init__(provider, random, vars(random)["_inst"], namespace)
        self._seeded = mentions_a_seed(namespace) or not twister.is_from_entropy(self.state(self.real)[1])

    def redirect(self, patches: Patches) -> None:
        super().redirect(patches)
        for name in ("getstate", "setstate"):  # pickle and Dynamo call these on the generator itself
            patches.set(self.real, name, getattr(random, name))

    def new(self) -> Any:
        return random.Random()

    def seed(self, generator: Any, seed: int) -> None:
        generator.seed(seed)

    def state(self, generator: Any) -> Any:
        return random.Random.getstate(generator)

    def restore(self, generator: Any, state: Any) -> None:
        random.Random.setstate(generator, state)

    def digest(self, state: Any) -> int:
        return digest(array("L", state[1]).tobytes())


class Numpy(_ModuleFamily):
    name = "numpy"

    def __init__(
        self, provider: Provider, module: Any, namespace: dict[str, Any], just_imported: bool
    ) -> None:
        table.NUMPY_GENERATOR.require()
        super().__init__(provider, module, module.mtrand._rand, namespace)
        public = [name for name in dir(module.RandomState) if not name.startswith("_")]
        members = {name: staticmethod(forward(provider, self, name)) for name in (*public, "__reduce__")}
        self._proxy = type("RandomState", (module.RandomState,), members | {"real": self.real})()
        self._seeded = not just_imported and (mentions_a_seed(namespace) or not self._is_as_imported())

    def _is_as_imported(self) -> bool:
        sequence = self._seed_sequence()
        if not isinstance(entropy := getattr(sequence, "entropy", None), int) or entropy < 2**96:
            return False
        untouched = self._module.RandomState(self._module.MT19937(sequence))
        return self.digest(self.state(untouched)) == self.digest(self.state(self.real))

    def _seed_sequence(self) -> Any:
        return getattr(self.real._bit_generator, "_seed_seq", None)

    def is_seeded(self) -> bool:
        return self._seeded or self._seed_sequence() is None  # which `seed` drops

    def redirect(self, patches: Patches) -> None:
        super().redirect(patches)
        # `numpy.random.seed` goes through this object, and so do scikit-learn and SciPy without a seed.
        patches.set(self._module.mtrand, "_rand", self._proxy)
        if (cls := self._module.RandomState) not in copyreg.dispatch_table:
            copyreg.pickle(cls, lambda each: (self._proxy if each is self.real else each).__reduce__())
            patches.on_undo(functools.partial(copyreg.dispatch_table.pop, cls, None))
        if table.SCIPY_GENERATOR.holds():  # its distributions took it when they were imported
            for base in (
                sys.modules["scipy.stats._distn_infrastructure"].rv_generic,
                sys.modules["scipy.stats._multivariate"].multi_rv_generic,
            ):
                patches.set(base, "_random_state", self._swapped("_random_state"))

    def _swapped(self, attribute: str) -> property:
        def read(owner: object) -> Any:
            held = vars(owner)[attribute]
            return self._proxy if held is self.real else held

        return property(read, lambda owner, value: vars(owner).__setitem__(attribute, value))

    def method(self, name: str) -> Callable[..., Any]:
        special: dict[str, Callable[..., Any]] = {
            "seed": self._seed,
            "get_bit_generator": lambda generator: generator._bit_generator,
            "set_bit_generator": lambda generator, bitgen: generator.__init__(bitgen),
        }
        return special.get(name) or super().method(name)

    def _seed(self, generator: Any, seed: Any = None) -> None:
        if isinstance(bits := generator._bit_generator, self._module.MT19937):
            generator.seed(seed)
        else:
            bits.state = type(bits)(seed).state

    def new(self) -> Any:
        return self._module.RandomState(type(self.real._bit_generator)())

    def seed(self, generator: Any, seed: int) -> None:
        self._seed(generator, seed % 2**32)

    def state(self, generator: Any) -> Any:
        return generator.get_state(legacy=False)

    def restore(self, generator: Any, state: Any) -> None:
        if (kind := state["bit_generator"]) != type(generator._bit_generator).__name__:
            generator.__init__(getattr(self._module, kind)())
        generator.set_state(state)

    def digest(self, state: Any) -> int:
        parts = state["state"].values()
        return digest(
            b"".join(part.tobytes() if hasattr(part, "tobytes") else repr(part).encode() for part in parts)
        )

    def exact_digest(self, state: Any) -> int:
        return digest(repr((self.digest(state), state["has_gauss"], state["gauss"])).encode())
