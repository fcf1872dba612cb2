"""The memory behind tensors and arrays. Aliases across libraries are found by address."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

from gpucells.model import other_threads
from gpucells.model.objects import Buffer, Region
from gpucells.patching.patches import loaded


def is_tensor(thing: object) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor is not None and issubclass(type(thing), tensor)


def is_stream_or_event(cls: type) -> bool:
    torch = sys.modules.get("torch")
    return any(issubclass(cls, getattr(torch, name, ())) for name in ("Stream", "Event"))


def is_array(thing: object, library: str) -> bool:
    array = getattr(sys.modules.get(library), "ndarray", None)
    return array is not None and issubclass(type(thing), array)


def gpu_of(thing: Any) -> int | None:
    """The index of the device that holds a buffer. None for the host, and for anything else."""
    if is_tensor(thing):
        with without_overrides():
            return int(thing.get_device()) if thing.is_cuda else None
    return int(thing.device.id) if is_array(thing, "cupy") else None


def version(buffer: Any) -> int | None:
    """torch's count of changes in place. Other buffers have none."""
    return int(buffer._version) if is_tensor(buffer) and not buffer.is_inference() else None


def in_region(region: Region) -> Iterator[Any]:
    """Its tensors and CuPy arrays. Of collections too large to walk, those that are items of them."""
    for thing in list(region.objects.values()):
        for each in thing if region.unwalked and type(thing) is list else (thing,):
            if is_tensor(each) or is_array(each, "cupy"):
                yield each


def region_of(buffer: object) -> Region:
    region = Region.of(buffer)
    region.types.add(Buffer)
    if (memory := memory_of(buffer)) and memory[2]:
        region.spans.append((memory[1], memory[1] + memory[2]))
    return region


def without_overrides() -> contextlib.AbstractContextManager[object]:
    """Keep tensor subclasses and modes from running code while we look."""
    torch = loaded("torch")
    guard = getattr(torch._C, "DisableTorchFunction", None) if torch else None
    return guard() if guard else contextlib.nullcontext()


def memory_of(thing: Any) -> tuple[object, int, int] | None:
    """Return what owns a buffer's memory, its address and its size, or None if it has no single block."""
    try:
        if is_tensor(thing):
            with without_overrides():  # looking must not bring back what is elsewhere
                storage = other_threads.call(sys.modules["torch"].Tensor.untyped_storage, thing)
            size = storage.nbytes()  # none while it is spilled, when asking for its address is an error
            return storage, storage.data_ptr() if size else 0, size
        if is_array(thing, "cupy"):
            block = thing.data.mem
            return block, block.ptr, block.size or thing.data.ptr - block.ptr + thing.nbytes
        if not is_array(thing, "numpy"):
            thing = loaded("numpy").frombuffer(thing, "u1")
            return None, thing.ctypes.data, thing.nbytes  # holding the view would forbid resizing
        reach = [(length - 1) * stride for length, stride in zip(thing.shape, thing.strides, strict=True)]
        start = thing.__array_interface__["data"][0] + sum(step for step in reach if step < 0)
        return None, start, sum(map(abs, reach)) + thing.itemsize if thing.size else 0
    except (RuntimeError, NotImplementedError, AttributeError, ValueError, BufferError):
        return None  # sparse, uninitialised or wrapper tensors; other buffers without numpy


def mapped_file(thing: Any) -> str | None:
    """The file behind a memory map, or behind a view of one."""
    while is_array(thing, "numpy"):
        if (file := getattr(thing, "__dict__", {}).get("filename")) is not None:
            return os.path.realpath(str(file))
        thing = thing.base
    return None


def held_by_tensor(tensor: Any) -> list[object]:
    """Other objects that it leads to, apart from its gradient and its autograd graph."""
    found = list(vars(tensor).values())
    if tensor.layout is sys.modules["torch"].sparse_coo:
        found += [tensor._indices(), tensor._values()]
    return found + list(dict.values(tensor._backward_hooks or {}))


def held_by_array(thing: Any) -> list[object]:
    """The same for any other buffer."""
    if is_array(thing, "numpy") and thing.dtype.kind == "O":
        return other_threads.call(list, loaded("numpy").asarray(thing).flat)
    return [thing.obj] if isinstance(thing, memoryview) else []


def leaves(root: Any) -> Iterator[object]:
    """The tensors whose gradients a backward pass from this node would change."""
    seen, pending = {root}, [root]
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            yield node.variable
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
