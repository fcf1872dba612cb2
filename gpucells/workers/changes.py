"""Find what a task changed in its copies of objects, as edits that make the originals the same.

Each object is judged by itself, with the others that it refers to taken by identity. An edit is a function
and its arguments, the first of which is the object.
"""

from __future__ import annotations

import array
import contextlib
import copyreg
import io
import itertools
import operator
import pickle
import sys
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpucells.isolation import accelerate_state
from gpucells.model.objects import is_memoised
from gpucells.model.shallow import SCALARS, is_same
from gpucells.serialize import layout, pickler
from gpucells.tensors import buffers
from gpucells.tensors.blocks import LARGE, Block
from gpucells.tensors.checksums import checksum
from gpucells.workers import library_objects, memos
from gpucells.workers.modules.code import is_own_source, is_users
from gpucells.workers.modules.members import is_mutable_container, items_of, refill

Edit = tuple[Callable[..., None], tuple[Any, ...]]
_CONSTANT = (ModuleType, BuiltinFunctionType, CodeType)
_CLASS_CACHES = ("__slotnames__", "_abc_impl")


class _Snapshot(NamedTuple):
    fixed: list[Any]  # what only making the object anew could change
    contents: list[Any]
    attributes: dict[str, Any]


class Changes:
    def __init__(self, known: dict[int, int]) -> None:
        """`known` has the ids of the objects that the kernel has too."""
        self.replaced: set[int] = set()  # the ids of the objects that must travel anew
        self._known = known
        self._before: dict[int, tuple[Any, _Snapshot]] = {}

    def watch(self, things: Iterable[object]) -> None:
        with buffers.without_overrides():
            for thing in things:
                if id(thing) not in self._before and (snapshot := self._snapshot(thing)):
                    self._before[id(thing)] = thing, snapshot

    def edits(self, can_go: Callable[[object], bool]) -> list[Edit]:
        """An object that no edit can bring up to date is dropped from `known`, and so travels anew."""
        replaced = self.replaced
        while True:
            with buffers.without_overrides():
                pairs = [(thing, old, self._snapshot(thing)) for thing, old in self._before.values()]
            pairs = [pair for pair in pairs if id(pair[0]) not in replaced]
            new = {id(t) for t, old, now in pairs if not now or not _same(old.fixed, now.fixed, replaced)}
            if not new:
                found = (_edits(t, old, now, replaced, can_go) for t, old, now in pairs if now)
                return list(itertools.chain.from_iterable(found))
            replaced |= new
            for key in new:
                del self._known[key]

    def _snapshot(self, thing: Any) -> _Snapshot | None:
        cls = type(thing)
        if issubclass(cls, _CONSTANT) or (issubclass(cls, type) and not _went_by_value(thing)):
            return None
        if accelerate_state.is_instance(thing):  # it comes back with the settings
            return None
        if issubclass(cls, tuple | frozenset):
            return _Snapshot(list(thing), [], {})
        if (contents := _contents(thing)) is not None:
            return _Snapshot([], contents, dict(getattr(thing, "__dict__", ())))
        try:
            arguments, state = _reduced(thing)
        except Exception:
            return None
        parts = itertools.chain.from_iterable(state.items()) if type(state) is dict else [state]
        names = dict.fromkeys(getattr(thing, "__dict__", ()))
        return _Snapshot(list(map(self._mark, arguments)), list(map(self._mark, parts)), names)

    def _mark(self, value: object) -> object:
        """A part of an object's state, in a form that compares equal as long as it has not changed."""
        if type(value) in SCALARS or id(value) in self._known or isinstance(value, type):
            return value
        with contextlib.suppress(Exception):  # a cycle, or something new that cannot be pickled
            _Marker(file := io.BytesIO(), self._known).dump(value)
            return file.getvalue()
        return value


def _went_by_value(cls: type) -> bool:
    is_own = is_own_source(sys.modules.get(cls.__module__))
    return cls.__module__ == "__main__" or (is_own and not pickler.is_importable(cls))


class _Marker(pickle.Pickler):
    def __init__(self, file: io.BytesIO, known: dict[int, int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # without a memo, equal values give equal bytes
        self._known = known

    def persistent_id(self, thing: Any) -> object:
        if id(thing) in self._known or isinstance(thing, (type, FunctionType, *_CONSTANT)):
            return id(thing)
        if layout.is_plain_tensor(thing) or layout.is_plain_array(thing):
            block = Block.behind(thing)
            by_value = block.gpu is None and block.nbytes < LARGE
            return repr((checksum(block) if by_value else block.address, tuple(thing.shape), thing.dtype))
        return None


def _reduced(thing: Any) -> tuple[Any, Any]:
    """The arguments and the state that pickle would store."""
    reduced = pickler.reduce_plainly(thing)
    if isinstance(reduced, str):  # it goes by name
        return (), None
    return reduced[1], reduced[2] if len(reduced) > 2 else None


def _contents(thing: Any) -> list[Any] | None:
    """For the types whose contents can be set directly."""
    cls = type(thing)
    if issubclass(cls, dict):
        return [*thing.keys(), *thing.values()]
    if is_mutable_container(thing):
        return list(thing)
    if issubclass(cls, bytearray | array.array):
        return [bytes(thing)]
    if is_memoised(thing) and is_users(thing):
        calls = memos.remembered(thing)
        return [part for args, named, result in calls for part in (*args, *named.values(), result)]
    if cls is CellType:
        return pickler.cell_contents(thing)
    if layout.is_plain_tensor(thing):
        extent, shape, requires_grad, grad, _, hooks = layout.tensor_state(thing)
        return [extent.block.address, extent.nbytes, repr(shape), requires_grad, thing.is_leaf, grad, *hooks]
    if buffers.is_array(thing, "numpy") and thing.dtype.kind == "O":
        return list(thing.flat)
    if layout.is_plain_array(thing):
        return [repr(layout.array_state(thing))]
    return [] if issubclass(cls, type | FunctionType) or pickler.is_optimizer(thing) else None


def _same(old: list[Any], new: list[Any], replaced: set[int]) -> bool:
    if len(old) != len(new) or (replaced and not replaced.isdisjoint(map(id, new))):
        return False
    return all(map(operator.is_, old, new)) or all(map(is_same, old, new))


def _edits(
    thing: Any, old: _Snapshot, now: _Snapshot, replaced: set[int], can_go: Callable[[object], bool]
) -> Iterable[Edit]:
    if not _same(old.contents, now.contents, replaced):
        with buffers.without_overrides():
            yield _content_edit(thing, can_go)
    removed = [name for name in old.attributes if name not in now.attributes]
    changed = {
        name: value
        for name, value in now.attributes.items()
        if name not in old.attributes or not _same([old.attributes[name]], [value], replaced)
        if name not in _CLASS_CACHES and (value is not None or _contents(thing) is not None)
    }
    if (trainer := library_objects.trainer_of(thing)) is not None and can_go(trainer):
        changed["_trainer"] = trainer  # which its state leaves out
    if removed or changed:
        yield _set_attributes, (thing, changed, removed)


def _content_edit(thing: Any, can_go: Callable[[object], bool]) -> Edit:
    if is_mutable_container(thing):
        return refill, (thing, items_of(thing))
    if isinstance(thing, bytearray | array.array):
        return operator.setitem, (thing, slice(None), thing[:])
    if is_memoised(thing):
        return memos.teach, (thing, list(filter(can_go, memos.remembered(thing))))
    if isinstance(thing, CellType):
        return pickler.fill_cell, (thing, pickler.cell_contents(thing))
    if layout.is_plain_tensor(thing):
        return layout.set_live_state, (thing, layout.live_state(thing))
    if layout.is_plain_array(thing):
        return layout.set_array_state, (thing, layout.array_state(thing))
    if buffers.is_array(thing, "numpy"):  # of objects, or with a mask
        return operator.setitem, (thing, Ellipsis, thing.copy())
    _, state = _reduced(thing)
    return _set_state, (thing, dict(state) if type(state) is dict else state)


def _set_attributes(thing: Any, changed: dict[str, Any], removed: list[str]) -> None:
    if not isinstance(thing, type):
        vars(thing).update(changed)
        for name in removed:
            vars(thing).pop(name, None)
        return
    for name, value in changed.items():
        setattr(thing, name, value)
    for name in removed:
        delattr(thing, name)


def _set_state(thing: Any, state: Any) -> None:
    """As unpickling does."""
    if state is not None and hasattr(type(thing), "__setstate__"):
        thing.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(thing).update(attributes)
    for name in copyreg._slotnames(type(thing)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError):
            object.__delattr__(thing, name)
    for name, value in (slots or {}).items():
        object.__setattr__(thing, name, value)
