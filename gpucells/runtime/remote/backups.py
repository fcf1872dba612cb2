"""A task can take its worker down with it, so earlier results that are there are first copied elsewhere."""

from __future__ import annotations

import contextlib

from gpucells.backends.messages import Cargo, Free, Keep, MustLeaveGPU
from gpucells.model.errors import VariableLost, WorkerDied
from gpucells.model.units import size_text
from gpucells.runtime.remote.residents import Stored
from gpucells.runtime.remote.workers import Worker
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task


def back_up(shared: Shared, task: Task, worker: Worker, inputs: set[Stored]) -> None:
    """Each result is copied once, until it changes. The task's `inputs` stay on their slice if they can."""
    copied = {}
    may_be_ended = task.spec.timeout or task.spec.resources.memory_limit
    for stored, nbytes in shared.remote.residents.held_by(worker).items():
        if any(each.is_keeper for each in stored.alive):
            continue
        on_its_slice = stored in inputs and worker.link.local and not worker.site.sees_our_gpus
        with contextlib.suppress(VariableLost, WorkerDied):  # as the task is about to learn
            if on_its_slice and worker.request(MustLeaveGPU(stored.key)):
                if not may_be_ended:
                    task.note(
                        f"`{stored.name}` has no backup unless this task is stopped: CUDA IPC is missing."
                    )
                    continue
                on_its_slice = False
            if not ((on_its_slice or not worker.link.local) and _in_keeper(shared, worker, stored, nbytes)):
                _in_kernel(stored)
            copied[stored] = nbytes
    if copied:
        names, size = (
            ", ".join(sorted({f"`{each.name}`" for each in copied})),
            size_text(sum(copied.values())),
        )
        task.note(f"It first backed up {names} ({size}), which an earlier task had left in its worker.")


def _in_kernel(stored: Stored) -> None:
    revision = stored.revision
    with stored.exported(None, stored.name) as (_, parcel):
        stored.backup = parcel.open(None, for_torch=True)
    if stored.revision != revision:  # a task in another worker has changed it meanwhile
        stored.backup = None


def _in_keeper(shared: Shared, worker: Worker, stored: Stored, nbytes: int) -> bool:
    keeper, revision = shared.remote.workers.keeper(worker.site), stored.revision
    gpu = stored.holders.get(worker) if worker.link.local else None
    try:
        with stored.exported(gpu, stored.name, keeper.site) as (_, parcel):
            is_kept = keeper.request(Keep(Cargo(nbytes, gpu, gpu is not None, parcel, stored.key)))
    except WorkerDied:
        return False
    if is_kept:
        stored.holders[keeper] = gpu
        if stored.revision != revision:
            stored.holders.pop(keeper, None)
            keeper.tell(Free(stored.key))
    return bool(is_kept)
