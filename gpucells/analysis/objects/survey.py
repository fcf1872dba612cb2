"""Walk a live object to find what can be reached from it, running none of its code."""

from __future__ import annotations

import contextlib
import enum
import gc
import io
import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, Protocol

from gpucells.analysis.libraries.names import package_of, qualified
from gpucells.analysis.objects import polars_objects
from gpucells.analysis.objects.kinds import Sort
from gpucells.isolation import compiled
from gpucells.model.context import SIDE_STREAM
from gpucells.model.objects import Buffer, Inspector, Kind, Region, Survey, is_memoised
from gpucells.model.shallow import attributes, referent
from gpucells.patching import stand_ins
from gpucells.tensors import buffers
from gpucells.tensors.gradients import gradients_of

WALK_LIMIT = 10_000  # objects from one variable; the rest are judged by their types
LARGE = 1_000  # items; those of a larger collection are judged by their types
_MOST_FUNCTIONS = 256  # among items that are judged by their types
_GRAPHS = ("torch.CUDAGraph", "cupy.Graph")
_OTHER_STREAMS = ("cupy.Stream", "numba.Stream", "pycuda.Stream")


class _Within(enum.IntEnum):
    OPEN = enum.auto()
    STATEFUL = enum.auto()  # whatever it holds may change with it
    TRAINABLE = enum.auto()  # a backward pass may change it
    SEALED = enum.auto()  # library data: its unknown helpers do not count as state
    CLOSED = enum.auto()  # sealed, and they do not count as undescribed code either
    CLOSED_STATEFUL = enum.auto()


_WEAK: tuple[type, ...] = (weakref.ref, *weakref.ProxyTypes)
_TABLES = (dict, set)
_CHANGING = (_Within.STATEFUL, _Within.CLOSED_STATEFUL)
_RISK = {_Within.TRAINABLE: 1, **dict.fromkeys(_CHANGING, 2)}
_SEALED = (_Within.SEALED, _Within.CLOSED)
_CLOSED = (_Within.CLOSED, _Within.CLOSED_STATEFUL)


class Sorter(Inspector, Protocol):
    namespace: dict[str, Any]

    def sort(self, cls: type) -> Sort: ...


def walk(root: object, inspector: Sorter) -> Survey:
    with buffers.without_overrides():
        return _Walk(inspector).run(root)


class _Walk:
    def __init__(self, inspector: Sorter) -> None:
        self._inspector = inspector
        self._found = Survey()
        self._seen: dict[int, _Within] = {id(inspector.namespace): _Within.STATEFUL}
        self._pending: list[tuple[Any, _Within]] = []
        self._sorts: dict[int, Sort] = {}
        self._types: set[type] = set()  # that `_follow` has come across
        self._inert: set[type] = set()
        # A model has hundreds of layers and tensors. For most classes of them, only the first is news.
        self._shortcuts: dict[tuple[int, _Within], tuple[Callable[[_Walk, Any, _Within], None], _Within]] = {}
        self._leaves: dict[_Within, list[object]] = defaultdict(list)  # reading gradients one by one is slow
        self._memory: dict[int, tuple[object, int, int]] = {}  # of each buffer
        self._stateful: list[object] = []  # buffers, for the regions of these names
        self._trainable: list[object] = []
        self._buffers: list[object] = []
        self._of_modules: list[object] = []

    def run(self, root: object) -> Survey:
        found, pending, seen, shortcuts = self._found, self._pending, self._seen, self._shortcuts
        pending.append((root, _Within.OPEN))
        while pending:
            thing, within = pending.pop()
            before = seen.get(id(thing))
            if before is None or _RISK.get(within, 0) > _RISK.get(before, 0):
                seen[id(thing)] = within
                if shortcut := shortcuts.get((id(type(thing)), within)):
                    shortcut[0](self, thing, shortcut[1])
                else:
                    self._visit(thing, within)
            while self._leaves and not pending:
                within, tensors = self._leaves.popitem()
                self._follow(gradients_of(tensors), within)
        self._add_buffers(self._buffers, found.everything, found.buffers)
        self._add_buffers(self._stateful, found.stateful)
        self._add_buffers(self._trainable, found.trainable)
        self._add_buffers(self._of_modules, found.modules)
        return found

    def _sort(self, cls: type) -> Sort:
        sort = self._sorts.get(id(cls))
        if sort is None:
            sort = self._sorts[id(cls)] = self._inspector.sort(cls)
        return sort

    def _kind(self, cls: type) -> Kind:
        return self._sort(cls).kind

    def _visit(self, thing: Any, within: _Within) -> None:
        if type(thing) in (MethodType, stand_ins.StandIn) and stand_ins.is_redirected(thing):
            self._found.draws.add(str(stand_ins.random_module_of(thing)).partition(".")[0])
            return
        cls, found = type(thing := stand_ins.original(thing)), self._found
        if issubclass(cls, _WEAK):
            if within not in (*_SEALED, *_CLOSED):  # a library's own often lead back to an owner
                self._follow([referent(thing)], within)
            return
        sort = self._sort(cls)
        kind = sort.kind
        if kind is not Kind.BUFFER and kind is not Kind.MODULE and self._visit_code(thing, within):
            return
        if kind in (Kind.INERT, Kind.SETTINGS) or (cls is dict and "__builtins__" in thing):
            return
        if within in _SEALED and kind is not Kind.BUFFER:
            found.everything.private.add(id(thing))
        self._note_type(cls, within)
        if sort.drawing and all(attributes(thing).get(name, True) for name in sort.drawing.when):
            found.draws.update(sort.drawing.draws)
        if sort.reads and isinstance(path := attributes(thing).get(sort.reads), str | PurePath):
            found.read_files.append(os.path.realpath(path))
        if sort.own:
            found.instances.setdefault(cls, []).append(thing)
            self._pending.append((cls, _Within.OPEN))
        if kind is Kind.BUFFER or kind is Kind.MODULE:
            self._visit_buffer_or_module(thing, sort, within)
        else:
            self._visit_other(thing, kind, self._inside(thing, sort, within))

    def _visit_buffer_or_module(self, thing: object, sort: Sort, within: _Within) -> None:
        is_buffer = sort.kind is Kind.BUFFER
        in_module = _Within.OPEN if sort.own else _Within.CLOSED if sort.closed else _Within.SEALED
        of_buffer = _Walk._visit_tensor if buffers.is_tensor(thing) else _Walk._visit_array
        visit, inside = (of_buffer, within) if is_buffer else (_Walk._visit_module, in_module)
        if not (sort.drawing or sort.reads or sort.own) and (is_buffer or within not in _SEALED):
            self._shortcuts[id(type(thing)), within] = visit, inside
        visit(self, thing, inside)

    def _note_type(self, cls: type, within: _Within) -> None:
        sort, found = self._sort(cls), self._found
        if sort.undescribed and within not in _CLOSED:
            found.undescribed.setdefault(package_of(sort.undescribed), sort.undescribed)
        if within not in _CLOSED or sort.kind is Kind.BUFFER:
            found.library_types.add(cls)

    def _inside(self, thing: Any, sort: Sort, within: _Within) -> _Within:
        kind, closed = sort.kind, (sort.closed or within in _CLOSED) and not sort.own
        changing = _Within.CLOSED_STATEFUL if closed else _Within.STATEFUL
        if sort.stateful_unless and not getattr(thing, sort.stateful_unless, True):
            return changing
        if sort.stateful_if and attributes(thing).get(sort.stateful_if):
            return changing
        if kind is Kind.LOADER and vars(thing).get("persistent_workers"):
            return changing
        if kind in (Kind.SEALED, Kind.LOADER):
            return _Within.OPEN if sort.own else _Within.CLOSED if closed else _Within.SEALED
        if kind is Kind.STATEFUL and type(thing).__module__ == "builtins":
            return _Within.OPEN  # a built-in iterator only reads what it walks over
        if kind is Kind.STATEFUL or (kind is Kind.UNKNOWN and within not in _SEALED):
            return changing
        return within

    def _visit_other(self, thing: Any, kind: Kind, within: _Within) -> None:
        cls, found = type(thing), self._found
        if kind is Kind.UNKNOWN:
            names = set(map(qualified, cls.__mro__))
            found.cuda_graphs |= not names.isdisjoint(_GRAPHS)
            found.other_stream |= not names.isdisjoint(_OTHER_STREAMS)
            # The ids of torch's pool are odd. Another may be the stream that some earlier cell was on.
            found.other_stream |= (
                "torch.Stream" in names
                and bool(thing.stream_id)
                and not thing.stream_id % 2
                and SIDE_STREAM not in attributes(thing)
            )
        if issubclass(cls, threading.Thread):  # free-threaded, it has a copy of the kernel's context
            self._seen[id(attributes(thing).get("_context"))] = _Within.STATEFUL
        if kind is Kind.SEALED and qualified(cls) in polars_objects.CLASSES:
            self._visit_polars(thing, qualified(cls))
        found.has_data_set |= kind in (Kind.SEALED, Kind.LOADER)
        if kind is Kind.STATEFUL and self._inspector.global_generator(thing):
            found.global_generator = True
        elif kind is Kind.THREAD_BOUND:
            found.thread_bound = cls.__name__
        elif cls is io.FileIO and isinstance(thing.name, str | PurePath) and not thing.closed:
            (found.read_files if thing.mode == "rb" else found.open_files).append(
                os.path.realpath(thing.name)
            )
        if kind is Kind.RECORD or self._inspector.is_own(cls):
            with contextlib.suppress(AttributeError):
                found.everything.private.add(id(object.__getattribute__(thing, "__dict__")))
        if cls not in (tuple, frozenset, MethodType):
            _add(thing, found.everything)
            _add(thing, found.containers)
            if within in _CHANGING or kind is Kind.STATEFUL:
                _add(thing, found.stateful)
            elif within is _Within.TRAINABLE:
                _add(thing, found.trainable)
        if issubclass(cls, list | tuple | dict | set) and len(thing) > LARGE:
            self._judge_by_type(thing if cls is list else gc.get_referents(thing), within)
        else:
            self._follow(gc.get_referents(thing), within)

    def _visit_polars(self, thing: object, name: str) -> None:
        everything, views = self._found.everything, polars_objects.arrays(thing, name)
        self._add_buffers(list(views or ()), everything)
        if views is None:
            everything.unwalked.add(Buffer)
        self._found.hidden_functions |= polars_objects.may_call_python(thing, name)

    def _visit_code(self, thing: Any, within: _Within) -> bool:
        """Deal with a function or a class, or return False if it is neither."""
        cls = type(thing)
        if cls is FunctionType:
            self._found.cuda_graphs |= compiled.captures_graphs(thing)
            self._found.compiled_graphs |= compiled.is_compiled_to_capture(thing)
        if issubclass(cls, type):
            if self._inspector.is_own(thing):
                self._found.classes.append(thing)
                _add(thing, self._found.everything)
                data = [
                    member for member in list(vars(thing).values()) if not hasattr(type(member), "__get__")
                ]
                self._follow([*data, *thing.__bases__, cls], _Within.OPEN)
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
            self._note_function(thing, within)
            self._follow(list(thing.__closure__ or ()), within if within in _CLOSED else _Within.SEALED)
        elif cls is BuiltinFunctionType:
            if not isinstance(thing.__self__, ModuleType):
                self._follow([thing.__self__], _Within.STATEFUL)
                self._found.bound_builtins |= thing.__self__ is not None and within not in _CLOSED
            self._note_function(thing, within)
        else:
            return False
        return True

    def _note_function(self, function: object, within: _Within) -> None:
        if within not in _CLOSED:
            self._found.library_functions.append(function)

    def _visit_tensor(self, tensor: Any, within: _Within) -> None:
        self._found.tensors = True
        within = self._note_buffer(tensor, within, tensor.requires_grad)
        held = buffers.held_by_tensor(tensor)
        if (node := tensor.grad_fn) is None:
            self._leaves[within].append(tensor)
        else:
            held += buffers.leaves(node)
        if held:
            self._follow(held, within)

    def _visit_array(self, thing: object, within: _Within) -> None:
        self._note_array(thing)
        within = self._note_buffer(thing, within, False)
        if held := buffers.held_by_array(thing):
            if buffers.is_array(thing, "numpy"):
                self._found.object_arrays |= any(
                    self._kind(cls) is not Kind.INERT for cls in set(map(type, held)) - {tuple}
                )
            self._follow(held, within)

    def _note_buffer(self, thing: object, within: _Within, is_trainable: bool) -> _Within:
        """Return what the objects that it holds are within."""
        self._found.everything.objects[id(thing)] = thing
        self._buffers.append(thing)
        if within in _CHANGING:
            self._stateful.append(thing)
            return _Within.STATEFUL
        if is_trainable or within is _Within.TRAINABLE:
            self._trainable.append(thing)
            return _Within.TRAINABLE
        return within

    def _note_array(self, thing: object) -> None:
        found = self._found
        found.tensors |= buffers.is_array(thing, "cupy")
        if isinstance(thing, bytearray):  # which has a list's methods
            self._add_buffers([thing], found.containers)
        if file := buffers.mapped_file(thing):
            found.read_files.append(file)
            found.mapped_files.append(file)

    def _add_buffers(self, things: list[object], *regions: Region) -> None:
        if not things:
            return
        objects: dict[int, object] = {}
        spans, known = [], self._memory
        for thing in things:
            objects[key := id(thing)] = thing
            if (memory := known.get(key)) is None:
                memory = known[key] = buffers.memory_of(thing) or (None, 0, 0)
            owner, start, size = memory
            if start and size:
                spans.append((start, start + size))
            if owner is not None:  # `.to()` and `.data = ...` drop it from a tensor that lives on
                objects[id(owner)] = owner
        spans.sort()
        for region in regions:
            region.objects |= objects
            region.spans = sorted(region.spans + spans) if region.spans else spans.copy()
            region.types.add(Buffer)

    def _visit_module(self, module: Any, within: _Within) -> None:
        found, state = self._found, dict(vars(module))
        _add(module, found.everything)
        _add(module, found.modules)
        training = bool(state.get("training"))
        found.training |= training
        found.recurrent_dropout |= "_flat_weights" in state and bool(state.get("dropout"))
        parameters, statistics = _values(state.pop("_parameters", None)), _values(state.pop("_buffers", None))
        self._of_modules += parameters + statistics
        # Lazy layers, embeddings with a norm and quantisers write to their tensors in any mode.
        writes = (
            "_initialize_hook" in state
            or state.get("max_norm")
            or "activation_post_process" in vars(module).get("_modules", ())
        )
        inside = parameters + _values(state.pop("_modules", None))
        self._follow(inside, _Within.STATEFUL if writes else _Within.OPEN)
        if statistics:
            is_loss = any(qualified(base) == "torch._Loss" for base in type(module).__mro__)
            self._follow(statistics, _Within.STATEFUL if training and not is_loss else _Within.OPEN)
        # Most of a module is empty tables of hooks.
        held = [v for k, v in state.items() if not (isinstance(v, _TABLES) and k[0] == "_" and not v)]
        self._follow(held, within)

    def _follow(self, children: list[object], within: _Within) -> None:
        present = set(map(type, children))
        if not present <= self._types:
            self._inert.update(cls for cls in present - self._types if self._kind(cls) is Kind.INERT)
            self._types |= present
        if not present.isdisjoint(inert := self._inert):
            children = [] if present <= inert else [child for child in children if type(child) not in inert]
        if not children:
            return
        if len(self._seen) + len(self._pending) + len(children) > WALK_LIMIT:
            self._judge_by_type(children, within)
        else:
            self._pending += zip(children, itertools.repeat(within))

    def _variable_memory(self, level: list[Any]) -> tuple[set[type], list[Any], list[Any]]:
        """Among these objects and all in them: the types that can change, the buffers and the code."""
        types: set[type] = set()
        arrays: list[Any] = []
        code: list[Any] = []
        seen = {id(self._inspector.namespace)}
        while level:
            present = {cls for cls in set(map(type, level)) if self._kind(cls) is not Kind.INERT}
            of_code = {cls for cls in present if issubclass(cls, type | FunctionType | BuiltinFunctionType)}
            of_arrays = {cls for cls in present if self._kind(cls) is Kind.BUFFER}
            types |= present - of_code - {tuple, frozenset}
            code += _of_types(level, of_code)
            arrays += _of_types(level, of_arrays)
            inner = {id(x): x for x in _of_types(level, present - of_code - of_arrays) if id(x) not in seen}
            seen.update(inner)
            level = gc.get_referents(*inner.values())
        return types, arrays, list({id(each): each for each in code}.values())

    def _judge_by_type(self, items: list[object], within: _Within) -> None:
        found = self._found
        types, arrays, code = self._variable_memory(items)
        self._pending += [(each, within) for each in code[:_MOST_FUNCTIONS]]
        found.too_many_functions |= any(map(self._inspector.is_own, code[_MOST_FUNCTIONS:]))
        if types:
            items = list(items)
            found.everything.objects[id(items)] = items  # so that they outlive the cell's device work
        trainable = any(getattr(each, "requires_grad", False) for each in arrays)
        for cls in types:
            sort = self._sort(cls)
            kind = sort.kind
            self._note_type(cls, within)
            found.draws.update(sort.drawing.draws if sort.drawing else ())
            regions = [found.everything, found.buffers if kind is Kind.BUFFER else found.containers]
            if kind is Kind.MODULE:
                found.training = True
                regions.append(found.modules)
                if trainable:  # it may keep statistics
                    found.stateful.unwalked.add(Buffer)
                    found.stateful.types.add(Buffer)
            unknown = kind is Kind.UNKNOWN and within not in _SEALED
            if within in _CHANGING or kind is Kind.STATEFUL or unknown:
                regions.append(found.stateful)
            elif trainable or within is _Within.TRAINABLE:
                regions.append(found.trainable)
            for region in regions:
                region.unwalked.add(Buffer if kind is Kind.BUFFER else cls)
                region.types |= region.unwalked
            if sort.own:
                found.instances.setdefault(cls, [])


def _of_types(things: list[Any], types: set[type]) -> list[Any]:
    return [thing for thing in things if type(thing) in types] if types else []


def _add(thing: object, region: Region) -> None:
    region.objects[id(thing)] = thing
    region.types.add(type(thing))


def _values(table: Any) -> list[object]:
    # Without the GIL, only a plain dict's values are listed in one step.
    values = dict.values(table) if isinstance(table, dict) else table.values() if table else ()
    return [value for value in list(values) if value is not None]
