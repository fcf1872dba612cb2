"""A task's snapshot, with the story that `%gpuwhy` tells."""

from __future__ import annotations

import time

from gpucells.model.snapshots import State, TaskInfo
from gpucells.runtime import reasons
from gpucells.runtime.task import Task, Wait


def snapshot(task: Task) -> TaskInfo:
    device = "cpu" if task.device_index is None else f"cuda:{task.device_index}"
    wait = task.current_wait
    return TaskInfo(
        name=task.spec.name,
        state=task.state,
        device=device,
        why="\n".join(_story(task, device)),
        waiting_for=wait.what + (f" (line {wait.line})" if wait.line else "") if wait else None,
        hint=(wait.hint or None) if wait else None,
        error=task.error,
        attempts=int(task.started_at is not None),
        submitted_at=task.submitted_at,
        started_at=task.started_at,
        ended_at=task.ended_at,
    )


def _story(task: Task, device: str) -> list[str]:
    name = reasons.label(task.spec.name)
    headline = f"T{name[1:]}: {task.state}"
    if task.started_at is not None:
        elapsed = (task.ended_at or time.time()) - task.started_at
        headline += f", {elapsed:.2f} s on {'the CPU' if device == 'cpu' else device}"
    lines = [headline + "."]
    if task.error:
        lines.append(task.error)
    for wait in task.waits:
        lines.append(_describe(wait))
        if wait.hint:
            lines.append(f"  To avoid it: {wait.hint}.")
    if not task.waits and task.state is not State.QUEUED:
        lines.append("It waited for nothing." if task.state.finished else "It has not waited for anything.")
    return lines + task.notes


def _describe(wait: Wait) -> str:
    seconds = (wait.ended or time.monotonic()) - wait.began
    place = f"At line {wait.line}" if wait.line else "Before starting"
    return f"{place}, it {'waited' if wait.ended else 'has been waiting'} {seconds:.2f} s for {wait.what}."
