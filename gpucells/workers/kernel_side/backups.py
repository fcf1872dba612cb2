"""A task can take its worker down with it, so earlier results that are there are first copied elsewhere."""

from __future__ import annotations

import contextlib

from gpucells.core.task import Task
from gpucells.model.errors import VariableLost, WorkerDied
from gpucells.model.units import size_text
from gpucells.workers.kernel_side.backend import WorkerBackend
from gpucells.workers.kernel_side.directory import StoredBlock
from gpucells.workers.kernel_side.pool import Worker
from gpucells.workers.messages import BlockInfo, Free, Keep, MustLeaveGPU


def back_up(backend: WorkerBackend, task: Task, worker: Worker, inputs: set[StoredBlock]) -> None:
    """Each result is copied once, until it changes. The task's `inputs` stay on their slice if they can."""
    copied = {}
    may_be_ended = task.spec.timeout or task.spec.resources.memory_limit
    for stored, nbytes in backend.directory.held_by(worker).items():
        if any(each.holds_backups for each in stored.alive):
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
            if not (
                (on_its_slice or not worker.link.local) and _in_backup_worker(backend, worker, stored, nbytes)
            ):
                _in_kernel(stored)
            copied[stored] = nbytes
    if copied:
        names, size = (
            ", ".join(sorted({f"`{each.name}`" for each in copied})),
            size_text(sum(copied.values())),
        )
        task.note(f"It first backed up {names} ({size}), which an earlier task had left in its worker.")


def _in_kernel(stored: StoredBlock) -> None:
    revision = stored.revision
    with stored.exported(None, stored.name) as (_, payload):
        stored.backup = payload.open(None, for_torch=True)
    if stored.revision != revision:  # a task in another worker has changed it meanwhile
        stored.backup = None


def _in_backup_worker(backend: WorkerBackend, worker: Worker, stored: StoredBlock, nbytes: int) -> bool:
    backup_worker, revision = backend.workers.backup_worker(worker.site), stored.revision
    gpu = stored.holders.get(worker) if worker.link.local else None
    try:
        with stored.exported(gpu, stored.name, backup_worker.site) as (_, payload):
            is_kept = backup_worker.request(
                Keep(BlockInfo(nbytes, gpu, gpu is not None, payload, stored.key))
            )
    except WorkerDied:
        return False
    if is_kept:
        stored.holders[backup_worker] = gpu
        if stored.revision != revision:
            stored.holders.pop(backup_worker, None)
            backup_worker.tell(Free(stored.key))
    return bool(is_kept)
