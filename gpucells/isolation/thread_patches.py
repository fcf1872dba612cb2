"""Replace a function for one thread, where a library would replace it for the whole process."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.model import forks
from gpucells.patching.patches import Patches

Function = Callable[..., Any]


class Shared:
    """A context that the first of several threads enters, and the last one leaves."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self._context = context
        self._lock = forks.rlock()
        self._users: set[object] = set()
        self._exit = contextlib.ExitStack()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        user = object()
        try:
            with self._lock:
                if not self._users:
                    self._exit.enter_context(self._context())
                self._users.add(user)
            yield
        finally:
            with self._lock:
                self._users.discard(user)
                if not self._users:
                    self._exit.close()


class ThreadPatch:
    """The attribute is the original whenever no thread has a replacement."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self._thread = threading.local()
        self._installed = Shared(self._install)

    @contextlib.contextmanager
    def using(self, replacement: Function) -> Iterator[None]:
        before = getattr(self._thread, "function", None)
        try:
            self._thread.function = replacement
            with self._installed.entered():
                yield
        finally:
            self._thread.function = before

    @contextlib.contextmanager
    def _install(self) -> Iterator[None]:
        patches = Patches()
        try:
            patches.wrap(self._owner, self._name, self._call)
            yield
        finally:
            patches.undo()

    def _call(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return (getattr(self._thread, "function", None) or original)(*args, **kwargs)
