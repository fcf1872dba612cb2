"""Free memory, caches that can be given back, and errors that say there is none."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable

from gpucells.cuda.memory import cupy_pool
from gpucells.patching import table
from gpucells.patching.patches import loaded

_ASKED = re.compile(r"(?:Tried to allocate|Out of memory allocating) ([\d.,]+) (bytes|KiB|MiB|GiB)")
_WHERE = re.compile(r"\bGPU (\d+) has a total capacity")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def free_bytes(index: int) -> int | None:
    """None if the driver will not say, or if asking would make a context on that device."""
    torch = loaded("torch")
    with contextlib.suppress(RuntimeError):
        if not table.CONTEXTS.holds() or torch._C._cuda_hasPrimaryContext(index):
            return int(torch.cuda.mem_get_info(index)[0])
    return None


def outside_the_pools(index: int) -> int:
    """What is in use, but not by this process's torch or CuPy."""
    cuda = loaded("torch").cuda
    free, total = cuda.mem_get_info(index)
    pooled = cuda.memory_reserved(index) + sum(cupy_pool.figures(index) or ())
    return max(0, int(total - free - pooled))


def when_torch_runs_out(method: Callable[[int], object]) -> None:
    """Call a method with the device's index, too late for that allocation. torch never lets go of it."""
    reference = weakref.WeakMethod(method)

    def observer(index: int, *_: object) -> None:
        if listener := reference():
            listener(index)

    if table.OUT_OF_MEMORY.holds():
        with contextlib.suppress(RuntimeError):
            loaded("torch")._C._cuda_attach_out_of_memory_observer(observer)


def give_back_caches(index: int) -> None:
    """Freeing waits for the whole device, so this is only for when room is short."""
    cupy_pool.release(index)
    with contextlib.suppress(RuntimeError):
        loaded("torch").cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    if type(error).__name__ == "OutOfMemoryError":
        return True
    # On a MIG slice, torch can fail while it words the error.
    signs = ("CUDA out of memory", "CUDA error: out of memory", "_ALLOC_FAILED", "NVML_SUCCESS == r")
    text = " ".join(part for part in error.args if isinstance(part, str))
    return isinstance(error, RuntimeError) and any(sign in text for sign in signs)


def asked_for(message: str) -> int:
    """The size of the allocation that failed, or 0 if the message does not give it."""
    found = _ASKED.search(message)
    return int(float(found[1].replace(",", "")) * _UNITS[found[2]]) if found else 0


def failed_on(message: str) -> int | None:
    """The index of the device that ran out, if the message gives it."""
    found = _WHERE.search(message)
    return int(found[1]) if found else None
