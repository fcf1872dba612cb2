"""Tensors and arrays taken apart into memory and layout, and put together again."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

from gpucells.patching.patches import loaded
from gpucells.tensors import blocks, buffers, proxies
from gpucells.tensors.blocks import Block, Extent
from gpucells.tensors.gradients import gradient_of
from gpucells.tensors.proxies import Layout, RemoteMemory


def is_plain_tensor(thing: Any) -> bool:
    """Whether one storage and a layout say all about its values."""
    if not buffers.is_tensor(thing):
        return False
    torch = loaded("torch")
    return proxies.remote_of(thing) is not None or (
        type(thing).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(thing)
        and thing.layout is torch.strided
        and (thing.is_cpu or thing.is_cuda)
        and not (thing.is_quantized or thing.is_nested or thing.is_conj() or thing.is_neg())
    )


def is_plain_array(thing: Any) -> bool:
    if buffers.is_array(thing, "numpy"):
        return type(thing).__reduce__ is loaded("numpy").ndarray.__reduce__ and not thing.dtype.hasobject
    return buffers.is_array(thing, "cupy")


def reduce_tensor(tensor: Any, live: bool = False) -> tuple[Any, ...]:
    cls = found[0] if (found := proxies.promised(tensor)) else type(tensor)
    if live:
        return _new_tensor, (cls,), live_state(tensor), None, None, set_live_state
    return _new_tensor, (cls,), tensor_state(tensor), None, None, set_tensor_state


def tensor_state(tensor: Any) -> tuple[Any, ...]:
    """A tensor in the middle of a graph travels without it."""
    if found := proxies.promised(tensor):
        _, extent, layout = found
    else:
        block = Block.behind(tensor)
        extent = Extent(block, 0, block.nbytes, tensor)
        layout = Layout(tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    leaf = tensor.grad_fn is None
    hooks = list((tensor._backward_hooks or {}).values()) if leaf else []
    return (
        extent,
        layout,
        leaf and tensor.requires_grad,
        gradient_of(tensor) if leaf else None,
        {**vars(tensor)},
        hooks,
    )


def live_state(tensor: Any) -> tuple[Any, ...]:
    """For another process, where a graph that stays behind must be missed loudly."""
    return tensor_state(tensor), proxies.graph_of(tensor)


def set_live_state(tensor: Any, state: tuple[Any, ...]) -> None:
    set_tensor_state(tensor, state[0])
    with buffers.without_overrides():
        proxies.sever(tensor, state[1])


def _new_tensor(cls: Any) -> Any:
    torch = importlib.import_module("torch")
    with blocks.plainly():
        return torch.Tensor._make_subclass(cls, torch.empty(0, device="cpu"))


def set_tensor_state(tensor: Any, state: tuple[Any, ...]) -> None:
    extent, layout, requires_grad, grad, attributes, hooks = state
    extent.tensor = tensor
    with blocks.plainly():
        if tensor.grad_fn is None:
            tensor.requires_grad, tensor.grad = tensor.requires_grad and requires_grad, None
        _point(tensor, extent, layout)
        if tensor.grad_fn is None:
            tensor.requires_grad, tensor.grad = requires_grad, grad
            proxies.note_gradient(tensor, grad)
        vars(tensor).clear()
        vars(tensor).update(attributes)
        for hook in hooks:
            if hook not in (tensor._backward_hooks or {}).values():
                tensor.register_hook(hook)


def _point(tensor: Any, extent: Extent, layout: Layout) -> None:
    proxies.release(tensor)
    block, remote = extent.block, extent.block.remote
    if isinstance(remote, RemoteMemory):
        with remote.lock:
            if remote.arrived is None and proxies.can_wait(tensor):
                return remote.promise(tensor, extent, layout)
            block = remote.fetch()
    storage = block.storage(extent.offset, extent.nbytes)
    present = Layout(tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
    if tensor.untyped_storage() is not storage or present != layout:
        tensor.data = layout.over(storage)
    return None


def reduce_array(array: Any) -> tuple[Any, ...]:
    block = Block.behind(array)
    extent = Extent(block, 0, block.nbytes)
    if block.gpu is not None:
        return _new_cupy, (extent, array.data.ptr - block.address, array.shape, array.dtype, array.strides)
    start = array.__array_interface__["data"][0] - block.address if block.nbytes else 0
    layout = start, array.shape, array.dtype, array.strides
    return _new_numpy, (extent, *layout, type(array), array.flags.writeable)


def array_state(array: Any) -> tuple[Any, ...]:
    """What can be assigned to in place."""
    return array.shape, array.dtype, getattr(array.flags, "writeable", True)


def set_array_state(array: Any, state: tuple[Any, ...]) -> None:
    shape, dtype, writeable = state
    with warnings.catch_warnings(action="ignore"):  # the task has had numpy's warning already
        if array.dtype != dtype:
            array.dtype = dtype
        if array.shape != shape:
            array.shape = shape
    if getattr(array.flags, "writeable", True) != writeable:
        array.flags.writeable = writeable


def _present(extent: Extent) -> Block:
    return extent.block.remote.fetch() if extent.block.remote else extent.block


def _new_numpy(
    extent: Extent, start: int, shape: Any, dtype: Any, strides: Any, cls: Any, writeable: bool
) -> Any:
    numpy = importlib.import_module("numpy")
    if not extent.nbytes:
        return numpy.empty(shape, dtype).view(cls)
    array = numpy.ndarray(shape, dtype, _present(extent).view(extent.offset, extent.nbytes), start, strides)
    array.flags.writeable = writeable
    return array if cls is numpy.ndarray else array.view(cls)


def _new_cupy(extent: Extent, start: int, shape: Any, dtype: Any, strides: Any) -> Any:
    block = _present(extent)
    if block.gpu is None:  # there is no GPU on this side
        return _new_numpy(
            extent, start, shape, dtype, strides, importlib.import_module("numpy").ndarray, True
        )
    cupy = importlib.import_module("cupy")
    with cupy.cuda.Device(block.gpu):
        if not extent.nbytes:
            return cupy.empty(shape, dtype)
        memory = cupy.cuda.UnownedMemory(
            block.address + extent.offset, extent.nbytes, block.owners, block.gpu
        )
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, start), strides)
