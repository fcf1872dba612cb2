"""The scratch memory that torch keeps for cuBLAS: up to 32 MiB for each pair of a thread and a stream."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable

from gpucells.adapters import native

# The C++ names of functions in `at::cuda`.
_SIZES = "_ZN2at4cuda22getChosenWorkspaceSizeEv", "_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv"
_CLEAR_STREAM = "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st"  # torch 2.11 lacks it


def sizes() -> frozenset[int]:
    """Of cuBLAS's and cuBLASLt's, on the current device."""
    getters = (native.function(name, ctypes.c_size_t) for name in _SIZES)
    return frozenset(getter() for getter in getters if getter)


def are_released_by_stream() -> bool:
    return native.function(_CLEAR_STREAM, None) is not None


def release(streams: Iterable[int]) -> None:
    """Of streams that are not in use and on which no graph was captured, if this torch can."""
    for stream in streams if are_released_by_stream() else ():
        native.function(_CLEAR_STREAM, None)(ctypes.c_void_p(stream))


def release_all() -> None:
    """Only while no cell runs and no CUDA graph lives, which has its workspace's address built in."""
    getattr(sys.modules["torch"]._C, "_cuda_clearCublasWorkspaces", bool)()
