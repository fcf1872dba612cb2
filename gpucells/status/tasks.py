"""The table of tasks, as HTML. Unfinished rows come one by one, since each sits beside its own button."""

from __future__ import annotations

import re

from gpucells.model.overview import Overview, RunView
from gpucells.status import wording
from gpucells.status.markup import Markup, heading, join, note, tag, task_name
from gpucells.status.text import NO_TASKS


def header(overview: Overview) -> Markup:
    if not overview.runs:
        return join(heading("Tasks"), note(NO_TASKS))
    titles = (
        ("name", ""),
        ("state", ""),
        ("device", ""),
        ("ran", "number"),
        ("peak", "number"),
        ("note", "remark"),
    )
    columns = (tag("span", classes, title) for title, classes in titles)
    return join(heading("Tasks"), tag("div", "task columns", columns))


def row(run: RunView, now: float) -> Markup:
    state, remark, hint = wording.state(run), wording.remark(run), run.task.hint
    pieces = re.split(r"`([^`]+)`", remark)
    words = (tag("span", "code", piece) if at % 2 else piece for at, piece in enumerate(pieces))
    tooltip = f"{remark}. To avoid it: {hint}" if hint else None
    return tag(
        "div",
        "task",
        task_name(run.task.name),
        tag("span", "", tag("i", f"symbol is-{state}", wording.SYMBOLS[state], aria_hidden="true"), state),
        tag("span", "muted", wording.place(run.task.device), title=run.task.device),
        tag("span", "number", wording.ran(run, now)),
        tag("span", "number", wording.peak(run)),
        tag("span", "remark muted", words, title=tooltip),
    )


def finished(listing: wording.Listing, now: float) -> Markup:
    return join((row(run, now) for run in listing.finished), note(listing.rest) if listing.rest else None)
