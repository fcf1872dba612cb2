"""Tasks as plain text."""

from __future__ import annotations

import textwrap
import time
from collections.abc import Iterator, Sequence

from gpucells.model import slice_names
from gpucells.model.snapshots import State, TaskInfo
from gpucells.model.units import size_text

MOST_ROWS = 200
NO_TASKS = "No tasks yet. Put %%gputask on the first line of a cell."
STOPPING = "stops at its next Python instruction; if it caught the interrupt, cancel again"
_BAR = 20
_WIDTH = 72  # characters of output that JupyterLab shows on a laptop, between both side panels
_LONGEST_NAME = 18


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(int(seconds), 60)
    return f"{minutes} min {seconds:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


def elapsed(task: TaskInfo) -> float | None:
    return None if task.started_at is None else (task.ended_at or time.time()) - task.started_at


def status_line(task: TaskInfo) -> str:
    place = "CPU" if task.device == "cpu" else slice_names.in_text(task.device)
    line = f"{task.name}: {task.state} on {place}"
    if (seconds := elapsed(task)) and seconds >= 1:
        line += f", {duration(seconds // 1).replace('.0', '')}"
    if task.progress:
        line += f"; {progress_bar(*task.progress)}"
    if task.attempts > 1:
        line += f"; attempt {task.attempts}"
    if task.waiting_for:
        line += f"; {waiting_line(task.waiting_for, task.hint)}"
    elif task.state is State.STOPPING:
        line += f"; it {STOPPING}"
    return line


def progress_bar(done: int, total: int | None) -> str:
    if not total:
        return f"{done:,} done"
    filled = min(_BAR, _BAR * done // total)
    return f"{'█' * filled}{'░' * (_BAR - filled)} {done:,} of {total:,}"


def items_done(done: int, total: int | None) -> str:
    return f"{done:,} of {total:,} items" if total else f"{done:,} items"


def waiting_line(what: str, hint: str | None) -> str:
    return f"waiting for {what}" + (f". To avoid it: {hint}" if hint else "")


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _narrow_table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """A long name gets a line above its figures, and a long note the lines below them."""
    figures = table([(name * (len(name) <= _LONGEST_NAME), *middle, "|") for name, *middle, _ in rows])
    for (name, *_, note), line in zip(rows, figures.split("\n"), strict=True):
        if len(name) > _LONGEST_NAME:
            yield name
        line = line.removesuffix("|")
        fits = len(line + note) <= _WIDTH
        yield (line + note * fits).rstrip()
        if not fits:
            yield from textwrap.wrap(
                note, _WIDTH, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
            )


def task_table(tasks: Sequence[TaskInfo], narrow: bool = False) -> str:
    if not tasks:
        return NO_TASKS
    shown = tasks[-MOST_ROWS:]
    origin = shown[0].submitted_at
    rows = [("task", "state", "device", "started", "ran", "peak", "note")]
    for task in shown:
        started = "" if task.started_at is None else f"+{duration(task.started_at - origin)}"
        ran = "" if (seconds := elapsed(task)) is None else duration(seconds)
        note = f"waiting for {task.waiting_for}" if task.waiting_for else task.error or ""
        note = note or ("restored from the cache" if task.cached else "")
        if task.progress:
            note = "; ".join(filter(None, [items_done(*task.progress), note]))
        peak = "" if task.peak_bytes is None else size_text(task.peak_bytes)
        rows.append((task.name, task.state, slice_names.in_text(task.device), started, ran, peak, note))
    hidden = len(tasks) - len(shown)
    body = "\n".join(_narrow_table(rows)) if narrow else table(rows)
    return body + (f"\n({hidden} earlier runs are in gpucells.tasks())" if hidden else "")
