"""How much memory each GPU can still give, and making room on it."""

from __future__ import annotations

from collections.abc import Collection

from gpucells.cuda import side_streams
from gpucells.cuda.context import Cuda
from gpucells.cuda.devices.inventory import Inventory
from gpucells.cuda.memory import cupy_pool, readings, workspaces
from gpucells.cuda.memory.copies import Replicas
from gpucells.cuda.memory.meters import Meter, Meters
from gpucells.cuda.streams import Stream
from gpucells.model.context import current_task
from gpucells.model.devices import gpu_index, gpu_label
from gpucells.patching.patches import Patches
from gpucells.scheduler.messages import Measured, Slot

_TOLERATED_CACHE = 0.1  # of the free memory: how much CuPy may keep between tasks


class Budget:
    def __init__(self, cuda: Cuda, inventory: Inventory, patches: Patches) -> None:
        self.meters = Meters(patches, cuda.streams.has)
        self.replicas = Replicas(cuda)
        self.devices: set[str] = set()  # those that memory has been asked of
        self.cupy_guard = cupy_pool.Guard(patches, self.give_back)
        self.cupy_devices: set[int] = set()  # those on which tasks have used it
        self.workspaces_left = False  # cuBLAS may have some on streams
        self._cuda = cuda
        self._inventory = inventory
        self._listening = False
        self._dropped = 0, 0  # the task whose failure last cost replicas, and their size
        patches.on_undo(self._abandon_streams)
        patches.on_undo(self.replicas.clear)

    def measure(self, meters: dict[int, Meter]) -> Measured:
        self.meters.sample()
        spent = {task: meter.current for task, meter in meters.items()}
        return Measured({device: self._available(device) for device in self.devices}, spent)

    def room(self, index: int) -> int:
        """What is free or can be given back, by a new sample."""
        self.meters.sample()
        return self._available(gpu_label(index))

    def _available(self, device: str) -> int:
        index = gpu_index(device)
        if index is not None and (free := readings.free_bytes(index)) is not None:
            return free + self.meters.idle_cache[index] + self._out_of_torchs_reach(index)
        for each in self._inventory.devices():
            if (each.uuid == device if index is None else each.index == index) and each.total_bytes:
                return each.total_bytes - (each.used_bytes or 0)
        return 0 if index is None else self._cuda.total_memory(index)

    def outside_the_kernel(self, device: str) -> int:
        if (index := gpu_index(device)) is not None:
            return readings.outside_the_pools(index)
        return next((each.used_bytes or 0 for each in self._inventory.devices() if each.uuid == device), 0)

    def after_running_tasks(self, device: str) -> int:
        """What would be free once the running tasks had given theirs back, by the latest sample."""
        return self._available(device) + self.meters.in_use(device)

    def with_enough_memory(self, slots: list[Slot]) -> list[Slot]:
        """The slots at which waiting can bring enough memory, or all if there is none such."""
        if len(slots) == 1 or not any(slot.memory for slot in slots):
            return slots
        self.meters.sample()
        found = [slot for slot in slots if slot.memory <= min(map(self.after_running_tasks, slot.devices))]
        return found or slots

    def _out_of_torchs_reach(self, index: int) -> int:
        """What could be given back, but not by torch, which frees its own cache before it gives up."""
        return cupy_pool.cached(index) + self.replicas.idle_bytes(index)

    def free_caches(self, index: int, needed: int = 0, promised: int = 0) -> bool:
        """Give back caches if room is short, and return whether it did.

        `needed` is what one task has reserved, and `promised` what all have reserved and not yet spent.
        """
        spare, idle = self._out_of_torchs_reach(index), self.meters.idle_cache[index]
        if not spare and not (needed and idle):
            return False
        free = readings.free_bytes(index)
        if free is None or (free >= needed and (not spare or free + idle >= max(spare, promised))):
            return False
        readings.give_back_caches(index)
        if (readings.free_bytes(index) or 0) < max(needed, promised, self.replicas.idle_bytes(index)):
            self.give_back(index)
        return True

    def free_caches_for_worker(self, index: int) -> bool:
        """A worker that runs out cannot free the kernel's caches, so they go if they are most of the room."""
        self.meters.sample()
        free = readings.free_bytes(index)
        if free is None or free >= self.meters.idle_cache[index] + self._out_of_torchs_reach(index):
            return False
        self.give_back(index)
        return True

    def tidy(self, index: int) -> None:
        """While tasks run. One that works with CuPy would only fill its cache again, slowly."""
        if not self.meters.cupy_in_use:
            self.free_caches(index)

    def give_back(self, index: int) -> None:
        self.replicas.drop_idle(index)
        readings.give_back_caches(index)

    def guard_replicas(self) -> None:
        """From now on they go when torch runs out, so that they cannot fail the same cell twice."""
        if not self._listening:
            self._listening = True
            readings.when_torch_runs_out(self._ran_out)

    def _ran_out(self, index: int) -> None:
        if (size := self.replicas.drop_idle(index)) and (task := current_task()):
            self._dropped = task.number, size

    def dropped_for(self, task: int) -> int:
        """The size of the replicas that were in the way when it ran out of memory. It tells only once."""
        (number, size), self._dropped = self._dropped, (0, 0)
        return size if number == task else 0

    def trim_cupy(self, index: int, keep: Collection[Stream] = ()) -> bool:
        """Free what tasks have left in CuPy's caches if that is much, and return whether it did.

        torch cannot try again when it runs out, so this must come beforehand.
        """
        cached = cupy_pool.cached(index)
        if not cached or cached <= (readings.free_bytes(index) or 0) * _TOLERATED_CACHE:
            return False
        streams = (
            stream for stream in self._cuda.streams.of(index) if stream.cupy_stream and stream not in keep
        )
        cupy_pool.release(index, [stream.cupy_stream for stream in streams])
        return cupy_pool.cached(index) < cached

    def release_workspaces(self) -> None:
        """While no cell runs: those that tasks could not release themselves, and that of plain cells."""
        if self.workspaces_left and not self._cuda.lost:
            self.workspaces_left = False
            if workspaces.are_released_by_stream():
                streams = (
                    stream for index in range(self._cuda.count) for stream in self._cuda.streams.of(index)
                )
                workspaces.release(stream.torch_stream.cuda_stream for stream in streams)
                workspaces.release(side_streams.idle())
            elif not self._cuda.captures.any_graph_lives():
                workspaces.release_all()

    def _abandon_streams(self) -> None:
        """Nothing will use their caches again, or free them when room is short."""
        self.release_workspaces()
        for index in filter(self._cuda.streams.of, range(self._cuda.count)):
            readings.give_back_caches(index)

    def before_cupy_grows(self, index: int, size: int) -> None:
        """In a task, whichever pool it uses."""
        self.cupy_devices.add(index)
        if (free := readings.free_bytes(index)) is not None and free < size:
            self.give_back(index)
