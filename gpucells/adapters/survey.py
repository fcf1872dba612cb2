"""Walk a live object to find what can be reached from it, running none of its code."""

from __future__ import annotations

import contextlib
import enum
import gc
import io
import os
import sys
import weakref
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from gpucells.adapters import buffers, compiled
from gpucells.adapters.kinds import kind_of, qualified
from gpucells.model.objects import Buffer, Kind, Region, Survey, is_memoised

WALK_LIMIT = 10_000  # objects from one variable; the rest are judged by their types
LARGE = 1_000  # items; those of a larger collection are judged by their types
_HUGE = 20_000  # items; a larger collection is scanned only once
_SAMPLES = 500  # items by which a large collection is recognised again
_REMEMBERED = 64  # large collections
_GRAPHS = ("torch.CUDAGraph", "cupy.Graph")
_OTHER_STREAMS = ("cupy.Stream", "numba.Stream", "pycuda.Stream")
_GLOBAL_GENERATORS = (
    ("random", "random", "_inst"),
    ("numpy.random", "numpy.random.mtrand", "_rand"),
    ("torch", "torch", "default_generator"),
)


class _Within(enum.Enum):
    OPEN = enum.auto()
    STATEFUL = enum.auto()  # whatever it holds may change with it
    SEALED = enum.auto()  # library data: its unknown helpers do not count as state


class LiveInspector:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._module = namespace.get("__name__", "__main__")
        # Weak, because a class can keep tensors alive.
        self._kinds: weakref.WeakKeyDictionary[type, Kind] = weakref.WeakKeyDictionary()
        self.censuses: dict[tuple[int, ...], tuple[weakref.WeakSet[type], bool]] = {}

    def kind_of_type(self, cls: type) -> Kind:
        try:
            return self._kinds[cls]
        except KeyError:
            kind = self._kinds[cls] = kind_of(cls, self._module)
            return kind
        except TypeError:  # a metaclass that defines equality
            return kind_of(cls, self._module)

    def kind(self, thing: object) -> Kind:
        return self.kind_of_type(type(thing))

    def is_own(self, thing: object) -> bool:
        if type(thing) is FunctionType:
            return thing.__globals__ is self.namespace
        return issubclass(type(thing), type) and thing.__module__ == self._module

    def captures_graphs(self, function: FunctionType) -> bool:
        return compiled.captures_graphs(function)

    def global_generator(self, thing: object) -> str | None:
        for name, module, attribute in _GLOBAL_GENERATORS:
            held = getattr(sys.modules.get(module), "__dict__", {}).get(attribute, self)
            if thing is getattr(held, "real", held):  # while tasks run, a proxy is in its place
                return name
        return None

    def survey(self, thing: object) -> Survey:
        with buffers.without_overrides():
            return _Walk(self).run(thing)


class _Walk:
    def __init__(self, inspector: LiveInspector) -> None:
        self._inspector = inspector
        self._found = Survey()
        self._seen: dict[int, _Within] = {id(inspector.namespace): _Within.STATEFUL}
        self._pending: list[tuple[Any, _Within]] = []
        self._kinds: dict[int, Kind] = {}

    def run(self, root: object) -> Survey:
        self._pending.append((root, _Within.OPEN))
        while self._pending:
            thing, within = self._pending.pop()
            before = self._seen.get(id(thing))
            if before is None or (within is _Within.STATEFUL and before is not within):
                self._seen[id(thing)] = within
                self._visit(thing, within)
        found = self._found
        for region in (found.everything, found.stateful, found.buffers, found.modules):
            region.spans.sort()
        return found

    def _kind(self, cls: type) -> Kind:
        kind = self._kinds.get(id(cls))
        if kind is None:
            kind = self._kinds[id(cls)] = self._inspector.kind_of_type(cls)
        return kind

    def _visit(self, thing: Any, within: _Within) -> None:
        cls, found = type(thing), self._found
        if self._visit_code(thing):
            return
        kind = self._kind(cls)
        if kind in (Kind.INERT, Kind.SETTINGS) or (cls is dict and "__builtins__" in thing):
            return
        if within is _Within.SEALED and kind is not Kind.BUFFER:
            found.everything.private.add(id(thing))
        own = self._inspector.is_own(cls)
        if own:
            found.instances.setdefault(cls, []).append(thing)
            self._pending.append((cls, _Within.OPEN))
        if kind is Kind.BUFFER:
            self._visit_buffer(thing, within)
        elif kind is Kind.MODULE:
            self._visit_module(thing, _Within.OPEN if own else _Within.SEALED)
        else:
            self._visit_other(thing, kind, self._inside(thing, kind, within, own))

    def _inside(self, thing: Any, kind: Kind, within: _Within, own: bool) -> _Within:
        if kind is Kind.LOADER and vars(thing).get("persistent_workers"):
            return _Within.STATEFUL
        if kind in (Kind.SEALED, Kind.LOADER):
            return _Within.OPEN if own else _Within.SEALED
        if kind is Kind.STATEFUL and type(thing).__module__ == "builtins":
            return _Within.OPEN  # a built-in iterator only reads what it walks over
        if kind is Kind.STATEFUL or (kind is Kind.UNKNOWN and within is not _Within.SEALED):
            return _Within.STATEFUL
        return within

    def _visit_other(self, thing: Any, kind: Kind, within: _Within) -> None:
        cls, found = type(thing), self._found
        if kind is Kind.UNKNOWN:
            names = set(map(qualified, cls.__mro__))
            found.cuda_graphs |= not names.isdisjoint(_GRAPHS)
            found.other_stream |= not names.isdisjoint(_OTHER_STREAMS)
            # The ids of torch's pool are odd. Another may be the stream that some earlier cell was on.
            found.other_stream |= (
                "torch.Stream" in names and bool(thing.stream_id) and not thing.stream_id % 2
            )
        found.has_data_set |= kind in (Kind.SEALED, Kind.LOADER)
        if kind is Kind.STATEFUL and self._inspector.global_generator(thing):
            found.global_generator = True
        elif kind is Kind.THREAD_BOUND:
            found.thread_bound = cls.__name__
        elif cls is io.FileIO and isinstance(thing.name, str) and thing.mode != "rb" and not thing.closed:
            found.open_files.append(os.path.realpath(thing.name))
        if kind is Kind.RECORD or self._inspector.is_own(cls):
            with contextlib.suppress(AttributeError):
                found.everything.private.add(id(object.__getattribute__(thing, "__dict__")))
        if cls not in (tuple, frozenset, MethodType):
            _add(thing, found.everything)
            _add(thing, found.containers)
            if within is _Within.STATEFUL or kind is Kind.STATEFUL:
                _add(thing, found.stateful)
        if issubclass(cls, list | tuple | dict | set) and len(thing) > LARGE:
            self._judge_large(thing, within)
        else:
            self._follow(gc.get_referents(thing), within)

    def _visit_code(self, thing: Any) -> bool:
        """Deal with a function or a class, or return False if it is neither."""
        cls = type(thing)
        self._found.cuda_graphs |= cls is FunctionType and compiled.captures_graphs(thing)
        if issubclass(cls, type):
            if self._inspector.is_own(thing):
                self._found.classes.append(thing)
                _add(thing, self._found.everything)
                data = [
                    member for member in list(vars(thing).values()) if not hasattr(type(member), "__get__")
                ]
                self._follow([*data, *thing.__bases__], _Within.OPEN)
        elif self._inspector.is_own(thing):
            self._found.functions.append(thing)
        elif is_memoised(thing):
            for region in (self._found.everything, self._found.buffers, self._found.containers):
                _add(thing, region)  # it stands for the results that it has yet to remember
            self._found.everything.private.update(map(id, held := gc.get_referents(thing)))
            self._follow(held, _Within.SEALED)
        elif cls is FunctionType and "__wrapped__" in vars(thing):  # a decorator's bookkeeping is its own
            self._follow([thing.__wrapped__], _Within.OPEN)
        elif cls is FunctionType:
            self._follow(list(thing.__closure__ or ()), _Within.SEALED)
        elif cls is BuiltinFunctionType:
            if not isinstance(thing.__self__, ModuleType):
                self._follow([thing.__self__], _Within.STATEFUL)  # a bound method, such as `log.append`
        else:
            return False
        return True

    def _visit_buffer(self, thing: Any, within: _Within) -> None:
        found = self._found
        regions = [found.everything, found.buffers]
        found.tensors |= buffers.is_tensor(thing) or buffers.is_array(thing, "cupy")
        if within is _Within.STATEFUL or (buffers.is_tensor(thing) and thing.requires_grad):
            within = _Within.STATEFUL
            regions.append(found.stateful)
        self._add_buffer(thing, regions)
        self._follow(buffers.contents(thing), within)

    def _add_buffer(self, thing: object, regions: list[Region]) -> None:
        owner, start, size = buffers.memory_of(thing) or (None, 0, 0)
        for region in regions:
            region.objects[id(thing)] = thing
            region.types.add(Buffer)
            if start and size:
                region.spans.append((start, start + size))
            if owner is not None:  # `.to()` and `.data = ...` drop it from a tensor that lives on
                region.objects[id(owner)] = owner

    def _visit_module(self, module: Any, within: _Within) -> None:
        found, state = self._found, dict(vars(module))
        _add(module, found.everything)
        _add(module, found.modules)
        training = bool(state.get("training"))
        found.training |= training
        found.recurrent_dropout |= "_flat_weights" in state and bool(state.get("dropout"))
        parameters, statistics = (_values(state.pop(name, None)) for name in ("_parameters", "_buffers"))
        for tensor in (*parameters, *statistics):
            self._add_buffer(tensor, [found.modules])
        self._follow(parameters + _values(state.pop("_modules", None)), _Within.OPEN)
        is_loss = (
            any(qualified(base) == "torch._Loss" for base in type(module).__mro__) if statistics else False
        )
        self._follow(statistics, _Within.STATEFUL if training and not is_loss else _Within.OPEN)
        # Most of a module is empty tables of hooks.
        self._follow([v for k, v in state.items() if not (k[0] == "_" and _is_empty_table(v))], within)

    def _follow(self, children: list[object], within: _Within) -> None:
        wanted = {cls for cls in set(map(type, children)) if self._kind(cls) is not Kind.INERT}
        if not wanted:
            return
        children = [child for child in children if type(child) in wanted]
        if len(self._seen) + len(self._pending) + len(children) > WALK_LIMIT:
            self._judge_by_type(children, *self._census(children), within)
        else:
            self._pending += [(child, within) for child in children]

    def _judge_large(self, collection: Any, within: _Within) -> None:
        """Scanning a million items takes too long to repeat, so a sample stands for them afterwards."""
        items = collection if isinstance(collection, list | tuple) else gc.get_referents(collection)
        if len(items) <= _HUGE:
            if (census := self._census(list(items)))[0]:
                self._judge_by_type(list(items), *census, within)
            return
        sample = items[:: max(1, len(items) // _SAMPLES)]
        key = (id(collection), len(items), *map(id, sample))
        censuses = self._inspector.censuses
        if key not in censuses:
            if len(censuses) >= _REMEMBERED:
                del censuses[next(iter(censuses))]
            censuses[key] = self._census(list(items))
        types, trainable = censuses[key]
        if types:
            self._judge_by_type(list(items), types, trainable, within)

    def _census(self, level: list[Any]) -> tuple[weakref.WeakSet[type], bool]:
        """The types that can change among these objects and all in them; whether any needs gradients."""
        types: weakref.WeakSet[type] = weakref.WeakSet()
        trainable, seen = False, {id(self._inspector.namespace)}
        while level:
            present = {cls for cls in set(map(type, level)) if self._kind(cls) is not Kind.INERT}
            present -= {cls for cls in present if issubclass(cls, type | FunctionType | BuiltinFunctionType)}
            types |= present - {tuple, frozenset}
            arrays = {cls for cls in present if self._kind(cls) is Kind.BUFFER}
            if arrays and not trainable:
                trainable = any(getattr(x, "requires_grad", False) for x in level if type(x) in arrays)
            present -= arrays
            inner = {id(x): x for x in level if type(x) in present and id(x) not in seen} if present else {}
            seen.update(inner)
            level = gc.get_referents(*inner.values())
        return types, trainable

    def _judge_by_type(
        self, items: list[object], types: weakref.WeakSet[type], trainable: bool, within: _Within
    ) -> None:
        found = self._found
        found.everything.objects[id(items)] = items  # so that they outlive the cell's device work
        for cls in types:
            kind = self._kind(cls)
            regions = [found.everything, found.buffers if kind is Kind.BUFFER else found.containers]
            if kind is Kind.MODULE:
                found.training = True
                regions.append(found.modules)
            unknown = kind is Kind.UNKNOWN and within is not _Within.SEALED
            if within is _Within.STATEFUL or kind is Kind.STATEFUL or unknown or trainable:
                regions.append(found.stateful)
            for region in regions:
                region.unwalked.add(Buffer if kind is Kind.BUFFER else cls)
                region.types |= region.unwalked
            if self._inspector.is_own(cls):
                found.instances.setdefault(cls, [])


def _add(thing: object, region: Region) -> None:
    region.objects[id(thing)] = thing
    region.types.add(type(thing))


def _values(table: Any) -> list[object]:
    return [value for value in list(table.values()) if value is not None] if table else []


def _is_empty_table(value: object) -> bool:
    return isinstance(value, dict | set) and not value
