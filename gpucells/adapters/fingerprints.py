"""Notice, cheaply and not always, that an object which was only to be read has changed."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from gpucells.adapters import buffers
from gpucells.model.claims import Touch
from gpucells.model.objects import Region

_MOST_OBJECTS = 256  # for each task
_SAMPLES = 1024  # elements of an array or a collection


def _fingerprint(thing: Any) -> Hashable:
    if buffers.is_tensor(thing):
        return buffers.version(thing)
    if type(thing) in (list, dict, set):
        return len(thing), len(thing) <= _SAMPLES and tuple(map(id, gc.get_referents(thing)))
    if buffers.is_array(thing, "numpy") and type(thing).__name__ == "ndarray" and thing.dtype.kind != "O":
        return bytes(thing.flat[:: thing.size // _SAMPLES | 1].tobytes())
    return None


class Watch:
    def __init__(self) -> None:
        self._before: dict[int, tuple[str, object, Hashable]] = {}

    def add(self, uses: Iterable[Touch], changes: list[Touch]) -> None:
        with buffers.without_overrides():
            for touch in uses:
                room = _MOST_OBJECTS - len(self._before)
                for key, thing in itertools.islice(touch.region.objects.items(), max(0, room)):
                    known = key in self._before or key in touch.region.private
                    if not known and not any(key in other.region.objects for other in changes):
                        if (fingerprint := _fingerprint(thing)) is not None:
                            self._before[key] = touch.variable, thing, fingerprint

    def changed(self, expected: list[Touch]) -> Iterator[str]:
        """The variables that hold something that changed, other than as expected."""
        with buffers.without_overrides():
            moved = [
                (name, thing) for name, thing, old in self._before.values() if _fingerprint(thing) != old
            ]
            for name, thing in moved:
                region = (
                    Region.of(thing) if isinstance(thing, list | dict | set) else buffers.region_of(thing)
                )
                if not any(region.overlaps(touch.region) for touch in expected):
                    yield name
