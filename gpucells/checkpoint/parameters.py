"""The values that a checkpoint belongs to: those that its task starts from and does not change."""

from __future__ import annotations

import ast
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from gpucells.cache.key import Facts, imports
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.execute.namespace import ABSENT
from gpucells.model import forks
from gpucells.model.modules import own_file
from gpucells.serialize.fingerprint import Lenient, digest
from gpucells.serialize.pickler import is_optimizer

_SCALARS = (int, float, bool, str, type(None))
_QUICK = 0.02  # seconds; what takes longer to read is not read again at every save
_PAUSE = 20  # times as long as the reading took
# By checkpoint and variable: the digest of what a failed run left in it, and of what that run began with.
_left: dict[tuple[str, str], tuple[str, str]] = {}


@dataclass(slots=True)
class _Watched:
    value: object
    digest: str
    due: float = 0


class Parameters:
    def __init__(self, core: Core, whole: Task, prefix: str) -> None:
        self._core = core
        self._whole = whole
        self._prefix = prefix
        self._lock = forks.lock()  # the items of a map share it
        self._watched: dict[str, _Watched] = {}
        self._changed: set[str] = set()
        self._rebound: set[str] = set()
        self.at_start: Facts = {}

    def names(self) -> set[str]:
        """Not those that only make a map's items, since each item goes by its own value."""
        cell, body = self._whole.cell, self._whole.body
        assert body is not None
        reads = self._core.needs(cell).total.reads
        return reads & (body.source.names | cell.claims.globals | {*cell.hints.reads})

    def take(self, names: set[str], in_worker: bool) -> None:
        """Once no earlier task can still change them."""
        with self._lock:
            if self.at_start:
                return
            found = {"option:--seed": digest(self._whole.spec.seed)}
            for label, value, may_change in (*self._variables(names), *self._modules()):
                now, has_arrays = self._read(value)
                if not (may_change and has_arrays and in_worker):  # a change there would not show here
                    found[label], self._watched[label] = now, _Watched(value, now)
            self.at_start = found | dict(self._scalars())

    def unchanged(self) -> Facts:
        """What the run has really changed is its progress, whatever the claims say."""
        with self._lock:
            for label, watched in list(self._watched.items()):
                if (began := time.monotonic()) < watched.due:
                    continue
                if self._read(watched.value)[0] != watched.digest:
                    self._changed.add(label)
                    del self._watched[label]
                took = time.monotonic() - began
                watched.due = began + took * _PAUSE if took > _QUICK else 0
            return {label: then for label, then in self.at_start.items() if label not in self._changed}

    def note_exit(self) -> None:
        """A counter that a failed run has moved on is not another value to the next run."""
        body, real = self._whole.body, self._core.namespace
        assert body is not None
        bound = {name: real.get(name, ABSENT) for name in body.published}
        bound |= body.namespace.written() if body.namespace is not None else {}
        for name in self._rebound & bound.keys():
            _left.pop((self._prefix, name), None)
            then = self.at_start.get(f"variable:{name}")
            if body.ending and then:
                _left[self._prefix, name] = _of_scalar(bound[name]), then

    def _variables(self, names: set[str]) -> Iterator[tuple[str, object, bool]]:
        core, cell = self._core, self._whole.cell
        for name in sorted(names):
            value = core.dependencies.version(cell, name).value
            if name in cell.claims.binds:
                self._rebound.add(name)
            elif is_optimizer(value):  # what it was made with stays, whatever a scheduler does
                yield f"variable:{name}", vars(value).get("defaults"), False
            elif value is not ABSENT:
                region = core.notebook.inspector.survey(value).everything
                changes = [touch for touch in cell.claims.changes if touch.region.overlaps(region)]
                if all(touch.assumed for touch in changes):
                    yield f"variable:{name}", value, bool(changes)

    def _modules(self) -> Iterator[tuple[str, object, bool]]:
        nodes = [node for statement in self._whole.cell.statements for node in ast.walk(statement)]
        for name in sorted(set(imports(nodes))):
            if own_file(module := sys.modules.get(name)):
                yield f"module:{name}", module, False

    def _scalars(self) -> Iterator[tuple[str, str]]:
        """Those that it binds anew, as in `lr *= 0.9`, count as they were at its start."""
        for name in self._rebound:
            if (version := self._whole.cell.inputs.get(name)) and type(version.value) in _SCALARS:
                now = _of_scalar(version.value)
                left, began_with = _left.get((self._prefix, name), (now, now))
                yield f"variable:{name}", began_with if now == left else now

    def _read(self, value: object) -> tuple[str, bool]:
        fingerprint = Lenient(self._core.namespace, self._core.notebook.inspector)
        return fingerprint.of(value), bool(fingerprint.extents)


def _of_scalar(value: object) -> str:
    return digest(repr(value) if type(value) in _SCALARS else None)
