"""A run as Chrome trace events, which Perfetto opens: a process for the cells, and one for each device."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gpucells.headless.execution import Execution
from gpucells.headless.run.progress import cell_title
from gpucells.headless.runner import Run
from gpucells.status.timeline import in_rows


@dataclass(frozen=True, slots=True)
class _Span:
    name: str
    category: str
    began: float
    ended: float
    details: dict[str, object] = field(default_factory=dict)
    inside: tuple[_Span, ...] = ()


def render(execution: Execution) -> str:
    groups = {"notebook": list(_cells(execution))}
    for run in execution.runs.values():
        groups.setdefault(run.task.device, []).append(_task(run))
        groups.setdefault("queue", []).append(_queued(run))
    origin = min((span.began for spans in groups.values() for span in spans), default=0.0)
    events: list[dict[str, Any]] = []
    thread = len(groups)  # Perfetto wants these unique across processes
    for process, (name, spans) in enumerate(groups.items(), start=1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}})
        for number, row in enumerate(in_rows(spans), start=1):
            thread += 1
            place = {"pid": process, "tid": thread}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": f"row {number}"}} | place)
            events += (_event(each, origin) | place for span in row for each in (span, *span.inside))
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _cells(execution: Execution) -> Iterator[_Span]:
    for sent in execution.cells.values():
        cell = execution.notebook.cells[sent.index]
        details = {"execution_count": cell.execution_count, "error": sent.error}
        yield _Span(cell_title(cell), "cell", sent.began, sent.ended or time.time(), details)


def _task(run: Run) -> _Span:
    """One that never started has no length."""
    task, ended = run.task, run.task.ended_at or time.time()
    began = task.started_at or ended
    details: dict[str, object] = {
        name: getattr(task, name) for name in ("state", "error", "attempts", "peak_bytes", "why")
    }
    return _Span(task.name, "task", began, ended, details, tuple(_waits(run, began, ended)))


def _queued(run: Run) -> _Span:
    task = run.task
    began, ended = task.submitted_at, task.started_at or task.ended_at or time.time()
    return _Span(f"{task.name} (queued)", "queued", began, ended, {}, tuple(_waits(run, began, ended)))


def _waits(run: Run, since: float, until: float) -> Iterator[_Span]:
    """Cut to fit, since Perfetto drops a slice that only partly overlaps another."""
    for pause in run.pauses:
        began, ended = max(pause.began, since), min(pause.ended or until, until)
        if began < ended:
            yield _Span(f"waiting for {pause.reason}", "wait", began, ended)
            since = ended


def _event(span: _Span, origin: float) -> dict[str, Any]:
    began, ended = (round((moment - origin) * 1e6) for moment in (span.began, span.ended))
    details = {name: value for name, value in span.details.items() if value is not None}
    return {
        "ph": "X",
        "name": span.name,
        "cat": span.category,
        "ts": began,
        "dur": ended - began,
        "args": details,
    }
