"""Free memory, caches that can be given back, and the variables that hold the rest."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpucells.cuda.memory import cupy_pool
from gpucells.model.devices import gpu_label
from gpucells.model.objects import Inspector, Kind
from gpucells.model.snapshots import Holding
from gpucells.patching import table
from gpucells.patching.patches import loaded
from gpucells.tensors import buffers, proxies

_ASKED = re.compile(r"(?:Tried to allocate|Out of memory allocating) ([\d.,]+) (bytes|KiB|MiB|GiB)")
_WHERE = re.compile(r"\bGPU (\d+) has a total capacity")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}

# A device, a start, an end, and the variable that leads to it. Memory in a worker has no address here, and
# is given a negative one.
Block = tuple[str, int, int, str]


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


def holdings(variables: Iterable[tuple[str, Any]], inspector: Inspector) -> list[Holding]:
    """Largest first. Memory that several variables share goes to the first that holds all of it."""
    return apportion([(*block, name) for name, value in variables for block in blocks_of(value, inspector)])


def blocks_of(value: object, inspector: Inspector) -> list[tuple[str, int, int]]:
    """The device, start and end of each piece of GPU memory that can be reached from a value."""
    if inspector.kind(value) is Kind.INERT:
        return []
    blocks = []
    for buffer in buffers.in_region(inspector.survey(value).everything):
        if remote := proxies.remote_of(buffer):
            if place := remote.source.place:
                start = -id(remote) << 48
                blocks.append((place, start, start + remote.nbytes))
        elif (index := buffers.gpu_of(buffer)) is not None:
            _, start, size = buffers.memory_of(buffer) or (None, 0, 0)
            if size:
                blocks.append((gpu_label(index), start, start + size))
    return blocks


def without_overlaps(blocks: Iterable[Block]) -> Iterator[tuple[str, int, int, str]]:
    """The device, start, size and name of each block, by address. The size is only of what is new."""
    counted_to = "", 0
    # A view that another library made has an address of its own, inside its owner's block.
    for device, start, end, name in sorted(blocks, key=lambda block: (block[0], block[1], -block[2])):
        is_new = (device, end) > counted_to
        yield device, start, end - max((device, start), counted_to)[1] if is_new else 0, name
        counted_to = max(counted_to, (device, end))


def apportion(blocks: Iterable[Block], most: int | None = None) -> list[Holding]:
    sizes: Counter[tuple[str, str]] = Counter()
    aliases: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    owner = ""
    for device, _, size, name in without_overlaps(blocks):
        if size:
            sizes[name, device] += size
            owner = name
        elif name != owner:
            aliases[owner, device][name] = None
    return [
        Holding(name, device, size, tuple(aliases[name, device]))
        for (name, device), size in sizes.most_common(most)
    ]
