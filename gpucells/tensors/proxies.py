"""Tensors whose memory is still in a worker.

Such a tensor has its true shape, type and device, over a few bytes of its own. A cell that is seen to
need it has it filled in first. Any other use fills it in too, through `__torch_function__`, or through
`__torch_dispatch__` for the calls that skip that, such as `torch.tensor`. The object stays the same.
"""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from gpucells.model import forks
from gpucells.model.objects import Region
from gpucells.tensors import autograd, blocks, buffers
from gpucells.tensors.blocks import Block, Extent

_STUB_BYTES = 16  # one element of any type
_SEVERED = (
    "This tensor has come from another process, and its autograd graph has not. Compute it in the cell that "
    "calls `backward`, use `--backend thread`, or `.detach()` it."
)
NEED_NO_VALUES = frozenset(
    """shape dtype device ndim nbytes itemsize layout requires_grad grad_fn is_leaf is_cuda is_cpu is_sparse
    _version size dim numel element_size get_device is_floating_point is_inference __len__ __hash__""".split()
)


class Layout(NamedTuple):
    dtype: Any
    offset: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def over(self, storage: Any) -> Any:
        empty = importlib.import_module("torch").empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


class Source(Protocol):
    @property
    def places(self) -> set[str]:
        """The devices of the workers that have it."""

    @property
    def place(self) -> str | None:
        """The GPU that has it."""

    def bring(self, remote: RemoteMemory) -> Block: ...

    def arrived(self, remote: RemoteMemory, tensors: list[Any]) -> None: ...


@dataclass(slots=True)
class _Promise:
    tensor: weakref.ref[Any]
    cls: type
    remote: RemoteMemory
    offset: int
    nbytes: int
    layout: Layout
    graph: str | None = None  # the name of the node that it had in the worker
    gradient_of: weakref.ref[Any] | None = None


_promises: dict[int, _Promise] = {}  # by the tensor's id


class RemoteMemory:
    """One block in a worker. It lives as long as some tensor waits for it."""

    def __init__(self, source: Source, nbytes: int, gpu: int | None) -> None:
        self.source = source
        self.nbytes = nbytes
        self.gpu = gpu
        self.arrived: Block | None = None
        # Shared by its tensors, so that they count as aliases. All ones is NaN, should anything read it.
        self.stub = blocks.clone(blocks.around(b"\xff" * _STUB_BYTES), gpu, for_torch=True)
        self.lock = forks.rlock()
        self._tensors: set[int] = set()

    @property
    def block(self) -> Block:
        return Block(0, self.nbytes, self.gpu, remote=self)

    def promise(self, tensor: Any, extent: Extent, layout: Layout) -> None:
        key = id(tensor)
        cls: type = type(tensor)
        stub = layout._replace(offset=0, strides=(0,) * len(layout.shape))
        _become(tensor, _proxy_class(cls), stub.over(self.stub.storage(0, _STUB_BYTES)))
        reference = weakref.ref(tensor, lambda _, table=_promises: table.pop(key, None))  # type: ignore[misc]
        _promises[key] = _Promise(reference, cls, self, extent.offset, extent.nbytes, layout)
        self._tensors.add(key)

    def fetch(self, bring: Callable[[RemoteMemory], Block] | None = None) -> Block:
        with self.lock, blocks.plainly():
            block = self.arrived = self.arrived or (bring or self.source.bring)(self)
            filled = []
            for key in list(self._tensors):
                promise = _promises.get(key)
                if promise and promise.remote is self and (tensor := promise.tensor()) is not None:
                    release(tensor, promise.layout.over(block.storage(promise.offset, promise.nbytes)))
                    filled.append(tensor)
            self._tensors.clear()
        if filled:
            self.source.arrived(self, filled)
        return block


def release(tensor: Any, data: Any = None) -> None:
    """Make it an ordinary tensor again, over this data or else over its stub."""
    if (promise := _promises.pop(id(tensor), None)) is None:
        return
    with importlib.import_module("torch")._C._DisableTorchDispatch():
        if data is not None:
            tensor.data = data  # for the operator that may be half-way through using it
        former = _become(tensor, promise.cls, tensor.data)
    former.__class__ = _former_class(promise.cls)
    if former.requires_grad:  # that operator's graph ends at the former self
        former._backward_hooks = former.grad = None
        former.register_hook(tensor.backward)
    if data is not None:
        sever(tensor, promise.graph)
    owner = promise.gradient_of() if promise.gradient_of else None
    if owner is not None and owner.grad is former:
        owner.grad = tensor


def graph_of(tensor: Any) -> str | None:
    """The name of the last node of its autograd graph, wherever that is."""
    if promise := _promises.get(id(tensor)):
        return promise.graph
    return None if tensor.grad_fn is None else type(tensor.grad_fn).__name__


def sever(tensor: Any, graph: str | None) -> None:
    """Give it a node of this name that raises, so that gradients do not just go missing."""
    if promise := _promises.get(id(tensor)):
        promise.graph = graph
    elif graph and tensor.grad_fn is None:
        autograd.mark_severed(tensor, graph, _SEVERED)


def can_wait(tensor: Any) -> bool:
    """Not if a graph, a view or another's `grad` holds it, which would keep its old insides."""
    return bool(tensor.grad_fn is None and tensor._use_count() == 1)


def note_gradient(owner: Any, gradient: Any) -> None:
    if promise := _promises.get(id(gradient)):
        promise.gradient_of = weakref.ref(owner)


def _become(tensor: Any, cls: type, data: Any) -> Any:
    """Only a new tensor can gain or lose `__torch_dispatch__`, so trade insides with one, and return that."""
    torch = importlib.import_module("torch")
    other = torch.Tensor._make_subclass(cls, data, tensor.requires_grad)
    gradient, hooks = tensor.grad, tensor._backward_hooks
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = cls, type(tensor)
    tensor.grad = gradient
    if hooks is not None:
        tensor._backward_hooks = hooks
    return other


def promised(tensor: Any) -> tuple[type, Extent, Layout] | None:
    """What an absent tensor will be."""
    if (promise := _promises.get(id(tensor))) is None:
        return None
    return promise.cls, Extent(promise.remote.block, promise.offset, promise.nbytes, tensor), promise.layout


def remote_of(thing: object) -> RemoteMemory | None:
    return promise.remote if (promise := _promises.get(id(thing))) else None


def everything() -> set[RemoteMemory]:
    return {promise.remote for promise in _promises.copy().values()}


def any_remote() -> bool:
    return bool(_promises)


def in_region(region: Region) -> Iterator[RemoteMemory]:
    return filter(None, map(remote_of, buffers.in_region(region))) if _promises else iter(())


def among(arguments: object) -> Iterator[object]:
    if isinstance(arguments, list | tuple | dict):
        for each in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from among(each)
    else:
        yield arguments


def _fill_in(arguments: object) -> None:
    for remote in filter(None, map(remote_of, among(arguments))):
        remote.fetch()


def _dispatch(_: type, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    _fill_in((args, kwargs))
    with importlib.import_module("torch")._C._DisableTorchDispatch():
        return operator(*args, **(kwargs or {}))


@functools.cache
def _former_class(cls: type) -> type:
    """For the insides of a tensor that has arrived, which torch may still hold."""
    torch = importlib.import_module("torch")
    members = {
        "__torch_function__": torch._C._disabled_torch_function_impl,
        "__torch_dispatch__": classmethod(_dispatch),
    }
    former: type = type(cls)(cls.__name__, (cls,), {**members, "__slots__": ()})
    return former


@functools.cache
def _proxy_class(cls: type) -> type:
    def call(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(function, "__self__", function), "__name__", None) in NEED_NO_VALUES:
            with buffers.without_overrides():
                return function(*args, **(kwargs or {}))
        _fill_in((args, kwargs))
        if any(type(each) is absent for each in among((args, kwargs))):  # made behind torch's back
            raise RuntimeError("This tensor was made from one that was still in a worker. Make it again.")
        return function(*args, **(kwargs or {}))

    members = {"__torch_function__": classmethod(call), "__torch_dispatch__": classmethod(_dispatch)}
    absent: type = type(cls)(cls.__name__, (cls,), {**members, "__module__": cls.__module__, "__slots__": ()})
    return absent
