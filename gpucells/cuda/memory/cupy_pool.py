"""CuPy's default memory pool. It keeps a cache for each stream, and only CuPy can free it."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpucells.cuda.context import with_context
from gpucells.model.context import on_behalf_of
from gpucells.patching.patches import Patches, loaded

T = TypeVar("T")


def figures(index: int) -> tuple[int, int] | None:
    """The bytes in use and the bytes cached."""
    return _on_device(index, lambda pool: (int(pool.used_bytes()), int(pool.free_bytes())))


def cached(index: int) -> int:
    return _on_device(index, lambda pool: int(pool.free_bytes())) or 0


def release(index: int, streams: Sequence[Any] = (None,)) -> None:
    """The caches of these streams, or all."""
    _on_device(index, lambda pool: [pool.free_all_blocks(stream) for stream in streams])


def _on_device(index: int, action: Callable[[Any], T]) -> T | None:
    """None if CuPy is not loaded or cannot reach the device. It makes a context there if there is none."""
    cupy, results = loaded("cupy"), []
    if cupy is None:
        return None
    runtime = cupy.cuda.runtime

    def act() -> None:
        with contextlib.suppress(runtime.CUDARuntimeError):
            runtime.setDevice(index)
            results.append(action(cupy.get_default_memory_pool()))

    with contextlib.suppress(RuntimeError), on_behalf_of(None):
        current = runtime.getDevice()
        if current == index or current in with_context():
            with cupy.cuda.Device(index):
                act()
        else:  # switching this thread back would make a context on the device that it was on
            thread = threading.Thread(target=act, name="gpucells pool reader", daemon=True)
            thread.start()
            thread.join()
    return results[0] if results else None


class Guard:
    """When the pool runs out, on any thread, makes room on that device and tries the allocation again."""

    def __init__(self, patches: Patches, free_caches: Callable[[int], object]) -> None:
        self._patches = patches
        self._free_caches = free_caches
        self._begun = False
        self._allocate: Callable[[int], Any] | None = None

    def renew(self) -> None:
        """An allocator that the user has set is left alone, unless it is the default pool again."""
        if not self._begun:
            self._begun = True
            self._patches.when_imported("cupy", self._wrap)
        elif self._allocate and (cupy := loaded("cupy")):
            _swap(cupy, cupy.get_default_memory_pool().malloc, self._allocate)

    def _wrap(self, cupy: Any) -> None:
        pool = cupy.get_default_memory_pool()
        malloc = pool.malloc

        @functools.wraps(malloc)
        def allocate(size: int) -> Any:
            __tracebackhide__ = True
            try:
                return malloc(size)
            except MemoryError:
                if 0 < pool.get_limit() < pool.total_bytes() + size:
                    raise
                self._free_caches(cupy.cuda.runtime.getDevice())
            return malloc(size)

        vars(allocate)["__self__"] = pool  # for code that finds the current pool this way
        self._allocate = allocate
        _swap(cupy, malloc, allocate)
        self._patches.on_undo(lambda: _swap(cupy, allocate, malloc))


def _swap(cupy: Any, old: object, new: object) -> None:
    if cupy.cuda.get_allocator() == old:
        with contextlib.suppress(ValueError):  # inside `using_allocator`
            cupy.cuda.set_allocator(new)
