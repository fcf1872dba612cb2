"""Divert every loaded library's generator while tasks run, and leave the libraries untouched otherwise."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.adapters.generators.cupy import Cupy
from gpucells.adapters.generators.family import Dealer, Family
from gpucells.adapters.generators.host import Numpy, Python
from gpucells.adapters.generators.torch import Torch, TorchFamily
from gpucells.model.errors import describe
from gpucells.model.patches import Patches


class Diversion:
    def __init__(self, dealer: Dealer, namespace: dict[str, Any], patches: Patches) -> None:
        self.families: dict[str, Family] = {}  # those that are diverted
        self.unsupported: str | None = None  # why tasks cannot have generators of their own
        self._dealer = dealer
        self._namespace = namespace
        self._lasting = patches
        self._active: Patches | None = None
        self._known: dict[str, Python | Numpy | Cupy] = {}
        self._torch: Torch | None = None
        patches.on_undo(self.end)

    @property
    def active(self) -> bool:
        return self._active is not None

    @property
    def in_use(self) -> bool:
        return self.active or bool(self._torch and self._torch.opted_in())

    def begin(self) -> None:
        if self._active is None:
            patches = self._active = Patches()
            for module, divert in (
                ("random", lambda _: self._divert("random", lambda: Python(self._dealer), patches)),
                ("numpy.random", lambda m: self._divert("numpy", lambda: Numpy(self._dealer, m), patches)),
                ("cupy.random", lambda m: self._divert("cupy", lambda: Cupy(self._dealer, m), patches)),
                ("torch", lambda m: self._divert_torch(m, patches)),
            ):
                patches.when_imported(module, self._probing(module, divert))
        if self._torch:
            self.families.update((family.name, family) for family in self._torch.divert_cuda(self._active))
        self.follow()

    def end(self) -> None:
        if self._active is not None:
            self._active.undo()
            self._active, self.families = None, {}
        self.follow()

    def follow(self) -> None:
        """Bring this thread into line: torch is diverted for each thread separately."""
        if self._torch:
            self._torch.opt_in(self.active)

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        self.follow()
        try:
            yield
        finally:
            if self._torch:
                self._torch.opt_in(False)

    def own_cuda_state(self) -> Callable[[Callable[[], Any]], Any]:
        """A way to call so that a graph whose capture begins meanwhile draws from this cell's generator."""
        family = self.families.get(f"torch.cuda:{sys.modules['torch'].cuda.current_device()}")
        if isinstance(family, TorchFamily):
            return functools.partial(family.lend, self._dealer.to_draw(family))
        return operator.call

    def _probing(self, library: str, divert: Callable[[Any], None]) -> Callable[[Any], None]:
        def attempt(module: Any) -> None:
            try:
                divert(module)
            except (AttributeError, RuntimeError, TypeError, KeyError) as error:
                self.unsupported = f"this version of {library} cannot give it a generator ({describe(error)})"

        return attempt

    def _divert(self, name: str, make: Callable[[], Python | Numpy | Cupy], patches: Patches) -> None:
        family = self._known[name] = self._known.get(name) or make()
        family.divert(patches)
        self.families[name] = family
        pairs = family.replacements.values()
        self._rebind({id(original): stand_in for original, stand_in in pairs})
        patches.on_undo(lambda: self._rebind({id(stand_in): original for original, stand_in in pairs}))

    def _rebind(self, replacements: dict[int, Any]) -> None:
        """After `from random import shuffle`, the notebook has the function under a name of its own."""
        namespace = self._namespace
        if not replacements.keys().isdisjoint(map(id, list(namespace.values()))):
            namespace.update(
                {k: replacements[id(v)] for k, v in list(namespace.items()) if id(v) in replacements}
            )

    def _divert_torch(self, torch: Any, patches: Patches) -> None:
        if self._torch is None and self.unsupported is None:
            self._torch = Torch(self._dealer, torch, self._lasting)
        if self._torch:
            self._torch.divert(patches)
            self.families["torch"] = self._torch.cpu
            self.follow()
