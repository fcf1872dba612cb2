"""What `torch.cuda.Stream()` gives while there are tasks.

torch deals the same 32 streams to everyone. A capture on one of them would take in another cell's work, and
two graphs that were captured on one would share its cuBLAS workspace. So each cell has 32 of its own.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from gpucells.cuda import native
from gpucells.isolation.compiled import never_compiled
from gpucells.model import forks
from gpucells.model.context import SIDE_STREAM, CellStreams
from gpucells.patching.patches import Patches

_RING = 32


class Lease:
    """Keeps a stream from other cells. The stream's Python object holds it, and so may a graph's record."""

    __slots__ = ("__weakref__",)


# Streams outlive the extension, and so do these.
_lock = forks.rlock()
_made: dict[tuple[int, int], list[int]] = {}  # handles, by device and priority
# Not the streams themselves, since torch 2.11 frees one without clearing its weak references.
_taken: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()


def lease_of(stream: Any) -> Lease | None:
    """None if it is not one of these."""
    with _lock:
        return _taken.get(stream.stream_id)  # which for an external stream is its handle


def idle() -> list[int]:
    with _lock:
        return [handle for made in _made.values() for handle in made if handle not in _taken]


def deal(
    torch: Any, patches: Patches, tasks_run: Callable[[], bool], of_this_cell: Callable[[], CellStreams]
) -> None:
    cuda = torch.cuda
    new, make_capture = cuda.Stream.__new__, cuda.graph.__init__

    def lease(priority: int) -> Any:
        index = cuda.current_device()
        with _lock, native.ignoring_captures():
            made = _made.setdefault((index, priority), [])
            if not (handle := next((each for each in made if each not in _taken), 0)):
                made.append(handle := native.new_stream(priority, blocking=False))
            stream = new(cuda.Stream, stream_ptr=handle)
            setattr(stream, SIDE_STREAM, _taken.setdefault(handle, Lease()))
        return stream

    @never_compiled
    def new_stream(cls: type, device: Any = None, priority: int = 0, **known: Any) -> Any:
        if known or cls is not cuda.Stream or type(priority) is not int or not tasks_run():
            return new(cls, device, priority, **known)
        with cuda.device(device):
            ring = of_this_cell().rings.setdefault((cuda.current_device(), priority), deque())
            ring.append(stream := ring.popleft() if len(ring) >= _RING else lease(priority))
        return stream

    @never_compiled
    def on_own_stream(
        manager: Any, cuda_graph: Any, pool: Any = None, stream: Any = None, *args: Any, **options: Any
    ) -> None:
        if stream is None and tasks_run():
            own, index = of_this_cell().for_captures, cuda.current_device()
            stream = own[index] = own.get(index) or lease(0)
        make_capture(manager, cuda_graph, pool, stream, *args, **options)

    patches.set(cuda.Stream, "__new__", new_stream)
    patches.set(cuda.graph, "__init__", on_own_stream)
