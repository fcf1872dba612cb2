"""What is known about live objects: their kind, and all that can be reached from them."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Protocol


class Kind(enum.Enum):
    INERT = enum.auto()  # cannot change, or changes in ways that no result depends on
    CONTAINER = enum.auto()  # a built-in collection
    RECORD = enum.auto()  # a bag of attributes, as an instance of a notebook's own class
    SEALED = enum.auto()  # library data whose insides are its own business: a DataFrame, a data set
    LOADER = enum.auto()  # sealed, and hands out copies
    BUFFER = enum.auto()  # a tensor or an array
    MODULE = enum.auto()  # a torch module
    STATEFUL = enum.auto()  # changes whenever it is used, wherever it is found
    UNKNOWN = enum.auto()  # assumed to change whenever it is used
    THREAD_BOUND = enum.auto()  # works only on the thread that made it
    SETTINGS = enum.auto()  # process-wide state in the shape of an object


class Buffer:
    """Stands in `Region.unwalked` for every kind of tensor and array, since they can alias."""


@dataclass(slots=True)
class Region:
    """Some live objects. It holds them, which keeps their ids and addresses from being reused."""

    objects: dict[int, object] = field(default_factory=dict)
    spans: list[tuple[int, int]] = field(default_factory=list)  # address ranges, sorted
    types: set[type] = field(default_factory=set)
    unwalked: set[type] = field(default_factory=set)  # past the size limit: any object of these types
    private: set[int] = field(default_factory=set)  # the ids of libraries' caches and of attribute tables

    @classmethod
    def of(cls, thing: object) -> Region:
        return cls({id(thing): thing}, types={type(thing)})

    def __bool__(self) -> bool:
        return bool(self.objects or self.spans or self.unwalked)

    def overlaps(self, other: Region) -> bool:
        return (
            not self.objects.keys().isdisjoint(other.objects.keys())
            or _spans_overlap(self.spans, other.spans)
            or not self.unwalked.isdisjoint(other.types)
            or not other.unwalked.isdisjoint(self.types)
        )

    def without(self, other: Region) -> Region:
        spans = set(other.spans)
        objects = {key: thing for key, thing in self.objects.items() if key not in other.objects}
        kept = [span for span in self.spans if span not in spans]
        return Region(objects, kept, self.types if objects else set(), self.unwalked - other.unwalked)

    def ids_only(self) -> Region:
        """The same ids and addresses, keeping nothing alive."""
        return Region(dict.fromkeys(self.objects), self.spans, self.types, self.unwalked)

    def within(self, other: Region) -> Region:
        objects = {key: thing for key, thing in other.objects.items() if key in self.objects}
        return Region(objects, sorted(set(self.spans).intersection(other.spans)), self.types, self.unwalked)


def _spans_overlap(left: list[tuple[int, int]], right: list[tuple[int, int]]) -> bool:
    i = j = 0
    while i < len(left) and j < len(right):
        if left[i][1] <= right[j][0]:
            i += 1
        elif right[j][1] <= left[i][0]:
            j += 1
        else:
            return True
    return False


@dataclass(slots=True)
class Survey:
    """All that can be reached from one object."""

    everything: Region = field(default_factory=Region)
    stateful: Region = field(default_factory=Region)  # changed by any use
    trainable: Region = field(default_factory=Region)  # by any use that records gradients
    buffers: Region = field(default_factory=Region)
    containers: Region = field(default_factory=Region)
    modules: Region = field(default_factory=Region)  # with their own parameters and buffers
    training: bool = False  # some module is in training mode
    functions: list[FunctionType] = field(default_factory=list)  # the user's own
    classes: list[type] = field(default_factory=list)  # the user's own
    instances: dict[type, list[object]] = field(default_factory=dict)  # of the user's classes
    global_generator: bool = False  # it holds a library's global random generator itself
    bound_builtins: bool = False  # such as `log.append`, whose object even a deep copy shares
    has_data_set: bool = False  # whose items its functions may be given
    recurrent_dropout: bool = False
    cuda_graphs: bool = False  # it captures or replays some
    compiled_graphs: bool = False  # it holds code that is compiled to do so
    other_stream: bool = False  # it holds a stream that is neither the default nor from torch's pool
    tensors: bool = False  # it holds some, or CuPy arrays
    open_files: list[str] = field(default_factory=list)  # open for writing
    read_files: list[str] = field(default_factory=list)  # open for reading, or mapped
    mapped_files: list[str] = field(default_factory=list)  # which a change to their arrays writes
    library_types: set[type] = field(default_factory=set)  # of what indexing and attributes may give
    library_functions: list[object] = field(default_factory=list)
    undescribed: dict[str, str] = field(default_factory=dict)  # by package: one of its types
    draws: set[str] = field(default_factory=set)  # the generators that its library objects draw from
    object_arrays: bool = False  # it holds an array of objects that can change
    hidden_functions: bool = False  # compiled code may hold some of the user's
    too_many_functions: bool = False
    thread_bound: str | None = None  # the type of an object that is tied to its thread


class Inspector(Protocol):
    """Looks at live objects without running any of their code."""

    def kind(self, thing: object) -> Kind: ...

    def survey(self, thing: object) -> Survey: ...

    def is_own(self, thing: object) -> bool:
        """Whether this is a function or class of the notebook, or of one of the user's own modules."""

    def is_own_module(self, namespace: dict[str, Any]) -> bool: ...

    def paths_within(self, found: Survey) -> set[str]:
        """The strings in there that look like paths."""

    def captures_graphs(self, function: FunctionType) -> bool:
        """Whether calling it may capture or replay a CUDA graph."""

    def global_generator(self, thing: object) -> str | None:
        """The module whose functions draw from this random generator, if there is one."""


def is_memoised(thing: object) -> bool:
    """Whether this is a function under `functools.cache` or `lru_cache`."""
    return type(thing).__name__ == "_lru_cache_wrapper"
