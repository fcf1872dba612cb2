"""How much memory each GPU can still give, and making room on it."""

from __future__ import annotations

from collections.abc import Iterable

from gpucells.adapters import memory
from gpucells.adapters.copies import Replicas
from gpucells.adapters.cuda import Cuda
from gpucells.adapters.inventory import Inventory
from gpucells.adapters.meters import Meters
from gpucells.model.devices import gpu_index
from gpucells.model.patches import Patches
from gpucells.runtime.task import Task
from gpucells.scheduler.messages import Measured


class Budget:
    def __init__(self, cuda: Cuda, inventory: Inventory, patches: Patches) -> None:
        self.meters = Meters(patches)
        self.replicas = Replicas(cuda)
        self.devices: set[str] = set()  # those that memory has been asked of
        self._cuda = cuda
        self._inventory = inventory
        patches.on_undo(self.replicas.clear)

    def measure(self, tasks: Iterable[Task]) -> Measured:
        self.meters.sample()
        spent = {task.number: task.body.meter.current for task in tasks if task.body and task.body.meter}
        return Measured({device: self._available(device) for device in self.devices}, spent)

    def _available(self, device: str) -> int:
        index = gpu_index(device)
        if index is not None and (free := memory.free_bytes(index)) is not None:
            return free + self.meters.idle_cache[index] + self._out_of_torchs_reach(index)
        for each in self._inventory.devices():
            if each.uuid == device if index is None else each.index == index:
                return (each.total_bytes or 0) - (each.used_bytes or 0)
        return 0

    def _out_of_torchs_reach(self, index: int) -> int:
        """What could be given back, but not by torch, which frees its own cache before it gives up."""
        return memory.cupy_cache(index) + self.replicas.bytes_on(index)

    def make_room(self, index: int, needed: int = 0) -> bool:
        """Give back caches if this much is not free, or they hold more than is. Return whether it did."""
        spare = self._out_of_torchs_reach(index)
        if not spare and not (needed and self.meters.idle_cache[index]):
            return False
        free = memory.free_bytes(index)
        if free is None or (free >= needed and free + self.meters.idle_cache[index] >= spare):
            return False
        memory.give_back_caches(index)
        if (memory.free_bytes(index) or 0) < max(needed, self.replicas.bytes_on(index)):
            self.give_back(index)
        return True

    def give_back(self, index: int) -> None:
        self.replicas.clear(index)
        memory.give_back_caches(index)

    def before_cupy_grows(self, index: int, size: int) -> None:
        """CuPy cannot free torch's cache, and would fail beside it."""
        if (free := memory.free_bytes(index)) is not None and free < size:
            self.give_back(index)
