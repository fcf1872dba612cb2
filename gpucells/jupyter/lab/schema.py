"""What the kernel tells the JupyterLab extension. labextension/src/schema.ts is the other half."""

from __future__ import annotations

from typing import Any

from gpucells.jupyter.lab.replay import Replays
from gpucells.model.overview import DeviceView, RunView
from gpucells.status.wording import memory_parts, why_unreachable

VERSION = 1
TARGET = "gpucells"
REQUEST_PREFIX = "gpucells-"  # of the message ids of the extension's requests
MOST_TEXT = 500  # characters of a name, reason or error
MOST_RISKS = 6


def _short(text: str | None) -> str | None:
    return text if text is None or len(text) <= MOST_TEXT else text[: MOST_TEXT - 1] + "…"


def run(view: RunView, current: bool) -> dict[str, Any]:
    task = view.task
    return {
        "number": view.number,
        "name": _short(task.name),
        "cell": view.cell_id,
        "current": current,
        "state": str(task.state),
        "device": task.device,
        "waitingFor": _short(task.waiting_for),
        "hint": _short(task.hint),
        "error": _short(task.error),
        "attempts": task.attempts,
        "progress": task.progress,
        "startedAt": task.started_at,
        "endedAt": task.ended_at,
        "bytes": view.current_bytes,
        "peakBytes": task.peak_bytes,
    }


def device(view: DeviceView) -> dict[str, Any]:
    info = view.info
    return {
        "label": view.label,
        "name": info.name,
        "uuid": info.uuid,
        "parent": info.parent,
        "profile": info.profile,
        "partitioned": info.partitioned,
        "unreachable": why_unreachable(view),
        "utilization": info.utilization,
        "totalBytes": info.total_bytes,
        "usedBytes": info.used_bytes,
        "parts": memory_parts(view),
    }


def waiting(number: int, cell_id: str, risks: list[str]) -> dict[str, Any]:
    more = [f"and {len(risks) - MOST_RISKS} more"] * (len(risks) > MOST_RISKS)
    return {"number": number, "cell": cell_id, "risks": [*map(_short, risks[:MOST_RISKS]), *more]}


def replay(replays: Replays, request: str) -> dict[str, Any]:
    area = replays.areas[request]
    return {
        "request": request,
        "cell": area.cell_id,
        "count": area.count,
        "source": None if area.tasks else area.source,
        "answered": area.answered_at is not None,
        "endedAt": area.ended_at,
        "dropped": area.dropped,
        "caughtBy": replays.catchers(request),
        "messages": area.messages(),
    }
