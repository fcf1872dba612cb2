"""Raw host and device memory, as it crosses between processes. Every copy here has ended when it returns."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from gpucells.model.units import MIB
from gpucells.tensors import buffers

LARGE = MIB  # a block of this size stays where it is made, and a copy of it is kept for reuse


class Elsewhere(Protocol):
    """Memory that another process holds."""

    arrived: Block | None

    def fetch(self) -> Block: ...


@dataclass(eq=False, slots=True)
class Block:
    address: int
    nbytes: int
    gpu: int | None
    owners: list[Any] = field(default_factory=list)  # they keep the memory alive
    storages: dict[tuple[int, int], Any] = field(default_factory=dict)  # torch's, by address and size
    arrays: bool = False  # numpy or CuPy looks into it
    remote: Elsewhere | None = None  # if set, there is no memory here

    @classmethod
    def of_storage(cls, storage: Any) -> Block:
        span = storage.data_ptr(), storage.nbytes()
        gpu = storage.device.index if storage.device.type == "cuda" else None
        return cls(*span, gpu, [storage], {span: storage})

    @classmethod
    def behind(cls, buffer: Any) -> Block:
        if buffers.is_tensor(buffer):
            return cls.of_storage(buffer.untyped_storage())
        _, address, nbytes = buffers.memory_of(buffer) or (None, 0, 0)
        while isinstance(buffer.base, type(buffer)):
            buffer = buffer.base
        return cls(address, nbytes, buffers.gpu_of(buffer), [buffer], arrays=True)

    @property
    def end(self) -> int:
        return self.address + self.nbytes

    @property
    def intact(self) -> bool:
        """`resize_` moves a storage, and frees the memory that this block points to."""
        return all(storage.data_ptr() == address for (address, _), storage in self.storages.items())

    @property
    def for_torch(self) -> bool:
        return bool(self.storages) or self.gpu is not None

    def absorb(self, other: Block) -> None:
        """`other` starts inside this block, or is empty, and then its address means nothing."""
        if other.nbytes:
            self.nbytes = max(self.end, other.end) - self.address
        self.owners += other.owners
        self.storages |= other.storages
        self.arrays |= other.arrays

    def storage(self, offset: int, nbytes: int) -> Any:
        span = self.address + offset, nbytes
        if span not in self.storages:
            torch = importlib.import_module("torch")
            with plainly():
                if not nbytes:
                    made = torch.empty(0, dtype=torch.uint8, device=device(self.gpu))
                    return made.untyped_storage()
                if self.gpu is None:
                    made = torch.frombuffer(self.view(offset, nbytes), dtype=torch.uint8)
                else:
                    made = torch.as_tensor(_DeviceMemory(*span, self.owners), device=device(self.gpu))
            self.storages[span] = made.untyped_storage()
        return self.storages[span]

    def view(self, offset: int = 0, nbytes: int | None = None) -> memoryview:
        """Of host memory. It keeps the memory alive."""
        size = self.nbytes if nbytes is None else nbytes
        if not size:
            return memoryview(bytearray())
        memory = (ctypes.c_ubyte * size).from_address(self.address + offset)
        vars(memory)["owners"] = self.owners
        return memoryview(memory).cast("B")


@dataclass(eq=False, slots=True)
class Extent:
    """The part of a block that one tensor or array looks into."""

    block: Block
    offset: int
    nbytes: int
    tensor: Any = None


class _DeviceMemory:
    def __init__(self, address: int, nbytes: int, owners: list[Any]) -> None:
        self.owners = owners
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Make and touch tensors outside whichever modes the user has on."""
    torch = importlib.import_module("torch")
    with buffers.without_overrides(), torch.inference_mode(False), torch.no_grad():
        yield


def device(gpu: int | None) -> str:
    return "cpu" if gpu is None else f"cuda:{gpu}"


def allocate(nbytes: int, gpu: int | None, for_torch: bool) -> Block:
    if gpu is None and not for_torch:
        return Block.behind(importlib.import_module("numpy").empty(nbytes, "u1"))
    torch = importlib.import_module("torch")
    with plainly():
        return Block.of_storage(torch.empty(nbytes, dtype=torch.uint8, device=device(gpu)).untyped_storage())


def around(data: Any) -> Block:
    """A block over an object that exposes writable host memory, or over `bytes`, only to be read."""
    if isinstance(data, bytes):
        return Block(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0, len(data), None, [data])
    address = ctypes.addressof(ctypes.c_char.from_buffer(data)) if len(data) else 0
    return Block(address, len(data), None, [data])


def copy(target: Block, source: Block) -> None:
    if not source.nbytes:
        return
    if target.gpu is None and source.gpu is None:
        ctypes.memmove(target.address, source.address, source.nbytes)
        return
    torch = importlib.import_module("torch")
    with plainly():
        into, data = (
            torch.empty(0, dtype=torch.uint8, device=device(each.gpu)).set_(each.storage(0, source.nbytes))
            for each in (target, source)
        )
        into.copy_(data)
        if target.gpu is not None:
            torch.cuda.current_stream(target.gpu).synchronize()


def clone(source: Block, gpu: int | None, for_torch: bool) -> Block:
    made = allocate(source.nbytes, gpu, for_torch)
    copy(made, source)
    return made
