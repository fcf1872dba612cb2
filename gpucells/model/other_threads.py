"""Read what other threads may be freeing: their frames, and the insides of the tensors that they train.

The reads are given as iterators that run no Python, such as a `map` of a built-in. With the GIL, no other
thread runs Python until such an iterator ends. Without it, they are all stopped meanwhile, as for a garbage
collection. Either way they stand between two instructions, or are in a call that has let go of Python.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, compress, repeat, takewhile
from types import FrameType
from typing import Any, TypeVar

from gpucells.model.free_threading import FREE_THREADED

T = TypeVar("T")
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object


@functools.cache
def python_api(name: str, *types: Any) -> Any:
    """A function of Python's C API. The first type is that of its result."""
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


code_of = python_api("PyFrame_GetCode", _OBJECT, _OBJECT)  # `f_code` would run audit hooks

if FREE_THREADED and sys.version_info >= (3, 14):
    _INTERPRETER = (python_api("PyInterpreterState_Get", _POINTER)(),)
    _stop, _start = (python_api(f"_PyEval_{verb}TheWorld", None, _POINTER) for verb in ("Stop", "Start"))
    _first_thread = python_api("PyInterpreterState_ThreadHead", _POINTER, _POINTER)
    _next_thread = python_api("PyThreadState_Next", _POINTER, _POINTER, _POINTER)  # `accumulate` passes two
    _frame_address = python_api("PyThreadState_GetFrame", _POINTER, _POINTER)  # which may be null
    _take_reference = python_api("PyLong_AsVoidPtr", _OBJECT, _OBJECT)

    def read_into(found: list[T], reads: Iterable[T]) -> None:
        stop, start = filter(None, map(_stop, _INTERPRETER)), filter(None, map(_start, _INTERPRETER))
        steps = chain(stop, reads, start)
        # No call from here on. At one, Python may run a signal handler or a finalizer that needs a lock.
        try:
            found += steps
        finally:
            found += start

    def innermost_frames() -> Iterator[FrameType]:
        """Of all threads, as a read. `sys._current_frames` would wait to stop them a second time."""
        threads = accumulate(chain(map(_first_thread, _INTERPRETER), repeat(None)), _next_thread)
        return map(_take_reference, filter(None, map(_frame_address, takewhile(bool, threads))))

else:

    def read_into(found: list[T], reads: Iterable[T]) -> None:
        collects = gc.isenabled()
        try:
            gc.disable()  # a finalizer could let another thread run
            found += reads
        finally:
            if collects:
                gc.enable()

    def innermost_frames() -> Iterator[FrameType]:
        """Of all threads, as a read."""
        return chain.from_iterable(map(dict.values, map(operator.call, (sys._current_frames,))))


def read(reads: Iterable[T]) -> list[T]:
    found: list[T] = []
    read_into(found, reads)
    return found


def call(function: Callable[..., T], *args: object) -> T:
    """One that runs no Python."""
    return read(map(function, *zip(args)))[0] if FREE_THREADED else function(*args)


def unless(hazards: Iterable[object], reads: Iterable[T]) -> Iterator[T]:
    """These reads, or none if any of the hazards is true by then."""
    return chain.from_iterable(compress([reads], map(operator.not_, map(any, [hazards]))))


def stacks(innermost: Iterable[FrameType | None]) -> Iterator[FrameType]:
    """Each of these frames and then its callers, as a read."""
    steps: Any = map(chain, zip(innermost), repeat(repeat("f_back")))
    callers: Any = map(accumulate, steps, repeat(getattr))
    return chain.from_iterable(map(takewhile, repeat(bool), callers))
