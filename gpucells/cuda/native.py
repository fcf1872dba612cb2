"""Functions of the CUDA runtime and of torch's C++ that Python is not given."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_HOST, _MANAGED = 1, 3  # of cudaMemoryType


@functools.cache
def library() -> ctypes.CDLL:
    """torch's, through which those that it has loaded are found too."""
    torch = sys.modules["torch"]
    # Only on Windows does a look-up skip the libraries that a library depends on.
    paths = [torch._C.__file__, *Path(torch.__path__[0], "lib").glob("cudart64_*.dll")]
    return ctypes.CDLL(str(paths[-1]))


@functools.cache
def function(name: str, result: Any = ctypes.c_int) -> Any:
    """None if torch has no such function."""
    with contextlib.suppress(AttributeError):
        found = library()[name]
        found.restype = result
        return found
    return None


def new_stream(priority: int, blocking: bool) -> int:
    """The handle of a new stream on the current device. A blocking one is ordered both ways with stream 0."""
    cuda, handle = sys.modules["torch"].cuda, ctypes.c_void_p()
    if (priority or not blocking) and (create := function("cudaStreamCreateWithPriority")):
        cuda.check_error(create(ctypes.byref(handle), int(not blocking), priority))
    else:
        cuda.check_error(int(cuda.cudart().cudaStreamCreate(ctypes.addressof(handle))))
    return handle.value or 0


def is_capturing(stream: int) -> bool:
    status, ask = ctypes.c_int(), function("cudaStreamIsCapturing")
    return not ask or bool(ask(ctypes.c_void_p(stream), ctypes.byref(status)) or status.value)


def host_and_gpu_share(address: int) -> bool:
    """Whether this is pinned or managed memory, which the host can touch while the GPU has yet to."""
    attributes = (ctypes.c_int * 64)()  # a cudaPointerAttributes, which begins with the type
    ask = function("cudaPointerGetAttributes")
    return not ask or bool(ask(attributes, ctypes.c_void_p(address))) or attributes[0] in (_HOST, _MANAGED)


@contextlib.contextmanager
def ignoring_captures() -> Iterator[None]:
    """Otherwise a query on this thread fails while another captures a CUDA graph, and spoils that graph."""
    exchange, mode = function("cudaThreadExchangeStreamCaptureMode") or bool, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))
