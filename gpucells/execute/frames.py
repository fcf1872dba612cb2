"""Read the local variables of a function, which another thread may be running.

Before Python 3.13 `f_locals` will not do. It leaves a copy on the frame, which keeps old tensors alive, and
which a tracer writes back over newer values.
"""

from __future__ import annotations

import ctypes
import enum
import inspect
import itertools
import sys
from types import CodeType, CoroutineType, FrameType
from typing import Any

from gpucells.execute.namespace import ABSENT
from gpucells.model import modules, other_threads, tracebacks


class Scope(enum.Enum):
    """Where to look for a variable of a running task."""

    CELL = enum.auto()
    OWN_FUNCTIONS = enum.auto()
    LIBRARY_FUNCTIONS = enum.auto()


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def variables(frame: FrameType) -> dict[str, Any]:
    found = {name: _read(frame, name) for name in _names(frame.f_code)}
    return {name: value for name, value in found.items() if value is not ABSENT}


def find(thread: int, filename: str, name: str, scope: Scope) -> Any:
    """In the functions that this cell is running. The outermost comes first, as it stays the longest."""
    for frame in _stack(thread, filename):
        if is_function(frame) and name in _names(frame.f_code) and not tracebacks.is_ours(frame):
            file = frame.f_code.co_filename
            is_library = modules.is_installed(file) or file.startswith("<frozen ")
            if (
                is_library == (scope is Scope.LIBRARY_FUNCTIONS)
                and (value := _read(frame, name)) is not ABSENT
            ):
                return value
    return ABSENT


def _stack(thread: int, filename: str) -> list[FrameType]:
    """From the cell's frame down."""
    stack = other_threads.read(other_threads.stacks([sys._current_frames().get(thread)]))[::-1]
    # A cell that is suspended in `await` is on no stack, but the runner holds its coroutine.
    held = (each for frame in stack if tracebacks.is_ours(frame) for each in variables(frame).values())
    for chain in itertools.chain([stack], map(_awaited, held)):
        if found := list(itertools.dropwhile(lambda frame: frame.f_code.co_filename != filename, chain)):
            return found
    return []


def _awaited(thing: Any) -> list[FrameType]:
    chain = []
    while type(thing) is CoroutineType and (frame := other_threads.call(getattr, thing, "cr_frame")):
        chain.append(frame)
        thing = other_threads.call(getattr, thing, "cr_await")
    return chain


def _names(code: CodeType) -> list[str]:
    """In the order of a frame's slots."""
    return [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]


if sys.version_info >= (3, 12):
    _get = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))

    def _read(frame: FrameType, name: str) -> Any:
        try:
            return other_threads.call(_get, frame, name)
        except NameError:
            return ABSENT

else:
    # Python 3.11's layout, which is final.
    _POINTER = ctypes.sizeof(ctypes.c_void_p)
    _DATA = object.__basicsize__ + _POINTER  # where a frame object points to its data
    _FIRST_SLOT = 8 + 8 // _POINTER  # in that: after eight pointers, an int and two bytes

    def _read(frame: FrameType, name: str) -> Any:
        code = frame.f_code
        # Indexing follows the pointer and takes the value in one step, so the function cannot end in between.
        slots = ctypes.POINTER(ctypes.py_object).from_address(id(frame) + _DATA)
        try:
            value = slots[_FIRST_SLOT + _names(code).index(name)]
            return value.cell_contents if name in code.co_cellvars + code.co_freevars else value
        except ValueError:  # not bound
            return ABSENT
