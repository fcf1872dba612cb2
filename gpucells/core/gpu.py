"""A task on its GPUs: its streams, the meter on its memory, and the end of its work there."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time

from gpucells.core import endings, graphs, reasons
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.cuda import accumulators
from gpucells.cuda.memory import allocator, own_statistics, workspaces
from gpucells.cuda.memory.meters import Meter, cupy_hook
from gpucells.model.devices import gpu_index, gpu_label
from gpucells.model.errors import BadRequest, DeviceLost, MemoryLimitExceeded
from gpucells.model.spec import CPU, RAY, Resources, TaskSpec
from gpucells.model.units import size_text
from gpucells.patching.patches import loaded
from gpucells.tensors import buffers


def start(core: Core, spec: TaskSpec, in_foreground: bool) -> int | None:
    """At submit: start CUDA if the task may need it. Return the notebook's GPU, if there is one."""
    cuda, wanted = core.cuda, spec.resources
    # A foreground task may be the one that sets CUDA_VISIBLE_DEVICES.
    may_start = not in_foreground or wanted != Resources(required=wanted.required)
    if not (cuda.start() if may_start or cuda.in_use else cuda.started):
        if may_start and wanted.required and wanted.gpus and wanted.device != CPU and spec.backend != RAY:
            raise BadRequest(
                "GPUCells.require_gpu is set, and torch sees no GPU. Run `gpucells doctor` to learn why."
            )
        return None
    core.budget.cupy_guard.renew()
    if not core.is_adapted_to_gpu:
        torch, core.is_adapted_to_gpu = loaded("torch"), True
        graphs.allow(core, torch)
        core.budget.meters.start()
        own_statistics.divide(torch, core.patches, core.budget.meters, core.shielded)
        accumulators.silence_warning(torch, core.patches)
    return cuda.current_index()


def acquire(core: Core, task: Task, entered: contextlib.ExitStack) -> None:
    """From here until `entered` closes, this thread works on the task's streams."""
    body, slot, cuda = task.body, task.slot, core.cuda
    assert body is not None
    if slot:
        if task.spec.is_placed or not task.foreground:
            body.context.device = task.device
        body.context.has_several_gpus = len(slot.devices) > 1
        task.usage.devices |= dict.fromkeys(slot.devices)
    if task.foreground:
        task.usage.timeline_row = "notebook"
    elif task.cell.parent is None and (
        slot is None or (gpu_index(task.device) is None and not task.in_worker)
    ):
        _take_thread_row(core, task)
    if task.default_gpu is None:
        return
    # A task on the CPU may still touch a GPU, and so needs a stream too.
    indices = [index for index in map(gpu_index, slot.devices if slot else ()) if index is not None]
    on_gpu, indices = bool(indices), indices or [task.default_gpu]
    gave_back = [_free_caches(core, task, index) for index in indices if on_gpu]
    if task.foreground:
        cuda.current.use_default()
        if task.spec.is_placed:
            entered.enter_context(cuda.on_device(indices[0]))
        streams = [(index, cuda.current_stream(index).cuda_stream) for index in indices]
        body.meter = core.budget.meters.open(streams, exact=bool(task.spec.resources.memory_limit))
        _meter_cupy(core, body.meter, entered)
    else:
        _take_streams(core, task, indices, on_gpu, entered)
    gave_back += [_trim_if_alone(core, task, index) for index in indices if on_gpu]
    if any(gave_back):
        task.note("Room was short, so idle caches were given back before it started.")
    core.monitor()
    if body.submit_fence:
        cuda.queue_behind(body.submit_fence)


def move_to_default_streams(core: Core, task: Task) -> None:
    """For a task that now has the GPU to itself. One that is confined to some multiprocessors stays so."""
    body = task.body
    assert body is not None
    if body.meter and body.streams and not (body.streams[0].groups or task.spec.fans_out):
        core.cuda.current.use_default()
        core.budget.meters.extend(body.meter, [(stream.index, 0) for stream in body.streams])
        body.context.thread_setups.append(core.cuda.current.on_default)
        body.context.meter = None  # the device's statistics are its own


def release_workspaces(core: Core, task: Task) -> bool:
    """On the task's thread, while its code is not running. Return whether it did."""
    body = task.body
    if not (body and (meter := body.meter)) or task.foreground or core.cuda.lost:
        return False
    if any(
        stream.users - {threading.get_ident()} for stream in body.streams
    ):  # one may be in a call to cuBLAS
        return False
    workspaces.release(stream for _, stream in meter.accounts)
    return workspaces.are_released_by_stream()


def _free_caches(core: Core, task: Task, index: int) -> bool:
    assert task.slot is not None
    for_worker = task.in_worker and core.budget.free_caches_for_worker(index)
    return core.budget.free_caches(index, task.slot.memory, promised(core, index)) or for_worker


def _trim_if_alone(core: Core, task: Task, index: int) -> bool:
    assert task.body is not None
    if index not in core.budget.cupy_devices or not _is_idle(core, index, apart_from=task):
        return False
    return core.budget.trim_cupy(index, keep=() if task.in_worker else task.body.streams)


def trim_idle_gpus(core: Core) -> None:
    """Tasks leave a cache on each of their streams, where the same cells in turn would have left one."""
    core.cuda.graph_trees.sweep()
    with core.lock:  # which keeps a task from starting meanwhile
        if core.budget.workspaces_left and all(task.cell.exited for task in core.live.values()):
            core.budget.release_workspaces()
    for index in core.budget.cupy_devices.copy():
        if _is_idle(core, index):
            core.budget.trim_cupy(index)


def _is_idle(core: Core, index: int, apart_from: Task | None = None) -> bool:
    """Freeing waits for the whole device, and would stall a task that runs there."""
    with core.lock:
        return not any(
            task.slot and gpu_label(index) in task.slot.devices
            for task in core.placed.values()
            if not (task is apart_from or task.cell.exited or task.in_worker)
        )


def _take_thread_row(core: Core, task: Task) -> None:
    with core.lock:
        rows = (f"thread {number}" for number in itertools.count(1))
        task.usage.timeline_row = row = next(row for row in rows if row not in core.thread_rows)
        core.thread_rows.add(row)


def promised(core: Core, index: int) -> int:
    """What the tasks there have reserved and not yet used."""
    device = gpu_label(index)
    with core.lock:
        return sum(
            max(0, task.slot.memory - (task.body.meter.current_on(device) if task.body.meter else 0))
            for task in core.placed.values()
            if task.slot and task.slot.memory and task.body and device in task.slot.devices
        )


def _meter_cupy(core: Core, meter: Meter, entered: contextlib.ExitStack) -> None:
    """In the foreground, where CuPy stays on the notebook's stream."""
    if cupy := loaded("cupy"):
        entered.enter_context(cupy_hook(cupy, meter, core.budget.before_cupy_grows))
    else:
        entered.callback(lambda: setattr(meter, "complete", meter.complete and not loaded("cupy")))


def _take_streams(
    core: Core, task: Task, indices: list[int], on_gpu: bool, entered: contextlib.ExitStack
) -> None:
    body, wanted, cuda = task.body, task.spec.resources, core.cuda
    assert body is not None
    sms = wanted.sms if on_gpu else None
    for index in indices:
        lease = functools.partial(
            cuda.streams.lease, index, reasons.label(task.cell.name), wanted.priority > 0, sms
        )
        body.streams.append(cuda.checked(lease))
    streams = list(body.streams)
    if on_gpu:
        task.usage.timeline_row = f"stream {streams[0].number}"
    if sms:
        size = len(streams[0].groups) * cuda.streams.split(indices[0]).group_size
        task.note(f"Its kernels were confined to {size} multiprocessors.")
    body.meter = meter = core.budget.meters.open(
        [stream.key for stream in streams],
        exact=bool(wanted.memory_limit),
        worker_device=task.device if task.slot and task.in_worker else None,
    )
    hook = functools.partial(cupy_hook, meter=meter, before_growing=core.budget.before_cupy_grows)
    body.context.meter = meter
    body.context.thread_setups.append(lambda: cuda.current.inside(streams, hook))
    entered.enter_context(cuda.current.inside(streams, hook))


def _sample(core: Core, task: Task) -> None:
    """On the task's thread, while its code is not running."""
    if task.body and (meter := task.body.meter):
        core.budget.meters.read(meter, has_workspaces=not release_workspaces(core, task))


def over_limit(core: Core, task: Task) -> MemoryLimitExceeded | None:
    """By the latest sample."""
    limit, meter = task.spec.resources.memory_limit, task.body and task.body.meter
    if not (limit and meter and task.slot) or task.device == CPU:
        return None
    nbytes = limit.of(core.placement.total(task.device))
    if meter.certain_peak <= nbytes:
        return None
    return MemoryLimitExceeded(
        f"This task went over its --mem-limit of {size_text(nbytes)}, and was stopped. Raise the limit, or "
        "use less."
    )


def enforce_limit(core: Core, task: Task) -> None:
    """After a statement."""
    if task.spec.resources.memory_limit:
        _sample(core, task)
        if error := over_limit(core, task):
            raise error


def record_end(core: Core, task: Task) -> None:
    core.cuda.captures.end_abandoned()
    try:
        task.cell.fence = core.cuda.fence()
    except DeviceLost as error:
        endings.lose_device(core, task, error)


def await_end(core: Core, task: Task) -> None:
    usage, fence, began = task.usage, task.cell.fence, time.monotonic()
    try:
        if fence and core.cuda.wait_for(fence) and task.slot:
            usage.drain, usage.touched_gpu = usage.drain + time.monotonic() - began, True
    except DeviceLost as error:
        endings.lose_device(core, task, error)


def drain(core: Core, task: Task) -> None:
    usage = task.usage
    try:
        await_end(core, task)
    finally:
        _read_meter(core, task)
    if not usage.touched_gpu and usage.peak is not None and task.slot:
        reached = (each for touch in task.cell.claims.uses for each in buffers.in_region(touch.region))
        if any(buffers.gpu_of(each) is not None for each in reached):
            usage.touched_gpu = None  # work in place allocates nothing


def _read_meter(core: Core, task: Task) -> None:
    """The last reading, while what the task allocated is still its own."""
    body, usage = task.body, task.usage
    if body is None or (meter := body.meter) is None:
        return
    _sample(core, task)
    core.budget.meters.close(meter)
    core.budget.workspaces_left |= meter.allocated and not task.foreground
    body.meter = body.context.meter = None
    if task.slot and task.device != CPU:
        if task.in_worker or allocator.backend() == "native":
            usage.peak = max(usage.peak or 0, meter.peak)
        usage.touched_gpu = (
            usage.touched_gpu
            or bool(usage.peak or meter.allocated or usage.busy_polls)
            or (False if meter.complete else None)
        )


def restart_meter(core: Core, task: Task) -> None:
    """So that another attempt is not stopped for the peak of the last."""
    if task.body and (meter := task.body.meter):
        core.budget.meters.sample()
        task.usage.peak = max(task.usage.peak or 0, meter.peak)
        meter.peak = meter.certain_peak = 0


def release(task: Task) -> None:
    assert task.body is not None
    for stream in task.body.streams:
        stream.owner = None
