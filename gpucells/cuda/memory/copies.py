"""Copy tensors and arrays between devices, and keep read-only copies until they are stale."""

from __future__ import annotations

import contextlib
import weakref
from dataclasses import dataclass, field
from typing import Any

from gpucells.cuda.context import Cuda
from gpucells.model import forks
from gpucells.model.claims import Claims
from gpucells.model.objects import Region
from gpucells.patching.patches import loaded
from gpucells.tensors import buffers


def nbytes(buffer: Any) -> int:
    if buffers.is_tensor(buffer) and buffer.layout is not loaded("torch").strided:
        return nbytes(buffer._values() if buffer.is_sparse else buffer.values())
    return int(buffer.nbytes)


def route(source: int | None, target: int | None) -> str:
    if source is None or target is None:
        return "host"
    if source == target:
        return "device"
    return "peer" if loaded("torch").cuda.can_device_access_peer(source, target) else "host"


def copy_to(cuda: Cuda, buffer: Any, target: int | None, held: list[Any]) -> Any:
    """Queue a copy on this thread's stream. What goes into `held` must be kept until that has run."""
    if not buffers.is_tensor(buffer):
        with loaded("cupy").cuda.Device(target):
            return buffer.copy(order="A")
    torch, source = loaded("torch"), buffers.gpu_of(buffer)
    # A copy that is made under inference mode could not be used outside it.
    with torch.inference_mode(False), torch.no_grad(), cuda.copying_from(source, target):
        data = buffer.detach()
        # Host memory that is not ours could be changed by a later cell before a queued copy has read it.
        may_queue = source is not None and target is not None
        if source is None and target is not None and data.layout is torch.strided and not data.is_pinned():
            with contextlib.suppress(RuntimeError):  # pinned memory is scarcer than the rest
                data = torch.empty_like(data, device="cpu", pin_memory=True).copy_(data)
                held.append(data)
                may_queue = True
        made = data.to("cpu" if target is None else target, copy=True, non_blocking=may_queue)
        if isinstance(buffer, torch.nn.Parameter):
            made = torch.nn.Parameter(made, buffer.requires_grad)
        vars(made).update(vars(buffer))
        return made.requires_grad_(buffer.requires_grad)


def _state(buffer: Any) -> tuple[object, ...]:
    memory = buffers.memory_of(buffer)
    return buffers.version(buffer), memory and memory[1:], buffer.shape, getattr(buffer, "requires_grad", 0)


class _Use:
    """Exists for as long as one task holds a replica."""


@dataclass(slots=True)
class _Replica:
    source: weakref.ref[Any]
    copy: Any
    states: tuple[object, object]
    regions: tuple[Region, Region]  # of the source, hollow, and of the copy
    ready: Any  # the fence after which the copy can be read
    uses: weakref.WeakSet[_Use] = field(default_factory=weakref.WeakSet)

    def lend(self, held: list[Any]) -> Any:
        held.append(use := _Use())
        self.uses.add(use)
        return self.copy


class Replicas:
    """Copies of inputs that are only read. One goes when its source is freed or either of the two changes."""

    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._lock = forks.lock()
        self._all: dict[tuple[int, int | None], _Replica] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def get(self, buffer: Any, target: int | None, held: list[Any]) -> tuple[Any, bool]:
        """The copy, ready for this thread's stream, and whether it had to be made."""
        key, table = (id(buffer), target), self._all
        with self._lock:
            replica = table.get(key)
            if (
                replica
                and replica.source() is buffer
                and replica.states == (_state(buffer), _state(replica.copy))
            ):
                if replica.ready:
                    self._cuda.queue_behind(replica.ready)
                return replica.lend(held), False
            table.pop(key, None)
            del replica  # its memory may be needed for the new one
            made = copy_to(self._cuda, buffer, target, held)
            replica = _Replica(
                weakref.ref(buffer, lambda _: table.pop(key, None)),
                made,
                (_state(buffer), _state(made)),
                (buffers.region_of(buffer).ids_only(), buffers.region_of(made)),
                self._cuda.fence(),
            )
            replica.lend(held)
            table[key] = replica
            return made, True

    def drop_changed(self, claims: Claims) -> None:
        """Version counters miss CuPy and `.data`, so what a cell is about to change is dropped as well."""
        if claims.any_name:
            self.clear()
        for region in (touch.region for touch in claims.changes) if self._all else ():
            for key, replica in self._all.copy().items():
                if any(map(region.overlaps, replica.regions)):
                    self._all.pop(key, None)

    def _idle_on(self, index: int) -> dict[tuple[int, int | None], int]:
        found = self._all.copy().items()
        return {key: nbytes(each.copy) for key, each in found if key[1] == index and not each.uses}

    def idle_bytes(self, index: int) -> int:
        """Of those that no task is using."""
        return sum(self._idle_on(index).values())

    def drop_idle(self, index: int) -> int:
        idle = self._idle_on(index)
        for key in idle:
            self._all.pop(key, None)
        return sum(idle.values())

    def clear(self) -> None:
        self._all.clear()
