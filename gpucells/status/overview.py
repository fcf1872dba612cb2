"""Gathers what the dashboards show. It never starts CUDA, makes a context or waits for a device."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from typing import NamedTuple

from gpucells.core.runtime import Runtime
from gpucells.core.task import Task, Wait
from gpucells.cuda.context import with_context
from gpucells.cuda.memory import cupy_pool
from gpucells.cuda.memory.meters import Pool
from gpucells.cuda.memory.variables import VariableMemory
from gpucells.model import forks
from gpucells.model.devices import DeviceInfo, gpu_index, gpu_label
from gpucells.model.overview import MOST_PAUSES, MOST_UNFINISHED, DeviceView, Need, Overview, Pause, RunView
from gpucells.model.snapshots import State
from gpucells.model.spec import ANY, CPU
from gpucells.patching.patches import loaded
from gpucells.status import explain

Parts = tuple[int | None, int | None, int | None]  # tasks, variables and cache
_UNKNOWN: Parts = None, None, None


class _Moment(NamedTuple):
    tasks_run: bool
    quiet: bool  # a foreground task may be capturing a CUDA graph, which calls from other threads would break
    cupy: dict[int, Pool] | None
    runs: tuple[RunView, ...]
    promised: Counter[str]
    unmetered: set[str]
    ended: int  # the latest run to finish
    omitted: int
    at: float


class OverviewBuilder:
    def __init__(self, runtime: Runtime) -> None:
        self.variable_memory = VariableMemory(runtime.core.namespace)
        self._runtime = runtime
        self._core = runtime.core
        self._lock = forks.lock()
        self._finished: dict[int, RunView] = {}

    def overview(self) -> Overview:
        core = self._core
        with self._lock:
            torch = core.budget.meters.pools() if core.cuda.in_use else {}
            now = core.atomically(self._moment)
            pools = _together(torch, now.cupy)
            if not now.quiet and (core.cuda.in_use or loaded("cupy")):
                settled = {index: pool.others for index, pool in (pools or torch or {}).items()}
                self.variable_memory.advance((self._runtime.cells_run, now.ended, settled), now.tasks_run)
            devices = []
            for position, info in enumerate(core.inventory.devices(ask_cuda=False)):
                label = _label(info, position)
                parts = self._with_workers(label, self._parts(info, torch, pools))
                if label in now.unmetered or (info.index is not None and ANY in now.unmetered):
                    parts = None, parts[1], parts[2]
                devices.append(_device(info, label, parts, now.promised[label]))
            return Overview(now.at, tuple(devices), now.runs, now.omitted, self.variable_memory.largest)

    def _moment(self) -> _Moment:
        """Under the core's lock, which keeps a foreground task from starting meanwhile."""
        core = self._core
        placed = list(core.placed.values())
        if not (quiet := any(task.foreground for task in placed)):
            core.inventory.ask_cuda()
        cupy, runs = self._cupy_pools(quiet), self._runs()
        promised, unmetered = _promised(placed), _unmetered(placed, core.cuda.in_use)
        ended, omitted = (
            core.finished[-1].number if core.finished else 0,
            max(0, len(core.history.runs) - len(runs)),
        )
        return _Moment(bool(placed), quiet, cupy, runs, promised, unmetered, ended, omitted, time.time())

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
        variables = self.variable_memory.bytes_on(info.index, pool.tasks)
        # The last walk may have seen variables that have gone since.
        return sum(pool.tasks.values()), variables and min(variables, pool.others), pool.cache

    def _with_workers(self, device: str, parts: Parts) -> Parts:
        """Their caches count as other memory. An idle worker has none."""
        tasks, variables, cache = parts
        if tasks is not None:
            tasks += self._core.budget.meters.in_workers(device)
        if variables is not None:
            variables += self._core.backend.bytes_on(device)
        return tasks, variables, cache

    def _runs(self) -> tuple[RunView, ...]:
        unfinished, known = self._core.unfinished.values(), self._finished
        self._finished = {task.number: _renewed(known.get(task.number), task) for task in self._core.finished}
        begun = (task for task in unfinished if task.state is not State.QUEUED)
        queued = (task for task in unfinished if task.state is State.QUEUED)
        shown = map(_run, itertools.islice(itertools.chain(begun, queued), MOST_UNFINISHED))
        return tuple(sorted([*self._finished.values(), *shown], key=lambda run: run.number))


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


def _renewed(known: RunView | None, task: Task) -> RunView:
    """A finished task still gains transfers, when what was moved for it comes back."""
    return known if known and len(known.task.transfers) == len(task.transfers) else _run(task)


def _run(task: Task) -> RunView:
    parts = [each for each in (task, *(task.body.items.values() if task.body else ())) if each.slot]
    meters = [each.body.meter for each in parts if each.body and each.body.meter and each.device != CPU]
    return RunView(
        number=task.number,
        task=explain.snapshot(task),
        cell_id=task.cell_id,
        stream=task.usage.timeline_row,
        current_bytes=sum(meter.current for meter in meters) if meters else None,
        reserved_bytes=sum(each.slot.memory for each in parts if each.slot),
        pauses=tuple(map(_pause, task.waits[-MOST_PAUSES:])),
        needs=tuple(Need(run, tuple(subjects)) for run, subjects in sorted(task.upstream.items())),
    )


def _pause(wait: Wait) -> Pause:
    return Pause(wait.at, None if wait.ended is None else wait.at + wait.ended - wait.began, wait.what)
