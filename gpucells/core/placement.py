"""From a task's options to the places where it could run. What can never be met is refused."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction

from gpucells.core.task import Task
from gpucells.cuda.context import Cuda
from gpucells.cuda.devices.inventory import Inventory
from gpucells.cuda.memory import allocator
from gpucells.model.devices import MOST_WORKERS, DeviceInfo, gpu_index, gpu_label, needs_worker
from gpucells.model.errors import BadRequest
from gpucells.model.snapshots import State
from gpucells.model.spec import ANY, CPU, PROCESS, RAY, THREAD, WORKER_BACKENDS, Resources, TaskSpec
from gpucells.model.units import MIB, size_text
from gpucells.scheduler.messages import Demand, Slot

_WORTH_RESERVING = 16 * MIB  # a smaller peak is not worth a measurement at every admission


class Placement:
    def __init__(self, cuda: Cuda, inventory: Inventory, of_backend: Callable[[TaskSpec], list[str]]) -> None:
        self._of_backend = of_backend
        self._cuda = cuda
        self._inventory = inventory
        self._peaks: dict[str, int] = {}  # by the task's identity

    def remember(self, task: Task) -> None:
        """The peak of one that has finished, for its next run."""
        usage = task.usage
        if usage.peak is not None and (usage.needed or task.state is State.DONE):
            peak = max(usage.peak, usage.needed)
            self._peaks[task.spec.identity] = peak if peak >= _WORTH_RESERVING else 0

    def forget(self, identity: str) -> None:
        self._peaks.pop(identity, None)

    def demand(self, spec: TaskSpec, default_gpu: int | None, why_foreground: str | None) -> Demand:
        wanted = spec.resources
        share = min(wanted.gpus, Fraction(1))
        if share and spec.backend in WORKER_BACKENDS:
            share = max(share, Fraction(1, MOST_WORKERS))
        if spec.backend == RAY:
            slots = [Slot((device,)) for device in self._of_backend(spec)]
            return Demand(share, tuple(slots), wanted.priority)
        if default_gpu is None or wanted.device == CPU:
            return Demand(share, (Slot((CPU,)),), wanted.priority)
        groups = self._within_reach(self._groups(spec, default_gpu), spec, why_foreground)
        if share and any(needs_worker(group[0]) for group in groups):
            share = max(share, Fraction(1, MOST_WORKERS))
        in_kernel = why_foreground or not (spec.backend == PROCESS or all(needs_worker(g[0]) for g in groups))
        if wanted.memory_limit and in_kernel and (backend := allocator.backend()) != "native":
            raise BadRequest(
                f"--mem-limit cannot be enforced in the kernel, because torch's allocator ({backend}) "
                "does not tell one task's memory from another's. Add `--backend process`, or restart the "
                "kernel with torch's own allocator."
            )
        slots = [self._slot(spec, group) for group in groups]
        fitting = tuple(
            slot for slot in slots if slot.memory <= min(map(self.total, slot.devices)) and slot.sms <= 1
        )
        if not fitting or (spec.scatter and len(fitting) < len(slots)):
            slot = next(slot for slot in slots if slot not in fitting)
            raise self._refusal(self._too_much(wanted, slot))
        return Demand(share, fitting, wanted.priority)

    def total(self, device: str) -> int:
        if (index := gpu_index(device)) is not None:
            return self._cuda.total_memory(index)
        return next((each.total_bytes or 0 for each in self._inventory.devices() if each.uuid == device), 0)

    def _groups(self, spec: TaskSpec, default_gpu: int) -> list[tuple[str, ...]]:
        wanted, count = spec.resources, self._cuda.count
        if wanted.mig:
            return [(_label(each),) for each in self._slices(wanted.mig)]
        if wanted.device == ANY or spec.scatter:
            firsts = [
                gpu_label(index) for index in sorted(range(count), key=lambda index: index != default_gpu)
            ]
        else:
            firsts = [self._named(wanted.device) if wanted.device else gpu_label(default_gpu)]
        if wanted.gpus <= 1:
            return [(first,) for first in firsts]
        size = int(wanted.gpus)
        starts = [index for index in map(gpu_index, firsts) if index is not None]
        if size > count or not starts:
            raise self._refusal(f"--gpus {size} needs {size} GPUs, and CUDA sees {count}.")
        if wanted.device == ANY and size == count:
            starts = starts[:1]
        return [tuple(gpu_label((start + step) % count) for step in range(size)) for start in starts]

    def _named(self, name: str) -> str:
        if name == "cuda":
            return gpu_label(self._cuda.current_index())
        if (index := gpu_index(name)) is not None:
            if index >= self._cuda.count:
                raise self._refusal(f"There is no {name}. `--device any` suits every machine.")
            return gpu_label(index)
        return _label(self._by_uuid(name))

    def _by_uuid(self, prefix: str) -> DeviceInfo:
        found = [each for each in self._inventory.devices() if (each.uuid or "").startswith(prefix)]
        if len(found) != 1:
            raise self._refusal(f"{'Several devices have' if found else 'No device has'} the UUID {prefix}.")
        if found[0].unusable:
            raise self._refusal(f"{prefix} cannot be used: {found[0].unusable}.")
        return found[0]

    def _within_reach(
        self, groups: list[tuple[str, ...]], spec: TaskSpec, why_foreground: str | None
    ) -> list[tuple[str, ...]]:
        """A thread can work only on the devices that this process's CUDA has enumerated."""
        if why_foreground:
            obstacle = (
                f"this cell must run in the kernel because {why_foreground}. Move that part to a plain cell"
            )
        elif spec.backend == THREAD or spec.resources.sms:
            option = "--sms" if spec.resources.sms else "--backend thread"
            obstacle = f"{option} keeps the task in the kernel. Remove it"
        else:
            return groups
        if reachable := [group for group in groups if not needs_worker(group[0])]:
            return reachable
        raise self._refusal(f"Only a worker can use {groups[0][0]}, and {obstacle}.")

    def _slices(self, name: str) -> list[DeviceInfo]:
        if name.startswith("MIG-"):
            return [self._by_uuid(name)]
        usable = [each for each in self._inventory.devices() if each.profile and not each.unusable]
        found = [each for each in usable if name in (ANY, each.profile)]
        if not found:
            raise self._refusal(
                f"There is no MIG slice{'' if name == ANY else f' of profile {name}'} to use."
            )
        return found

    def _slot(self, spec: TaskSpec, group: tuple[str, ...]) -> Slot:
        wanted, total = spec.resources, min(map(self.total, group))
        if wanted.memory:
            memory = wanted.memory.of(total)
            if wanted.memory_limit and total >= memory > (limit := wanted.memory_limit.of(total)):
                raise BadRequest(
                    f"--mem reserves {size_text(memory)} of {group[0]}, and --mem-limit allows only "
                    f"{size_text(limit)}. Lower --mem, or raise --mem-limit."
                )
        else:
            memory = min(self._peaks.get(spec.identity, 0), total)
            if wanted.memory_limit:
                memory = min(memory, wanted.memory_limit.of(total))
        sms = Fraction(0)
        if wanted.sms and (index := gpu_index(group[0])) is not None:
            split = self._cuda.streams.split(index)
            sms = Fraction(split.groups_for(wanted.sms), split.count)
        return Slot(group, memory, sms, cost=total if wanted.mig == ANY else 0)

    def _too_much(self, wanted: Resources, slot: Slot) -> str:
        if slot.sms > 1:
            split = self._cuda.streams.split(gpu_index(slot.devices[0]) or 0)
            most = split.count * split.group_size
            return (
                f"--sms {wanted.sms} is more than the {most} multiprocessors that {slot.devices[0]} can give."
            )
        return f"--mem asks for {size_text(slot.memory)}, which is more than {slot.devices[0]} has."

    def _refusal(self, problem: str) -> BadRequest:
        devices = [each for each in self._inventory.devices() if not each.partitioned]
        return BadRequest("\n".join([f"{problem} This machine has:", *map(_described, devices)]))


def _label(device: DeviceInfo) -> str:
    return device.uuid or "" if device.index is None else gpu_label(device.index)


def _described(device: DeviceInfo) -> str:
    kind = f"MIG {device.profile}" if device.profile else device.name or "a GPU"
    unusable = f" ({device.unusable})" if device.unusable else ""
    return f"  {_label(device)}: {kind}, {size_text(device.total_bytes)}{unusable}"
