"""The scratch memory that torch keeps for cuBLAS: up to 32 MiB for each pair of a thread and a stream."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Iterable

from gpucells.cuda import native
from gpucells.patching import table

_PARTS = re.compile(r":(\d+):(\d+)")
_CLEAR_STREAM = table.STREAM_WORKSPACES.needs["<libtorch>"]


def sizes(index: int) -> frozenset[int]:
    """Of cuBLAS's and cuBLASLt's. torch is not asked, because it would then ignore a later setting."""
    default = ":4096:8" if sys.modules["torch"].cuda.get_device_capability(index)[0] >= 9 else ":4096:2:16:8"
    parts = _PARTS.findall(os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")) or _PARTS.findall(default)
    light = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    kibibytes = (
        sum(int(size) * int(count) for size, count in parts),
        int(light) if light.isdecimal() else 1024,
    )
    return frozenset(each << 10 for each in kibibytes)


def are_released_by_stream() -> bool:
    return table.STREAM_WORKSPACES.holds(libtorch=native.library())


def release(streams: Iterable[int]) -> None:
    """Of streams that are not in use and on which no graph was captured, if this torch can."""
    for stream in streams if are_released_by_stream() else ():
        native.function(_CLEAR_STREAM, None)(ctypes.c_void_p(stream))


def release_all() -> None:
    """Only while no cell runs and no CUDA graph lives, which has its workspace's address built in."""
    if table.ALL_WORKSPACES.holds():
        sys.modules["torch"]._C._cuda_clearCublasWorkspaces()
