"""Redirect every loaded library's generator while tasks run. Otherwise only watch whether it is seeded."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.model import forks
from gpucells.model.errors import describe
from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.rng.libraries import callers
from gpucells.rng.libraries.cupy import Cupy
from gpucells.rng.libraries.family import Family, Provider
from gpucells.rng.libraries.host import Numpy, Python, mentions_a_seed
from gpucells.rng.libraries.torch import Torch, TorchFamilies, TorchFamily

MODULES = {"random": "random", "numpy": "numpy.random", "cupy": "cupy.random", "torch": "torch"}


class _Joined(threading.local):
    at = -1


class Redirection:
    def __init__(self, provider: Provider, namespace: dict[str, Any], patches: Patches) -> None:
        self.families: dict[str, Family] = {}  # those that are redirected
        self.torch_families: TorchFamilies | None = None
        self.unsupported: str | None = None  # why tasks cannot have generators of their own
        self._provider = provider
        self._namespace = namespace
        self._lasting = patches
        self._lock = forks.rlock()  # any thread may be the one that imports a library
        self._active: Patches | None = None
        self._known: dict[str, Python | Numpy | Cupy | TorchFamily] = {}
        self._torch: Torch | None = None
        self._loaded_before = {name for name, module in MODULES.items() if module in sys.modules}
        self._tasks = 0
        self._joined = _Joined()
        for name, module in MODULES.items():
            patches.when_imported(module, self._probing(name, functools.partial(self._meet, name)))
        patches.on_undo(self.end)

    @property
    def active(self) -> bool:
        return self._active is not None

    @property
    def in_use(self) -> bool:
        return self.active or bool(self._torch and self._torch.opted_in())

    @property
    def thread_is_after_all_tasks(self) -> bool:
        """Whether this thread runs cells, or took up its work too late for any task to depend on it."""
        return self._joined.at == self._tasks or threading.current_thread() is threading.main_thread()

    def known(self) -> list[Family]:
        """Of the libraries that are loaded, redirected or not."""
        return [*self._known.values(), *(self.torch_families.cuda() if self.torch_families else ())]

    def begin(self) -> None:
        """For each task."""
        with self._lock:
            self._tasks += 1
            if self._active is None:
                self._active = Patches()
                if table.FORK.holds():
                    self._active.set(os, "fork", self._forking(os.fork))
                for name, family in self._known.items():
                    self._probing(name, self._redirect)(family)
            if self._torch:
                self.families.update((each.name, each) for each in self._torch.redirect_cuda(self._active))
        self.follow()

    def end(self) -> None:
        with self._lock:
            if self._active is not None:
                self._active.undo()
                self._active, self.families = None, {}
        self.follow()

    def follow(self) -> None:
        """Bring this thread into line: torch is redirected for each thread separately."""
        self._joined.at = self._tasks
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

    def own_cuda_state(self, draws: bool) -> Callable[[Callable[[], Any]], Any]:
        """A way to call so that a graph whose capture begins meanwhile draws from this cell's generator."""
        family = self.families.get(f"torch.cuda:{sys.modules['torch'].cuda.current_device()}")
        if isinstance(family, TorchFamily):
            return functools.partial(family.lend, self._provider.to_draw(family) if draws else family.new())
        return operator.call

    def _probing(self, library: str, action: Callable[[Any], None]) -> Callable[[Any], None]:
        def attempt(subject: Any) -> None:
            try:
                action(subject)
            except (AttributeError, RuntimeError, TypeError, KeyError) as error:
                self.unsupported = f"this version of {library} cannot give it a generator ({describe(error)})"

        return attempt

    def _meet(self, name: str, module: Any) -> None:
        provider, namespace, is_new = self._provider, self._namespace, name not in self._loaded_before
        family: Python | Numpy | Cupy | TorchFamily
        if name == "torch":
            self.torch_families = TorchFamilies(module, is_new, mentions_a_seed(namespace))
            family = self.torch_families.cpu
        elif name == "cupy":
            family = Cupy(provider, module, namespace, self._lasting)
        else:
            family = (
                Python(provider, namespace)
                if name == "random"
                else Numpy(provider, module, namespace, is_new)
            )
            family.seeders.redirect(self._lasting)
        with self._lock:
            self._known[name] = family
            if self.active:
                self._redirect(family)

    def _redirect(self, family: Python | Numpy | Cupy | TorchFamily) -> None:
        assert self._active is not None
        if not isinstance(family, TorchFamily):
            family.redirect(self._active)
        elif self.torch_families and self.unsupported is None:
            torch = sys.modules["torch"]
            self._torch = self._torch or Torch(self._provider, torch, self.torch_families, self._lasting)
            self._torch.redirect(self._active)
            self.follow()
        else:
            return
        self.families[family.name] = family

    def _forking(self, fork: Callable[[], int]) -> Callable[[], int]:
        def fork_with_generators() -> int:
            families = dict(self.families)
            if not (forks.in_child() or callers.is_loader()):  # whose workers seed themselves
                for name in families.keys() & {"numpy", "torch"}:
                    self._provider.before_fork(families[name])
            if not (child := fork()) and "random" in families:
                self._provider.to_seed(families["random"]).seed()  # as Python does for its own
            return child

        return fork_with_generators
