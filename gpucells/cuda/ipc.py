"""Device memory that another process on the same GPU maps, through CUDA IPC.

torch's own sharing counts references in files that a killed process leaves behind. Here the owner just
keeps the memory alive until it is told that the other side has finished with it.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import weakref
from collections.abc import Iterator

from gpucells.cuda.green import call, driver
from gpucells.model import forks
from gpucells.tensors.blocks import Block

_HANDLE_BYTES = 64
_lock = forks.lock()
_contexts: dict[int, object] = {}
_open: weakref.WeakValueDictionary[bytes, _Mapping] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def _in_context(gpu: int) -> Iterator[None]:
    """The driver needs a current context, which a thread has only once it has used the device."""
    importlib.import_module("torch").cuda.init()
    (device,) = call("cuDeviceGet", gpu)
    if gpu not in _contexts:
        (_contexts[gpu],) = call("cuDevicePrimaryCtxRetain", device)
    call("cuCtxPushCurrent", _contexts[gpu])
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def export(block: Block) -> tuple[bytes, int] | None:
    """The handle of its allocation, and its offset there. None where IPC is not to be had."""
    assert block.gpu is not None
    try:
        with _in_context(block.gpu):
            base, _ = call("cuMemGetAddressRange", block.address)
            (handle,) = call("cuIpcGetMemHandle", base)
    except (ImportError, AttributeError, RuntimeError):  # as for expandable segments and managed memory
        return None
    return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), block.address - int(base)


class _Mapping:
    def __init__(self, raw: bytes, gpu: int) -> None:
        handle = driver().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), raw, _HANDLE_BYTES)
        flags = int(driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        with _in_context(gpu):
            self.address = int(call("cuIpcOpenMemHandle", handle, flags)[0])
        weakref.finalize(self, _close, self.address, gpu).atexit = False


def _close(address: int, gpu: int) -> None:
    with contextlib.suppress(RuntimeError), _in_context(gpu):  # a sticky error
        call("cuIpcCloseMemHandle", address)


def attach(handle: bytes, offset: int, nbytes: int, gpu: int) -> Block:
    """It stays mapped for as long as anything looks into it."""
    with _lock:
        mapping = _open[handle] = _open.get(handle) or _Mapping(handle, gpu)
    return Block(mapping.address + offset, nbytes, gpu, [mapping])
