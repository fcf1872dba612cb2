"""When tasks ran, waited and copied, by stream, as HTML."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, TypeVar

from gpucells.model import slice_names
from gpucells.model.overview import Overview, RunView
from gpucells.model.snapshots import State
from gpucells.model.units import size_text
from gpucells.status import wording
from gpucells.status.markup import Markup, heading, join, key, note, percent, tag
from gpucells.status.text import duration

MOST_RUNS = 60
MOST_STREAMS = 16  # rows
MOST_QUEUES = 4
_MOST_MARKS = 12  # pauses, and copies, of one run
_IDLE = 60  # seconds with no task, after which the timeline starts afresh
_LEAST_WAIT = 0.01  # of the width; every task queues for a moment
_STEPS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 3600)


class _Interval(Protocol):
    @property
    def began(self) -> float: ...

    @property
    def ended(self) -> float: ...


T = TypeVar("T", bound=_Interval)


@dataclass(frozen=True, slots=True)
class _Stretch:
    began: float
    ended: float
    run: RunView


@dataclass(frozen=True, slots=True)
class _Axis:
    origin: float
    seconds: float

    def at(self, moment: float) -> str:
        return f"left:{percent(moment - self.origin, self.seconds)}"

    def between(self, began: float, ended: float) -> str:
        return f"{self.at(began)};width:{percent(ended - began, self.seconds)}"


def _end(run: RunView, now: float) -> float:
    task = run.task
    return (task.ended_at or task.submitted_at) if task.state.finished else now


def recent(overview: Overview) -> list[RunView]:
    """The latest spell of work, oldest first. Running tasks are the last to be left out, queued the first."""
    spell: list[RunView] = []
    busy_until = -math.inf
    for run in overview.runs:
        if run.task.submitted_at > busy_until + _IDLE:
            spell = []
        spell.append(run)
        busy_until = max(busy_until, _end(run, overview.at))
    started = [run for run in spell if run.task.state is not State.QUEUED]
    started.sort(key=lambda run: _end(run, overview.at))
    queued = [run for run in spell if run.task.state is State.QUEUED][: MOST_RUNS // 4]
    return sorted(started[len(queued) - MOST_RUNS :] + queued, key=lambda run: run.number)


def timeline(overview: Overview) -> Markup:
    runs, now = recent(overview), overview.at
    if not runs:
        return Markup()
    origin = min(run.task.submitted_at for run in runs)
    axis = _Axis(origin, max(0.1, max(_end(run, now) for run in runs) - origin))
    streams, queue = defaultdict(list), []
    for run in runs:
        task, ended = run.task, _end(run, now)
        if task.started_at is not None:
            streams[wording.place(task.device), run.stream or ""].append(
                _Stretch(task.started_at, ended, run)
            )
        waited = _Stretch(task.submitted_at, task.started_at or ended, run)
        if task.state is State.QUEUED or waited.ended - waited.began > axis.seconds * _LEAST_WAIT:
            queue.append(waited)
    running = [
        _row(join(device, " ", tag("span", "muted", stream)), [_running(each, axis) for each in row])
        for device, stream in sorted(streams, key=lambda pair: (pair[0], len(pair[1]), pair[1]))
        for row in in_rows(streams[device, stream])
    ]
    waiting = [
        _row(tag("span", "muted", "" if at else "queue"), [_queued(each, axis) for each in row])
        for at, row in enumerate(in_rows(queue))
    ]
    rows = running[:MOST_STREAMS] + waiting[:MOST_QUEUES]
    hidden = len(running) + len(waiting) - len(rows)
    copy = tag("span", "key", tag("i", "copy"), "copy")
    return join(
        heading(
            "Timeline", key("run", "running"), key("run is-done", "✓ done"), key("wait", "waiting"), copy
        ),
        rows,
        _ticks(axis),
        note(f"and {hidden} more rows") if hidden else None,
    )


def in_rows(intervals: Iterable[T]) -> list[list[T]]:
    """As few rows as keep them from overlapping."""
    rows: list[list[T]] = []
    for interval in sorted(intervals, key=lambda each: each.began):
        if free := next((row for row in rows if row[-1].ended <= interval.began), None):
            free.append(interval)
        else:
            rows.append([interval])
    return rows


def _row(label: Markup, marks: list[Markup]) -> Markup:
    return tag("div", "stream", tag("span", "", label), tag("div", "track", marks))


def _label(run: RunView, with_ending: bool = True) -> Markup:
    """A name that does not fit loses its beginning, since the names of a sweep differ at the end."""
    ended = with_ending and run.task.state.finished
    symbol = tag("i", "", wording.SYMBOLS[wording.state(run)]) if ended else None
    return tag("div", "label", symbol, tag("span", "clip", tag("bdi", "", run.task.name), dir="rtl"))


def _queued(stretch: _Stretch, axis: _Axis) -> Markup:
    run = stretch.run
    reason = next((pause.reason for pause in run.pauses if pause.began < stretch.ended), run.task.waiting_for)
    title = f"{run.task.name} queued for {duration(stretch.ended - stretch.began)}"
    title += f", waiting for {reason}" if reason else ""
    where = axis.between(stretch.began, stretch.ended)
    label = _label(run, with_ending=run.task.started_at is None)
    return tag("div", "span wait", label, style=where, title=slice_names.in_text(title))


def _running(stretch: _Stretch, axis: _Axis) -> Markup:
    run, state = stretch.run, wording.state(stretch.run)
    where = axis.between(stretch.began, stretch.ended)
    title = f"{run.task.name}: {state}, {duration(stretch.ended - stretch.began)}"
    pauses = [
        tag(
            "div",
            "span wait",
            style=axis.between(began, ended),
            title=slice_names.in_text(f"waiting for {pause.reason}"),
        )
        for pause in run.pauses[-_MOST_MARKS:]
        if (began := max(pause.began, stretch.began)) < (ended := min(pause.ended or math.inf, stretch.ended))
    ]
    copies = [
        tag(
            "i",
            "copy",
            style=axis.at(each.at),
            title=slice_names.in_text(
                f"{each.name}: {size_text(each.nbytes)} from {each.source} to {each.target} ({each.route})"
            ),
        )
        for each in run.task.transfers[-_MOST_MARKS:]
    ]
    return join(
        tag("div", f"span run is-{state}", style=where, title=title),
        pauses,
        tag("div", "span caption", _label(run), style=where),
        copies,
    )


def _ticks(axis: _Axis) -> Markup:
    step = next((each for each in _STEPS if each * 8 > axis.seconds), 3600 * math.ceil(axis.seconds / 28800))
    unit, name = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    offsets = [count * step for count in range(int(axis.seconds * 0.96 / step) + 1)]
    ticks = [
        tag("span", "tick", f"{each / unit:g} {name}", style=axis.at(axis.origin + each)) for each in offsets
    ]
    return tag("div", "stream", tag("span", ""), tag("div", "axis", ticks))
