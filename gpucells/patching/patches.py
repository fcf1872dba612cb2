"""Makes the changes that table.py lists, so that they look like the originals and can be undone."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import MethodType, ModuleType
from typing import Any

from gpucells.patching.rows import Row

_ABSENT = object()


@dataclass(eq=False)
class _Change:
    owner: Any
    name: str
    original: object
    value: object

    def undo(self) -> None:
        _in_force.remove(self)
        if _own(self.owner, self.name) is not self.value:
            # Someone has patched over it, and theirs must stay. If that was us, it must not come back later.
            for later in _in_force.copy():
                if later.owner is self.owner and later.name == self.name and later.original is self.value:
                    later.original = self.original
        elif self.original is _ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)


_in_force: list[_Change] = []  # of all `Patches`, which are undone in any order


class Patches:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._watcher: _ImportWatcher | None = None

    def set(self, owner: Any, name: str, value: object) -> None:
        """A function that replaces another takes on its name, documentation and signature."""
        change = _Change(owner, name, _own(owner, name), _like(getattr(owner, name, None), value))
        setattr(owner, name, change.value)
        _in_force.append(change)
        self.on_undo(change.undo)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the original first, and then its arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **options: Any) -> Any:
            return around(original, *args, **options)

        if isinstance(owner, ModuleType):
            wrapper.__module__ = owner.__name__  # where pickle finds it: `os`, and not `posix`
        self.set(owner, name, wrapper)

    def extend(self, instance: object, members: dict[str, object]) -> None:
        """Give one instance a subclass of its class with these members."""
        original = type(instance)
        instance.__class__ = subclass(original, members)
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

    def when_supported(self, row: Row, action: Callable[[Any], None]) -> None:
        """As `when_imported`, for the first module that the row names, and only if its probe holds."""
        first, *_ = *row.replaces, *row.needs
        self.when_imported(first, lambda module: action(module) if row.holds() else None)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.callback(action)

    def undo(self) -> None:
        self._undo.close()
        self._watcher = None


def subclass(original: type, members: dict[str, Any]) -> Any:
    """One that passes for the original. Libraries tell by the shell's class where they are running."""
    looks = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    own = {name: _like(getattr(original, name, None), member) for name, member in members.items()}
    return type(original)(original.__name__, (original,), looks | own)


def _own(owner: Any, name: str) -> object:
    """What the owner itself holds, and does not inherit."""
    is_trait = hasattr(getattr(type(owner), name, None), "__set__")  # whose value is kept elsewhere
    return getattr(owner, name) if is_trait else vars(owner).get(name, _ABSENT)


def _like(original: Any, value: Any) -> Any:
    is_named_so = getattr(value, "__qualname__", None) == getattr(original, "__qualname__", None)
    if is_named_so or not (callable(value) and callable(original)):
        return value
    if isinstance(value, MethodType):  # which takes no attributes
        value = functools.partial(value)
    return functools.update_wrapper(value, original)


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
