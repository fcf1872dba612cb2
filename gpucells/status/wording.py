"""What the dashboard says and which runs it lists, the same in HTML and in text."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gpucells.model import slice_names
from gpucells.model.overview import DeviceView, Overview, RunView
from gpucells.model.snapshots import Holding, State
from gpucells.model.units import size_text
from gpucells.status.text import STOPPING, duration, items_done

MOST_UNFINISHED = 20  # rows
MOST_FINISHED = 8
MOST_VARIABLES = 8
LONGEST_TEXT = 400  # characters

NO_GPU = "No GPU was found, so tasks run on the CPU."
NO_VARIABLES = "No variable holds GPU memory."

SYMBOLS = {
    "queued": "○",
    "waiting": "◐",
    "running": "●",
    "stopping": "◌",
    "done": "✓",
    "failed": "✗",
    "cancelled": "⊘",
    "skipped": "↷",
}


def plain(text: str, longest: int | None = None) -> str:
    """On one line, and without the characters that steer a terminal or reorder their neighbours."""
    if longest is not None and len(text) > longest:
        text = text[: longest - 1] + "…"
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else " " if each.isspace() else "\ufffd" for each in text)


def shortened(name: str, longest: int) -> str:
    """Cut in the middle, since the names of a sweep differ at the end."""
    head = (longest - 1) // 3
    return plain(name if len(name) <= longest else f"{name[:head]}…{name[head + 1 - longest :]}")


def state(run: RunView) -> str:
    """Tells a task that waits part-way from one that computes."""
    return "waiting" if run.task.state is State.RUNNING and run.task.waiting_for else str(run.task.state)


def place(label: str) -> str:
    """Of one device or several. A UUID that names no slice is cut to its first group."""
    return re.sub(r"\b((?:GPU|MIG)-\w{8})[\w-]+", r"\1", slice_names.in_text(label))


def titles(device: DeviceView) -> tuple[str, str]:
    """What it is called, and what else tells it from the others."""
    info = device.info
    if info.profile or info.parent:
        return slice_names.name_of(info), "" if info.index is None else device.label
    return place(device.label), info.name or "unknown model"


def ran(run: RunView, now: float) -> str:
    task = run.task
    return "" if task.started_at is None else duration(max(0, (task.ended_at or now) - task.started_at))


def peak(run: RunView) -> str:
    return "" if run.task.started_at is None else size_text(run.task.peak_bytes)


def remark(run: RunView) -> str:
    task, parts = run.task, []
    if task.progress:
        parts.append(items_done(*task.progress))
    if task.waiting_for:
        parts.append(f"waiting for {task.waiting_for}")
    elif task.state is State.STOPPING:
        parts.append(STOPPING)
    if task.error and task.state is not State.CANCELLED:
        parts.append(task.error)
    if task.attempts > 1:
        parts.append(f"attempt {task.attempts}")
    if run.reserved_bytes and task.state is State.RUNNING:
        parts.append(f"reserves {size_text(run.reserved_bytes)}")
    if task.transfers:
        parts.append(f"copied {size_text(sum(each.nbytes for each in task.transfers))}")
    return plain("; ".join(parts), LONGEST_TEXT)


def variable_names(holding: Holding) -> str:
    return plain(holding.holder(), LONGEST_TEXT)


@dataclass(frozen=True, slots=True)
class Listing:
    unfinished: list[RunView]  # those that have started first
    finished: list[RunView]  # the latest to end first
    rest: str  # says how many are left out


def listing(overview: Overview) -> Listing:
    unfinished = [run for run in overview.runs if not run.task.state.finished]
    unfinished.sort(key=lambda run: run.task.state is State.QUEUED)
    finished = [run for run in overview.runs if run.task.state.finished]
    finished.sort(key=lambda run: (run.task.ended_at or run.task.submitted_at, run.number), reverse=True)
    unfinished, finished = unfinished[:MOST_UNFINISHED], finished[:MOST_FINISHED]
    more = overview.omitted + len(overview.runs) - len(unfinished) - len(finished)
    return Listing(unfinished, finished, f"and {more:,} more in gpucells.tasks()" if more else "")


def memory_parts(device: DeviceView) -> dict[str, int | None]:
    return {
        "tasks": device.task_bytes,
        "variables": device.variable_bytes,
        "cache": device.cache_bytes,
        "other": device.other_bytes,
        "reserved": device.reserved_bytes,
    }


def memory_in_use(device: DeviceView) -> str:
    used, total = device.info.used_bytes, device.info.total_bytes
    if used is None:
        return "memory unknown" if total is None else f"use of {size_text(total)} unknown"
    return f"{size_text(used)} of {size_text(total)}"


def utilization(device: DeviceView) -> str:
    return "load unknown" if device.info.utilization is None else f"{device.info.utilization}% load"


def gpus(overview: Overview) -> list[tuple[DeviceView, list[DeviceView]]]:
    """Each GPU with its slices. A slice whose GPU is not listed stands by itself."""
    parents = {device.info.uuid for device in overview.devices if device.info.partitioned} - {None}
    return [
        (gpu, [each for each in overview.devices if gpu.info.uuid and each.info.parent == gpu.info.uuid])
        for gpu in overview.devices
        if gpu.info.parent not in parents
    ]


def why_unreachable(device: DeviceView) -> str | None:
    """A device that the kernel's CUDA does not see is still within reach of a worker."""
    return None if device.info.partitioned else device.info.unusable


def running_on(device: DeviceView, overview: Overview) -> list[str]:
    return [
        run.task.name
        for run in overview.runs
        if run.task.state in (State.RUNNING, State.STOPPING) and device.label in run.task.device.split(", ")
    ]
