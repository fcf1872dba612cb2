"""Notice, cheaply and not always, that an object which was only to be read has changed.

Other cells are running meanwhile, so this only takes samples. The exact comparison, which may run an object's
own pickling code, is in `workers/changes.py`.
"""

from __future__ import annotations

import gc
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.libraries.names import qualified
from gpucells.model.claims import Touch
from gpucells.model.objects import Inspector, Kind, Region
from gpucells.model.shallow import attributes, class_member
from gpucells.tensors import buffers, proxies
from gpucells.tensors.blocks import Block

_MOST_OBJECTS = 256  # for each variable
_SAMPLES = 1024  # elements of an array or a collection
_COLUMNS = 64
_FRAMES = ("pandas.DataFrame", "pandas.Series")
_SCALARS = (bool, int, str, type(None))


class Watch:
    def __init__(self, inspector: Inspector) -> None:
        self.touches: list[Touch] = []  # that the cell has got as far as
        self._inspector = inspector
        self._before: dict[int, tuple[str, object, Hashable]] = {}

    def add(self, uses: Iterable[Touch], changes: list[Touch]) -> None:
        with buffers.without_overrides():
            for touch in uses:
                self.touches.append(touch)
                for key, thing in itertools.islice(touch.region.objects.items(), _MOST_OBJECTS):
                    known = key in self._before or key in touch.region.private
                    if not known and not any(key in other.region.objects for other in changes):
                        if (sample := self._sample(thing)) is not None:
                            self._before[key] = touch.variable, thing, sample

    def changed(self, expected: list[Touch]) -> Iterator[Touch]:
        """What has changed, other than as expected."""
        with buffers.without_overrides():
            for name, thing, old in list(self._before.values()):
                if self._sample(thing) not in (old, None):
                    is_buffer = self._inspector.kind(thing) is Kind.BUFFER
                    region = buffers.region_of(thing) if is_buffer else Region.of(thing)
                    if not any(region.overlaps(touch.region) for touch in expected):
                        yield Touch(name, region)

    def _sample(self, thing: Any) -> Hashable:
        kind = self._inspector.kind(thing)
        if kind is Kind.BUFFER:
            return _of_tensor(thing) if buffers.is_tensor(thing) else _of_array(thing)
        if isinstance(thing, list | dict | set) and kind is Kind.CONTAINER:
            return _of_collection(thing)
        if qualified(type(thing)) in _FRAMES:
            return _of_frame(thing)
        if kind is Kind.MODULE and any(entry.closed for entry in catalog.types(type(thing))):
            return None
        if kind in (Kind.RECORD, Kind.MODULE) or self._inspector.is_own(type(thing)):
            return _of_attributes(thing)
        return None


def _marks(things: Iterable[object]) -> tuple[Hashable, ...]:
    """A number that is replaced twice can come to be at its old address."""
    return tuple(x if type(x) in _SCALARS else x.hex() if type(x) is float else id(x) for x in things)


def _of_collection(collection: Any) -> Hashable:
    if type(collection) is list:
        return len(collection), _marks(collection[:: len(collection) // _SAMPLES + 1])
    items = (
        gc.get_referents(collection)
        if type(collection) in (dict, set) and len(collection) <= _SAMPLES
        else ()
    )
    return len(collection), _marks(items)


def _of_attributes(thing: object) -> Hashable:
    """Private ones are often caches, and so is what a descriptor such as `cached_property` stores."""
    state = attributes(thing).copy()
    recomputes = bool(state.get("_forward_pre_hooks"))  # as `weight_norm` and pruning do with a weight
    public = {
        name: value
        for name, value in state.items()
        if type(name) is str
        and name[:1] != "_"
        and not hasattr(type(class_member(type(thing), name)), "__get__")
        and not (recomputes and buffers.is_tensor(value))
    }
    return tuple(public), _marks(public.values())


def _of_array(array: Any) -> Hashable:
    if qualified(type(array)) != "numpy.ndarray":
        return None
    if array.dtype.names:  # by field, since a copy leaves the padding between them undefined
        return tuple(_of_array(array[name]) for name in array.dtype.names[:_COLUMNS])
    if array.dtype.kind == "T":  # its bytes only say where the strings are
        return tuple(array.shape)
    return array.shape, bytes(array.flat[:: array.size // _SAMPLES | 1].tobytes())


def _of_tensor(tensor: Any) -> Hashable:
    """The version misses writes through numpy and `.data`, so the host's memory is sampled too."""
    if proxies.remote_of(tensor):
        return None
    _, address, size = (tensor.is_cpu and buffers.memory_of(tensor)) or (None, 0, 0)
    words = Block(address, size & ~3 if address else 0, None).view().cast("I")
    return buffers.version(tensor), words[:: len(words) // _SAMPLES | 1].tobytes()


def _of_frame(frame: Any) -> Hashable:
    """By column, since reading may rearrange its blocks."""
    try:
        columns = (
            itertools.islice(frame._iter_column_arrays(), _COLUMNS) if frame.ndim == 2 else [frame._values]
        )
        labels = repr(list(frame.columns[:_COLUMNS])) if frame.ndim == 2 else None
        return frame.shape, labels, tuple(map(_of_array, columns))
    except Exception:  # another cell is changing it
        return None
