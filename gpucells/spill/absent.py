"""Storages whose bytes are on the host.

Only the bytes move. The storage and its tensors stay, and with them views, gradients and version counters.
A cell that is seen to need one has it brought back first. Any other use of a tensor brings it back through
`__torch_function__`, and code that skips even that gets an error from torch when it asks for the address.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from gpucells.core.task import Task
from gpucells.model import forks
from gpucells.patching.patches import loaded
from gpucells.tensors import buffers, proxies
from gpucells.tensors.gradients import gradient_of

_NEED_NO_VALUES = proxies.NEED_NO_VALUES | {"__dir__", "stride", "storage_offset", "is_contiguous"}
_UNSEEN = (
    "gpucells moved `{0}` to the host to make room (GPUCells.spill), and could not see that this code "
    "uses it. Nothing is lost: use `{0}` in a cell to bring it back, and try again."
)


@dataclass(eq=False, slots=True)
class Moved:
    name: str  # of a variable that led to it
    host: Any  # a storage with its bytes
    stream: Any  # on which it is allocated again. On a task's, it would count as that task's memory
    users: list[weakref.ref[Any]]  # the tensors that are guarded for its sake
    task: Task  # that it made room for
    recall: Callable[[list[Any]], object]  # makes room for storages, and calls `move_in`


lock = forks.rlock()  # held while tensors are chosen and while bytes move. It is taken after the core's
_moved: weakref.WeakKeyDictionary[Any, Moved] = weakref.WeakKeyDictionary()  # by storage
_originals: dict[type, type] = {}  # by guarded class


def record_of(storage: Any) -> Moved | None:
    return _moved.get(storage)


def any_moved() -> bool:
    return bool(_moved)


def everything() -> list[Any]:
    with lock:
        return list(_moved)


def storage_of(tensor: Any) -> Any:
    memory = buffers.memory_of(tensor) if tensor.is_cuda else None
    return memory[0] if memory else None


def links(tensor: Any) -> Iterator[tuple[Any, bool]]:
    """The tensors that torch keeps on this one's behalf, and whether that is through its graph."""
    if tensor._base is not None:
        yield tensor._base, False
    if tensor.grad_fn is not None:
        yield from ((leaf, True) for leaf in buffers.leaves(tensor.grad_fn) if buffers.is_tensor(leaf))
    elif (gradient := gradient_of(tensor)) is not None:
        yield gradient, False


def needed_by(tensors: Iterable[Any]) -> list[Any]:
    """The GPU storages that a use of these may touch."""
    pending, seen, found = list(tensors), {}, {}
    with buffers.without_overrides():
        while pending:
            if id(tensor := pending.pop()) not in seen:
                seen[id(tensor)] = tensor
                pending += [other for other, _ in links(tensor)]
                if (storage := storage_of(tensor)) is not None:
                    found[id(storage)] = storage
    return list(found.values())


def away(storages: Iterable[Any]) -> list[Any]:
    """Those that are on the host, once a move that is under way has ended."""
    with lock:
        return [storage for storage in storages if storage in _moved]


def can_guard(tensor: Any) -> bool:
    """A subclass may keep addresses, or take its own way round `__torch_function__`."""
    torch = loaded("torch")
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or type(tensor) in _originals


def guard(tensor: Any) -> None:
    cls: type = type(tensor)
    if cls not in _originals:
        tensor.__class__ = _guarded_class(cls)


def settle(tensor: Any) -> None:
    """Give it its own class again, unless it still lacks something."""
    with lock:
        if (original := _originals.get(type(tensor))) and not away(needed_by([tensor])):
            tensor.__class__ = original


def copy_to_host(storage: Any, stream: Any) -> Any:
    torch = loaded("torch")
    with torch.cuda.device(stream.device_index), torch.cuda.stream(stream):
        return torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)


def move_out(storage: Any, moved: Moved) -> None:
    """Under the lock, with its users guarded and no GPU work queued on it."""
    _moved[storage] = moved
    storage.resize_(0)
    loaded("torch")._C._set_storage_data_ptr_access_error_msg(storage._cdata, _UNSEEN.format(moved.name))


def move_in(storage: Any) -> Moved | None:
    """None if another thread came first. If there is no room, it raises and changes nothing."""
    torch = loaded("torch")
    with lock:
        if (moved := _moved.get(storage)) is None:
            return None
        if not storage.nbytes():  # else Stop was pressed just after this
            with torch.cuda.device(moved.stream.device_index), torch.cuda.stream(moved.stream):
                filled = torch.UntypedStorage(moved.host.nbytes(), device=storage.device).copy_(moved.host)
                moved.stream.synchronize()
            storage._swap_data_ptr_(filled)  # which takes the error with it
        del _moved[storage]
        return moved


def settle_users(returned: Iterable[Moved]) -> None:
    users = {
        id(tensor): tensor for moved in returned for user in moved.users if (tensor := user()) is not None
    }
    for tensor in users.values():
        settle(tensor)


@functools.cache
def _guarded_class(cls: type) -> type:
    def call(_: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(getattr(function, "__self__", function), "__name__", None) not in _NEED_NO_VALUES:
            tensors = [each for each in proxies.among((args, kwargs)) if type(each) in _originals]
            storages = away(needed_by(tensors))
            if moved := next(filter(None, map(record_of, storages)), None):
                moved.recall(storages)
            for tensor in tensors:
                settle(tensor)
            if tensors:  # again, for the sake of other arguments' overrides
                return function(*args, **(kwargs or {}))
        with buffers.without_overrides():
            return function(*args, **(kwargs or {}))

    members = {"__torch_function__": classmethod(call), "__module__": cls.__module__, "__slots__": ()}
    guarded: type = type(cls)(cls.__name__, (cls,), members)
    _originals[guarded] = cls
    return guarded
