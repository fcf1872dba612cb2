"""Who holds the memory of each device. It never starts CUDA, makes a context or waits for a device."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from gpucells.core.runtime import Runtime
from gpucells.core.task import Task
from gpucells.cuda.context import with_context
from gpucells.cuda.memory import cupy_pool, holdings
from gpucells.cuda.memory.meters import Pool
from gpucells.cuda.memory.variables import VariableMemory
from gpucells.model.devices import DeviceInfo, gpu_index, gpu_label
from gpucells.model.overview import (
    MOST_VARIABLES,
    DeviceView,
)
from gpucells.model.snapshots import Holding
from gpucells.model.spec import ANY, CPU
from gpucells.model.units import size_text
from gpucells.patching.patches import loaded
from gpucells.status.queued import Holder

Parts = tuple[int | None, int | None, int | None]  # tasks, variables and cache
_UNKNOWN: Parts = None, None, None


class _Moment(NamedTuple):
    tasks_run: bool
    quiet: bool  # a foreground task may be capturing a CUDA graph, which calls from other threads would break
    cupy: dict[int, Pool] | None
    promised: Counter[str]
    unmetered: set[str]
    ended: int  # the latest run to finish
    is_collecting: bool  # a map keeps its items' results, which no variable has yet


class Occupancy(NamedTuple):
    devices: tuple[DeviceView, ...]
    variables: tuple[Holding, ...]  # largest first
    holders: dict[str, list[Holder]]  # by device: all but the tasks


class OccupancyReader:
    """For one thread at a time, which must not hold the core's lock."""

    def __init__(self, runtime: Runtime) -> None:
        self.variable_memory = VariableMemory(runtime.core.namespace)
        self._runtime = runtime
        self._core = runtime.core

    def read(self, at_once: bool) -> Occupancy:
        """Unless `at_once`, the search of the variables goes on only a little further."""
        core = self._core
        torch = core.budget.meters.pools() if core.cuda.in_use else {}
        now = core.atomically(self._moment)
        pools = _together(torch, now.cupy)
        if not now.quiet and (core.cuda.in_use or loaded("cupy")):
            settled = {index: pool.others for index, pool in (pools or torch or {}).items()}
            self.variable_memory.advance(
                (self._runtime.cells_run, now.ended, settled), now.tasks_run, at_once
            )
        devices, variables, holders = [], self.variable_memory.largest, {}
        for position, info in enumerate(core.inventory.devices(ask_cuda=False)):
            label = _label(info, position)
            parts = self._with_workers(label, self._parts(info, torch, pools))
            if label in now.unmetered or (info.index is not None and ANY in now.unmetered):
                parts = None, parts[1], parts[2]
            devices.append(device := _device(info, label, parts, now.promised[label]))
            variables += self._apart_from_variables(device, pools, now.is_collecting)
            holders[label] = self._holders(device, variables)
        variables.sort(key=lambda each: -each.nbytes)
        return Occupancy(tuple(devices), tuple(variables[:MOST_VARIABLES]), holders)

    def _apart_from_variables(
        self, device: DeviceView, pools: dict[int, Pool] | None, is_collecting: bool
    ) -> list[Holding]:
        """The rest of the part that is shown as variables."""
        sizes, index = (
            {"copies that workers keep": self._core.backend.copies_on(device.label)},
            device.info.index,
        )
        if index is not None and pools and (pool := pools.get(index)):
            copies = sizes["copies of earlier tasks' inputs"] = self._core.budget.replicas.idle_bytes(index)
            rest = "a map's results so far, and " * is_collecting + holdings.UNNAMED
            sizes[rest] = pool.others - copies - (self.variable_memory.bytes_on(index, pool.tasks) or 0)
        return [
            Holding(who, device.label, size) for who, size in sizes.items() if size >= holdings.WORTH_LISTING
        ]

    def _holders(self, device: DeviceView, variables: list[Holding]) -> list[Holder]:
        found = [
            Holder(each.holder("`", briefly=True), each.nbytes, size_text(each.nbytes), each.holder("`"))
            for each in variables
            if each.device == device.label
        ]
        if other := device.other_bytes:
            count = self._core.backend.workers_on(device.label)
            workers = f", {count} worker{'s' * (count > 1)}" if count else ""
            found.append(Holder(f"CUDA itself{workers} and other processes", other, size_text(other)))
        return found

    def _moment(self) -> _Moment:
        """Under the core's lock, which keeps a foreground task from starting meanwhile."""
        core = self._core
        placed = list(core.placed.values())
        if not (quiet := any(task.foreground for task in placed)):
            core.inventory.ask_cuda()
        cupy, promised, unmetered = (
            self._cupy_pools(quiet),
            _promised(placed),
            _unmetered(placed, core.cuda.in_use),
        )
        ended = core.finished[-1].number if core.finished else 0
        is_collecting = any(
            task.spec.collect and task.progress and task.progress[0] for task in core.unfinished.values()
        )
        return _Moment(bool(placed), quiet, cupy, promised, unmetered, ended, is_collecting)

    def _cupy_pools(self, quiet: bool) -> dict[int, Pool] | None:
        if not loaded("cupy"):
            return {}
        if quiet:
            return None
        owned, pools = self._core.budget.meters.cupy_blocks(), {}
        for index in with_context() | set(self.variable_memory.devices):
            if (figures := cupy_pool.figures(index)) is None:
                return None
            own = owned.get(index, {})
            pools[index] = Pool(own, max(0, figures[0] - sum(own.values())), figures[1])
        return pools

    def _parts(self, info: DeviceInfo, torch: dict[int, Pool] | None, pools: dict[int, Pool] | None) -> Parts:
        if info.partitioned:  # its slices have the figures
            return _UNKNOWN
        if info.index is None:
            # Without CUDA's list of devices, nothing tells which of them this process is using.
            may_be_ours = self._core.cuda.in_use or loaded("cupy")
            unsure = may_be_ours and not info.unusable and not self._core.inventory.knows_cuda
            return _UNKNOWN if unsure else (0, 0, 0)
        if torch is None:
            return None, self.variable_memory.bytes_on(info.index, ()), None
        if pools is None:
            cupy = self._core.budget.meters.cupy_blocks().get(info.index, {})
            own = torch.get(info.index, Pool()).tasks | cupy
            return sum(own.values()), self.variable_memory.bytes_on(info.index, own), None
        pool = pools.get(info.index, Pool())
        return sum(pool.tasks.values()) + pool.unseen, pool.others, pool.cache

    def _with_workers(self, device: str, parts: Parts) -> Parts:
        """Their caches count as other memory. An idle worker has none."""
        tasks, variables, cache = parts
        if tasks is not None:
            tasks += self._core.budget.meters.in_workers(device)
        if variables is not None:
            variables += self._core.backend.bytes_on(device)
        return tasks, variables, cache


def _together(torch: dict[int, Pool] | None, cupy: dict[int, Pool] | None) -> dict[int, Pool] | None:
    if torch is None or cupy is None:
        return None
    return torch | {index: pool + torch.get(index, Pool()) for index, pool in cupy.items()}


def _label(info: DeviceInfo, position: int) -> str:
    return gpu_label(info.index) if info.index is not None else info.uuid or f"device {position}"


def _device(info: DeviceInfo, label: str, parts: Parts, reserved: int) -> DeviceView:
    known = [part for part in parts if part is not None]
    if info.used_bytes is None or len(known) < len(parts):
        return DeviceView(info, label, *parts, None, reserved)
    # The driver was asked a moment after the allocators, which may have given memory back since.
    left, fitted = info.used_bytes, []
    for part in known:
        fitted.append(min(part, left))
        left -= fitted[-1]
    return DeviceView(info, label, fitted[0], fitted[1], fitted[2], left, reserved)


def _promised(placed: list[Task]) -> Counter[str]:
    promised: Counter[str] = Counter()
    for task in placed:
        if task.slot and task.slot.memory:
            meter = task.body and task.body.meter
            for device in task.slot.devices:
                spent = meter.current_on(device) if meter else 0
                promised[device] += max(0, task.slot.memory - spent)
    return promised


def _unmetered(placed: list[Task], cuda_in_use: bool) -> set[str]:
    """Devices that this process cannot look into, and ANY if a task has started CUDA by itself."""
    running = [task for task in placed if task.cell.started and task.body and not task.body.meter]
    found = {task.device for task in running if task.device != CPU and gpu_index(task.device) is None}
    if cuda_in_use and any(task.foreground and task.default_gpu is None for task in running):
        found.add(ANY)
    return found
