"""The ways in which a block's bytes get from one process to another."""

from __future__ import annotations

import contextlib
import importlib
import mmap
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from gpucells.cuda import ipc
from gpucells.tensors import blocks
from gpucells.tensors.blocks import Block


class Payload(Protocol):
    def source(self) -> Block:
        """The bytes, to be copied from."""

    def open(self, gpu: int | None, for_torch: bool) -> Block:
        """The bytes, in memory that the receiver may change and keep."""


# Packs a large block. The second result must be kept until the payload has been opened.
Carrier = Callable[[Block], tuple[Payload, object]]


class Copied:
    def source(self) -> Block:
        raise NotImplementedError

    def open(self, gpu: int | None, for_torch: bool) -> Block:
        return blocks.clone(self.source(), gpu, for_torch)


@dataclass(frozen=True, slots=True)
class Inline(Copied):
    data: bytes

    @classmethod
    def of(cls, block: Block) -> Inline:
        if block.gpu is not None:
            blocks.copy(staged := blocks.around(bytearray(block.nbytes)), block)
            block = staged
        return cls(bytes(block.view()))

    def source(self) -> Block:
        return blocks.around(self.data)


@dataclass(frozen=True, slots=True)
class Segment(Copied):
    """Shared memory with no name, so that nothing is left of it however its processes end."""

    path: str
    nbytes: int

    def source(self) -> Block:
        with open(self.path, "rb") as file:
            return blocks.around(mmap.mmap(file.fileno(), self.nbytes, access=mmap.ACCESS_COPY))

    def open(self, gpu: int | None, for_torch: bool) -> Block:
        if gpu is not None or not for_torch:
            return blocks.clone(self.source(), gpu, for_torch)
        # A private mapping: every process reads the same pages until it writes to one.
        storage = importlib.import_module("torch").UntypedStorage.from_file(self.path, False, self.nbytes)
        return Block.of_storage(storage)


@dataclass(frozen=True, slots=True)
class DeviceHandle(Copied):
    """The sender's own device memory."""

    handle: bytes
    offset: int
    nbytes: int
    gpu: int

    @classmethod
    def of(cls, block: Block) -> DeviceHandle | None:
        if block.gpu is None or not block.nbytes or (exported := ipc.export(block)) is None:
            return None
        return cls(*exported, block.nbytes, block.gpu)

    def source(self) -> Block:
        return ipc.attach(self.handle, self.offset, self.nbytes, self.gpu)


class _Descriptor:
    def __init__(self) -> None:
        self.number = os.memfd_create("gpucells")
        weakref.finalize(self, os.close, self.number)


def through_shared_memory(block: Block) -> tuple[Payload, object]:
    with contextlib.suppress(AttributeError, OSError):  # not Linux, or out of descriptors
        descriptor = _Descriptor()
        path = f"/proc/{os.getpid()}/fd/{descriptor.number}"
        os.stat(path)
        os.posix_fallocate(descriptor.number, 0, block.nbytes)  # an error now, and not SIGBUS later
        blocks.copy(blocks.around(mmap.mmap(descriptor.number, block.nbytes)), block)
        return Segment(path, block.nbytes), descriptor
    return Inline.of(block), None
