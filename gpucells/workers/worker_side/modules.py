"""Ask the kernel for the state of each module that a task's worker has, as soon as it has it."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.model import forks
from gpucells.patching.patches import Patches, loaded
from gpucells.workers.messages import Begin, NeedModules
from gpucells.workers.modules.code import is_own_source
from gpucells.workers.worker_side.overlay import Overlay


class _Holding(threading.local):
    depth = 0
    is_importing = False


_holding = _Holding()


@contextlib.contextmanager
def not_asking() -> Iterator[None]:
    """For a thread that is in the middle of an import, or that could not receive the answer."""
    _holding.depth += 1
    try:
        yield
    finally:
        _holding.depth -= 1


class Modules:
    def __init__(
        self,
        begin: Begin,
        overlay: Overlay,
        patches: Patches,
        ask: Callable[[object], Any],
        quietly: Callable[[bool], contextlib.AbstractContextManager[object]],
    ) -> None:
        """`quietly` hides output, and if told to, keeps draws and seeds off the task's generators."""
        self._may_ask = False
        self._in_kernel = begin.own_modules
        self._overlay = overlay
        self._patches = patches
        self._ask = ask
        self._quietly = quietly
        self._lock = forks.rlock()
        self._asked: set[str] = set()
        self._awaited: set[str] = set()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """While the kernel is listening."""
        self._may_ask = True
        try:
            yield
        finally:
            self._may_ask = False

    @property
    def can_ask(self) -> bool:
        return self._may_ask and not _holding.depth

    @contextlib.contextmanager
    def importing(self, name: str) -> Iterator[None]:
        """The kernel has run the module's code, or is about to, and it is the kernel's run that shows."""
        is_nested, _holding.is_importing = _holding.is_importing, True
        aside = name in self._in_kernel and not _holding.depth  # or it has been set aside already
        try:
            with not_asking(), contextlib.nullcontext() if is_nested else self._quietly(aside):
                yield
        finally:
            _holding.is_importing = is_nested
        self.catch_up(finished=name)

    def catch_up(self, again: bool = False, finished: str = "") -> None:
        """`again` is for when an earlier task has ended, and may have changed a library.

        `finished` names a module whose code has run, though Python still counts it as being imported.
        """
        if not self.can_ask:
            return
        with self._lock, not_asking():
            if again:
                self._asked = {name for name in self._asked if is_own_source(sys.modules.get(name))}
            while new := {
                name for name in sys.modules.keys() - self._asked if name == finished or loaded(name)
            }:
                self._asked |= new
                own = {name for name in new if is_own_source(sys.modules.get(name))}
                self.await_imports(self._ask(NeedModules(own, new - own)) or set())
                self._overlay.watch_libraries(new - own)

    def await_imports(self, names: set[str]) -> None:
        for name in names - self._awaited - sys.modules.copy().keys():
            self._awaited.add(name)
            self._patches.when_imported(name, functools.partial(self._imported, name))

    def _imported(self, name: str, module: object) -> None:
        package = name.partition(".")[0]
        if name == package or loaded(package):  # or else its end will tell
            self.catch_up(finished=name)
