"""The one registry of changes made to other libraries, so that unloading undoes them all."""

from __future__ import annotations

import contextlib
import importlib.abc
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._watcher: _ImportWatcher | None = None

    def set(self, owner: Any, name: str, value: object) -> None:
        original = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # someone has patched over ours, and theirs must stay
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        self.on_undo(restore)

    def extend(self, instance: object, members: dict[str, object]) -> None:
        """Give one instance a subclass of its class with these members."""
        original = type(instance)
        instance.__class__ = type(original)(original.__name__, (original,), dict(members))  # type: ignore[misc]
        self.on_undo(lambda: setattr(instance, "__class__", original))

    def listen(self, events: Any, event: str, callback: Callable[..., object]) -> None:
        events.register(event, callback)
        self.on_undo(lambda: events.unregister(event, callback))

    def when_imported(self, name: str, action: Callable[[Any], None]) -> None:
        """Call `action(module)` now if it is loaded, else on the thread that imports it."""
        if name in sys.modules:
            action(importlib.import_module(name))  # waits if another thread is still importing it
            return
        if self._watcher is None:
            watcher = self._watcher = _ImportWatcher()
            sys.meta_path.insert(0, watcher)
            self.on_undo(watcher.remove)
        self._watcher.actions.setdefault(name, []).append(action)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        self._undo.close()
        self._watcher = None


class _ImportWatcher(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}
        self._asking = threading.local()

    def remove(self) -> None:
        self.actions.clear()
        # A new list, because another thread may be part-way through this one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.actions or getattr(self._asking, "name", None) == fullname:
            return None
        self._asking.name = fullname  # other watchers ask us in turn
        try:
            found = (finder.find_spec(fullname, path, target) for finder in sys.meta_path)
            spec = next(filter(None, found), None)
        finally:
            self._asking.name = None
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self)
        return spec


class _NotifyingLoader(importlib.abc.Loader):
    def __init__(self, loader: importlib.abc.Loader, watcher: _ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._watcher.actions.pop(name, ()):
            action(module)


def loaded(name: str) -> Any:
    """The module if its import has finished, else None. Never imports."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module
