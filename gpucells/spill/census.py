"""Which storages can move: those whose every holder has been found.

It counts the references that the notebook has to each tensor and storage, and compares them with Python's and
torch's own counts. One more, from a thread, a library's cache, a graph or DLPack, and the storage stays. So
it does if the notebook has its address.
"""

from __future__ import annotations

import bisect
import ctypes
import enum
import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gpucells.analysis.interpreter.world import Notebook
from gpucells.analysis.libraries.names import qualified
from gpucells.model.objects import Inspector, Kind
from gpucells.patching.patches import loaded
from gpucells.spill import absent
from gpucells.tensors import buffers

_LOWEST_ADDRESS = 1 << 32
_LARGEST_TABLE = 4096  # entries; a larger array of integers is taken to be data


class Stays(enum.StrEnum):
    """Why a storage does."""

    IN_USE = "a running cell uses it"
    HELD = "something else holds it, such as a function, a thread, a library or an autograd graph"
    ADDRESS = "another variable has its address"
    FOREIGN = "its memory is shared with another library or process"
    SUBCLASS = "it is in a subclass of Tensor"
    GRAPH = "a CUDA graph may have its address"
    SEGMENT = "it shares a segment of torch's allocator with memory that stays"
    HOST = "the host has no room for it"


class Census:
    """It holds each tensor and storage exactly once, and otherwise knows them by their ids."""

    def __init__(
        self, inspector: Inspector, variables: Iterable[tuple[str, Any]], records: Iterable[object]
    ) -> None:
        """Each variable is a reference. A storage is named after the first that leads to it.

        `records` are gpucells' own objects that hold tensors without using them.
        """
        self.tensors: dict[int, Any] = {}
        self.storages: dict[int, Any] = {}
        self.names: dict[int, str] = {}  # by storage
        self.users: defaultdict[int, set[int]] = defaultdict(set)  # by storage: the tensors that need it
        self.has_cuda_graph = False
        self._inspector = inspector
        self._references: Counter[int] = Counter()  # from Python
        self._uses: Counter[int] = Counter()  # from torch
        self._leaves: set[int] = set()  # of graphs, which share one node for each
        self._addresses: list[int] = []
        self._seen: dict[int, object] = {}
        self._opaque: list[object] = []
        with buffers.without_overrides():
            for name, value in variables:
                self._count([value], name)
            self._find_addresses()
            self._count_records(list(records))
            self._seen.clear()
            for key, tensor in self.tensors.items():
                for storage in absent.needed_by([tensor]):
                    self.users[id(storage)].add(key)
        self._addresses.sort()

    def why_it_stays(self, key: int) -> Stays | None:
        torch, (start, end) = loaded("torch"), self.span(key)
        if not (self.storages[key].resizable() and torch._C._has_Standard_Deleter(self.storages[key]._cdata)):
            return Stays.FOREIGN
        if bisect.bisect_left(self._addresses, start) < bisect.bisect_left(self._addresses, end):
            return Stays.ADDRESS
        if not all(absent.can_guard(self.tensors[user]) for user in self.users[key]):
            return Stays.SUBCLASS
        return None if self.has_all_holders(key) else Stays.HELD

    def span(self, key: int) -> tuple[int, int]:
        start = self.storages[key].data_ptr()
        return start, start + self.storages[key].nbytes()

    def has_all_holders(self, key: int) -> bool:
        uses = loaded("torch")._C._storage_Use_Count(self.storages[key]._cdata)
        with buffers.without_overrides():
            return self._adds_up(self.storages, key, uses) and all(
                self._adds_up(self.tensors, user, self.tensors[user]._use_count()) for user in self.users[key]
            )

    def _adds_up(self, table: dict[int, Any], key: int, uses: int) -> bool:
        # The table has a reference and so has the call. torch keeps one while it has a use of its own.
        references = sys.getrefcount(table[key]) - 2 - (uses > 1)
        return references == self._references[key] and uses == 1 + self._uses[key] + (key in self._leaves)

    def _count(self, pending: list[Any], name: str) -> None:
        """Every item that is put in `pending` is one reference."""
        while pending:
            thing = pending.pop()
            if buffers.is_tensor(thing):
                self._references[id(thing)] += 1
                pending += self._add_tensor(thing, name)
            elif _is_code(thing) or self._inspector.kind(thing) in (Kind.UNKNOWN, Kind.BUFFER, Kind.INERT):
                self._opaque.append(thing)  # what it does with a tensor cannot be told
            else:
                pending += self._open(thing)

    def _add_tensor(self, first: Any, name: str) -> list[object]:
        """With those that it is linked to. Return their attributes."""
        pending, attributes = [first], []
        while pending:
            if id(tensor := pending.pop()) in self.tensors:
                continue
            self.tensors[id(tensor)] = tensor
            attributes += vars(tensor).values()
            if (storage := absent.storage_of(tensor)) is not None and storage.nbytes():
                self.storages[id(storage)] = storage
                self.names.setdefault(id(storage), name)
                self._uses[id(storage)] += 1
            for other, through_graph in absent.links(tensor):
                pending.append(other)
                if through_graph:
                    self._leaves.add(id(other))
                else:
                    self._uses[id(other)] += 1
        return attributes

    def _open(self, thing: object) -> list[object]:
        """What it holds that may lead further, the first time."""
        if id(thing) in self._seen:
            return []
        self._seen[id(thing)] = thing
        held = gc.get_referents(thing)
        if not (wanted := {cls for cls in set(map(type, held)) if cls not in (str, bytes, float, bool)}):
            return []
        return [x for x in held if type(x) in wanted and (type(x) is not int or x >= _LOWEST_ADDRESS)]

    def _find_addresses(self) -> None:
        while self._opaque:
            thing: Any = self._opaque.pop()
            if type(thing) is int:
                self._addresses.append(thing)
            elif issubclass(type(thing), ctypes.c_void_p | ctypes.c_uint64):
                self._addresses.append(thing.value or 0)
            elif buffers.is_array(thing, "cupy"):
                self._addresses.append(thing.data.ptr)
            elif type(thing) is FunctionType:
                self._opaque += self._open(thing.__closure__) + self._open(thing.__defaults__)
            elif not (_is_code(thing) or buffers.is_tensor(thing)):
                self._addresses += _addresses_in(thing)
                self.has_cuda_graph |= qualified(type(thing)) == "cupy.Graph"
                if self._inspector.kind(thing) is not Kind.INERT:
                    self._opaque += self._open(thing)

    def _count_records(self, pending: list[object]) -> None:
        while pending:
            thing = pending.pop()
            if id(thing) in self.tensors or id(thing) in self.storages:
                self._references[id(thing)] += 1
            elif _is_record(thing):
                pending += self._open(thing)


def _is_code(thing: Any) -> bool:
    """These lead to all of the process."""
    cls = type(thing)
    return issubclass(cls, type | ModuleType | FunctionType | FrameType) or (
        cls is dict and "__builtins__" in thing
    )


def _is_record(thing: object) -> bool:
    cls = type(thing)
    is_ours = str(cls.__module__).startswith("gpucells.") and cls is not Notebook
    return (is_ours or cls in (dict, list, tuple, set, frozenset)) and not _is_code(thing)


def _addresses_in(thing: Any) -> Iterable[int]:
    """In CuPy's pointers, and in tables of them such as batched kernels take."""
    if qualified(type(thing)) in ("cupy.MemoryPointer", "cupy.UnownedMemory"):
        return [thing.ptr]
    numpy = loaded("numpy")
    if numpy and type(thing) in (numpy.ndarray, numpy.int64, numpy.uint64) and thing.size <= _LARGEST_TABLE:
        return thing.ravel().tolist() if thing.dtype.kind in "iu" and thing.itemsize == 8 else ()
    return ()


def tensors_in(things: Iterable[object]) -> Iterator[Any]:
    """At any depth, for collections that were too large to be claimed item by item."""
    pending, seen = list(things), {}
    while pending:
        if buffers.is_tensor(thing := pending.pop()):
            yield thing
        elif id(thing) not in seen and not _is_code(thing):
            seen[id(thing)] = thing
            pending += filter(gc.is_tracked, gc.get_referents(thing))
