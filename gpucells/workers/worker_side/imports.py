"""The user's own modules in a warm worker. Each task imports them anew, which shows the ones that it uses.

A module's code is run again only once a file has been edited. Between tasks it is kept out of `sys.modules`.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.abc
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpucells.execute.file_access import stamp
from gpucells.model.shallow import attributes
from gpucells.workers.modules.code import may_be_own

Around = Callable[[str], contextlib.AbstractContextManager[object]]


class Imports(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.around: Around = contextlib.nullcontext  # each import of one of them
        self.loaded: set[str] = set()
        self._put_away: dict[str, ModuleType] = {}
        self._stamps: dict[str, object] = {}  # by file: from just before it was run
        self._asking = threading.local()

    def begin(self, around: Around) -> None:
        """If one has been edited, all of them go, since one may hold another's functions."""
        self.around = around
        if any(stamp(file) != before for file, before in self._stamps.items()):
            self._put_away.clear()
            self._stamps.clear()
        importlib.invalidate_caches()
        sys.meta_path = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def end(self) -> None:
        self.around = contextlib.nullcontext
        own = {name: sys.modules[name] for name in self.loaded & sys.modules.copy().keys()}
        for name, module in own.items():
            parent, _, last = name.rpartition(".")
            if (siblings := attributes(own.get(parent) or sys.modules.get(parent))).get(last) is module:
                del siblings[last]  # or `from package import module` would not import it
            self._put_away[name] = sys.modules.pop(name)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if getattr(self._asking, "name", None) == fullname:
            return None
        self._asking.name = fullname  # other finders ask us in turn
        try:
            found = (finder.find_spec(fullname, path, target) for finder in sys.meta_path)
            spec = next(filter(None, found), None)
        finally:
            self._asking.name = None
        if spec and spec.loader and spec.origin and may_be_own(fullname, spec.origin):
            kept = self._put_away.get(fullname) if target is None else None
            is_the_same = kept is not None and attributes(kept).get("__file__") == spec.origin
            spec.loader = _Loader(spec.loader, self, kept if is_the_same else None, target is not None)
        return spec

    def note(self, file: str) -> None:
        self._stamps.setdefault(file, stamp(file))


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any, imports: Imports, kept: ModuleType | None, reloads: bool) -> None:
        self._loader = loader
        self._imports = imports
        self._kept = kept
        self._reloads = reloads

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._kept or self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None and spec.origin is not None
        module.__loader__ = spec.loader = self._loader
        if self._reloads or sys.modules.get(spec.name) is not module:  # the task's own doing
            return self._loader.exec_module(module)  # type: ignore[no-any-return]
        self._imports.loaded.add(spec.name)
        with self._imports.around(spec.name):
            if self._kept is None:
                self._imports.note(spec.origin)
                self._loader.exec_module(module)
        return None
