"""A task's stay on its GPUs: its streams, and the meter on its memory."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading

from gpucells.core import reasons
from gpucells.core.state import Shared
from gpucells.core.task import Task
from gpucells.cuda.memory import allocator, workspaces
from gpucells.cuda.memory.meters import Meter, cupy_hook
from gpucells.model.devices import gpu_index, gpu_label
from gpucells.model.errors import MemoryLimitExceeded
from gpucells.model.spec import CPU
from gpucells.model.units import size_text
from gpucells.patching.patches import loaded


def arrive(shared: Shared, task: Task, entered: contextlib.ExitStack) -> None:
    """From here until `entered` closes, this thread works on the task's streams."""
    body, slot, cuda = task.body, task.slot, shared.cuda
    assert body is not None
    if slot:
        if task.spec.is_placed or not task.foreground:
            body.context.device = task.device
        body.context.has_several_gpus = len(slot.devices) > 1
        task.usage.devices |= dict.fromkeys(slot.devices)
    if task.foreground:
        task.usage.stream = "notebook"
    elif task.cell.parent is None and (
        slot is None or (gpu_index(task.device) is None and not task.in_worker)
    ):
        _take_thread_row(shared, task)
    if task.default_gpu is None:
        return
    # A task on the CPU may still touch a GPU, and so needs a stream too.
    indices = [index for index in map(gpu_index, slot.devices if slot else ()) if index is not None]
    on_gpu, indices = bool(indices), indices or [task.default_gpu]
    gave_back = [_free_caches(shared, task, index) for index in indices if on_gpu]
    if task.foreground:
        cuda.current.use_default()
        if task.spec.is_placed:
            entered.enter_context(cuda.on_device(indices[0]))
        streams = [(index, cuda.current_stream(index).cuda_stream) for index in indices]
        body.meter = shared.budget.meters.open(streams, exact=bool(task.spec.resources.memory_limit))
        _meter_cupy(shared, body.meter, entered)
    else:
        _take_streams(shared, task, indices, on_gpu, entered)
    gave_back += [_trim_if_alone(shared, task, index) for index in indices if on_gpu]
    if any(gave_back):
        task.note("Room was short, so idle caches were given back before it started.")
    shared.monitor()
    if body.submit_fence:
        cuda.queue_behind(body.submit_fence)


def move_to_default_streams(shared: Shared, task: Task) -> None:
    """For a task that now has the GPU to itself. One that is confined to some multiprocessors stays so."""
    body = task.body
    assert body is not None
    if body.meter and body.streams and not (body.streams[0].groups or task.spec.fans_out):
        shared.cuda.current.use_default()
        shared.budget.meters.extend(body.meter, [(stream.index, 0) for stream in body.streams])
        body.context.thread_setups.append(shared.cuda.current.on_default)
        body.context.meter = None  # the device's statistics are its own


def release_workspaces(shared: Shared, task: Task) -> bool:
    """On the task's thread, while its code is not running. Return whether it did."""
    body = task.body
    if not (body and (meter := body.meter)) or task.foreground or shared.cuda.lost:
        return False
    if any(
        stream.users - {threading.get_ident()} for stream in body.streams
    ):  # one may be in a call to cuBLAS
        return False
    workspaces.release(stream for _, stream in meter.accounts)
    return workspaces.are_released_by_stream()


def _free_caches(shared: Shared, task: Task, index: int) -> bool:
    assert task.slot is not None
    for_worker = task.in_worker and shared.budget.free_caches_for_worker(index)
    return shared.budget.free_caches(index, task.slot.memory, _promised(shared, index)) or for_worker


def _trim_if_alone(shared: Shared, task: Task, index: int) -> bool:
    assert task.body is not None
    if index not in shared.budget.cupy_devices or not _is_idle(shared, index, apart_from=task):
        return False
    return shared.budget.trim_cupy(index, keep=() if task.in_worker else task.body.streams)


def trim_idle_gpus(shared: Shared) -> None:
    """Tasks leave a cache on each of their streams, where the same cells in turn would have left one."""
    for index in shared.budget.cupy_devices.copy():
        if _is_idle(shared, index):
            shared.budget.trim_cupy(index)


def _is_idle(shared: Shared, index: int, apart_from: Task | None = None) -> bool:
    """Freeing waits for the whole device, and would stall a task that runs there."""
    with shared.lock:
        return not any(
            task.slot and gpu_label(index) in task.slot.devices
            for task in shared.placed.values()
            if not (task is apart_from or task.cell.exited or task.in_worker)
        )


def _take_thread_row(shared: Shared, task: Task) -> None:
    with shared.lock:
        rows = (f"thread {number}" for number in itertools.count(1))
        task.usage.stream = row = next(row for row in rows if row not in shared.thread_rows)
        shared.thread_rows.add(row)


def _promised(shared: Shared, index: int) -> int:
    device = gpu_label(index)
    with shared.lock:
        return sum(
            max(0, task.slot.memory - (task.body.meter.current_on(device) if task.body.meter else 0))
            for task in shared.placed.values()
            if task.slot and task.slot.memory and task.body and device in task.slot.devices
        )


def _meter_cupy(shared: Shared, meter: Meter, entered: contextlib.ExitStack) -> None:
    """In the foreground, where CuPy stays on the notebook's stream."""
    if cupy := loaded("cupy"):
        entered.enter_context(cupy_hook(cupy, meter, shared.budget.before_cupy_grows))
    else:
        entered.callback(lambda: setattr(meter, "complete", meter.complete and not loaded("cupy")))


def _take_streams(
    shared: Shared, task: Task, indices: list[int], on_gpu: bool, entered: contextlib.ExitStack
) -> None:
    body, wanted, cuda = task.body, task.spec.resources, shared.cuda
    assert body is not None
    sms = wanted.sms if on_gpu else None
    for index in indices:
        lease = functools.partial(cuda.streams.lease, index, _owner(task), wanted.priority > 0, sms)
        body.streams.append(cuda.checked(lease))
    streams = list(body.streams)
    if on_gpu:
        task.usage.stream = f"stream {streams[0].number}"
    if sms:
        size = len(streams[0].groups) * cuda.streams.split(indices[0]).group_size
        task.note(f"Its kernels were confined to {size} multiprocessors.")
    body.meter = meter = shared.budget.meters.open(
        [stream.key for stream in streams],
        exact=bool(wanted.memory_limit),
        worker_device=task.device if task.slot and task.in_worker else None,
    )
    hook = functools.partial(cupy_hook, meter=meter, before_growing=shared.budget.before_cupy_grows)
    body.context.meter = meter
    body.context.thread_setups.append(lambda: cuda.current.inside(streams, hook))
    entered.enter_context(cuda.current.inside(streams, hook))


def sample(shared: Shared, task: Task) -> None:
    """On the task's thread, while its code is not running."""
    if task.body and (meter := task.body.meter):
        shared.budget.meters.read(meter, has_workspaces=not release_workspaces(shared, task))


def over_limit(shared: Shared, task: Task) -> MemoryLimitExceeded | None:
    """By the latest sample."""
    limit, meter = task.spec.resources.memory_limit, task.body and task.body.meter
    if not (limit and meter and task.slot) or task.device == CPU:
        return None
    nbytes = limit.of(shared.placement.total(task.device))
    if meter.certain_peak <= nbytes:
        return None
    return MemoryLimitExceeded(
        f"This task went over its --mem-limit of {size_text(nbytes)}, and was stopped. Raise the limit, or "
        "use less."
    )


def read_meter(shared: Shared, task: Task) -> None:
    """The last reading, while what the task allocated is still its own."""
    body, usage = task.body, task.usage
    if body is None or (meter := body.meter) is None:
        return
    sample(shared, task)
    shared.budget.meters.close(meter)
    shared.budget.workspaces_left |= meter.allocated and not task.foreground
    body.meter = body.context.meter = None
    if task.slot and task.device != CPU:
        if task.in_worker or allocator.backend() == "native":
            usage.peak = max(usage.peak or 0, meter.peak)
        usage.touched_gpu = (
            usage.touched_gpu
            or bool(usage.peak or meter.allocated or usage.busy_polls)
            or (False if meter.complete else None)
        )


def restart_meter(shared: Shared, task: Task) -> None:
    """So that another attempt is not stopped for the peak of the last."""
    if task.body and (meter := task.body.meter):
        shared.budget.meters.sample()
        task.usage.peak = max(task.usage.peak or 0, meter.peak)
        meter.peak = meter.certain_peak = 0


def leave(task: Task) -> None:
    assert task.body is not None
    for stream in task.body.streams:
        stream.owner = None


def _owner(task: Task) -> str:
    return reasons.label(task.cell.name)
