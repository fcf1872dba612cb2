"""The dependency graph, as SVG.

Tasks fill the even columns. An edge has a slot of its own in every column that it crosses, and its label
goes in the first, so no edge runs through a task and no label covers another.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from gpucells.model.overview import Need, Overview, RunView
from gpucells.status import wording
from gpucells.status.markup import Markup, heading, join, note, tag
from gpucells.status.timeline import recent

MOST_EDGES = 30
_LONGEST = 20  # characters of a label
_CHARACTER = 6.7  # pixels, at the stylesheet's size
_ROW, _NODE, _GAP = 28, 22, 20


@dataclass(eq=False, slots=True)
class _Slot:
    column: int
    label: str = ""
    sources: list[_Slot] = field(default_factory=list)
    left: float = 0
    right: float = 0
    y: float = 0


def edges(overview: Overview) -> list[tuple[RunView, Need, RunView]]:
    """Each is an earlier run, what is needed of it, and a recent run. Oldest first."""
    runs = {run.number: run for run in overview.runs}
    return [(runs[need.run], need, run) for run in recent(overview) for need in run.needs if need.run in runs]


def graph(overview: Overview) -> Markup:
    every = edges(overview)
    if not every:
        return join(heading("Dependencies"), note("No recent task depends on another."))
    shown = every[-MOST_EDGES:]
    runs = {run.number: run for source, _, target in shown for run in (source, target)}
    nodes = {number: _Slot(0, _name(runs[number])) for number in sorted(runs)}
    routes = []
    for source, _, target in shown:
        node = nodes[target.number]
        node.column = max(node.column, nodes[source.number].column + 2)
    for source, need, target in shown:
        first, last = nodes[source.number], nodes[target.number]
        route = [first, *map(_Slot, range(first.column + 1, last.column)), last]
        if len(route) > 2:
            route[1].label = wording.plain(", ".join(need.subjects), _LONGEST)
            for before, slot in itertools.pairwise(route):
                slot.sources.append(before)
            routes.append((route, need))
    width, height = _arrange([*nodes.values(), *(slot for route, _ in routes for slot in route[1:-1])])
    drawing = tag(
        "svg",
        "",
        (_edge(route, need) for route, need in routes),
        (_node(node, runs[number]) for number, node in nodes.items()),
        width=width,
        height=height,
        role="img",
        aria_label="Dependencies between tasks",
    )
    hidden = len(every) - len(shown)
    return join(
        heading("Dependencies"),
        tag("div", "graph", drawing),
        note(f"and {hidden} earlier") if hidden else None,
    )


def _name(run: RunView) -> str:
    return f"{wording.SYMBOLS[wording.state(run)]} {wording.shortened(run.task.name, _LONGEST)}"


def _arrange(slots: list[_Slot]) -> tuple[float, float]:
    """Put each slot as level with its sources as it can be, and return the size of the whole."""
    columns = defaultdict(list)
    for slot in slots:
        columns[slot.column].append(slot)
    left = 1.0
    for _, column in sorted(columns.items()):
        right = (
            left + max(len(slot.label) for slot in column) * _CHARACTER + (4 if column[0].column % 2 else 16)
        )
        free = _ROW / 2
        for slot in sorted(column, key=_level):
            slot.left, slot.right, slot.y = left, right, max(free, _level(slot))
            free = slot.y + _ROW
        left = right + _GAP
    return left - _GAP + 1, max(slot.y for slot in slots) + _ROW / 2


def _level(slot: _Slot) -> float:
    return min((source.y for source in slot.sources), default=0)


def _edge(route: list[_Slot], need: Need) -> Markup:
    first, labelled, last = route[0], route[1], route[-1]
    path = f"M{first.right:.0f} {first.y:.0f}"
    for before, slot in itertools.pairwise(route):
        end = slot.left - 5 if slot is last else slot.left
        middle = (before.right + end) / 2
        path += f"H{before.right:.0f}C{middle:.0f} {before.y} {middle:.0f} {slot.y} {end:.0f} {slot.y}"
    return tag(
        "g",
        "edge",
        tag("title", "", wording.plain(", ".join(need.subjects), wording.LONGEST_TEXT)),
        tag("path", "line", d=path),
        tag("path", "arrow", d=f"M{last.left:.0f} {last.y:.0f}l-6 -3v6z"),
        tag("text", "", labelled.label, x=(labelled.left + labelled.right) / 2, y=labelled.y - 4),
    )


def _node(node: _Slot, run: RunView) -> Markup:
    state = wording.state(run)
    return tag(
        "g",
        f"node is-{state}",
        tag("title", "", f"{run.task.name}: {state}"),
        tag("rect", "", x=node.left, y=node.y - _NODE / 2, width=node.right - node.left, height=_NODE, rx=4),
        tag("text", "", node.label, x=node.left + 8, y=node.y + 4),
    )
