"""The dashboard as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence

from gpucells.model.overview import DeviceView, Overview
from gpucells.model.units import size_text
from gpucells.status import graph, wording
from gpucells.status.text import NO_TASKS, table

_BAR = 40
_LETTERS = {"tasks": "T", "variables": "V", "cache": "c", "other": "o", "reserved": "r"}


def report(overview: Overview) -> str:
    listing = wording.listing(overview)
    tasks = [
        (
            run.task.name,
            wording.state(run),
            wording.place(run.task.device),
            wording.ran(run, overview.at),
            wording.peak(run),
            wording.remark(run),
        )
        for run in listing.unfinished + listing.finished
    ]
    variables = [
        (wording.variable_names(each), wording.place(each.device), size_text(each.nbytes))
        for each in overview.variables[: wording.MOST_VARIABLES]
    ]
    edges = [
        (f"{source.task.name} -> {target.task.name}", ", ".join(need.subjects))
        for source, need, target in graph.edges(overview)[-graph.MOST_EDGES :]
    ]
    titles = ("name", "state", "device", "ran", "peak", "note")
    sections = {
        "GPU memory": "\n".join(map(wording.plain, _devices(overview))) or wording.NO_GPU,
        "Largest variables": _table(variables),
        "Tasks": f"{_table([titles, *tasks])}\n{listing.rest}".strip() if tasks else NO_TASKS,
        "Dependencies": _table(edges),
    }
    return "\n\n".join(f"{title}\n{textwrap.indent(body, '  ')}" for title, body in sections.items() if body)


def _table(rows: Sequence[Sequence[str]]) -> str:
    return table([[wording.plain(cell, wording.LONGEST_TEXT) for cell in row] for row in rows])


def _devices(overview: Overview) -> Iterator[str]:
    for gpu, slices in wording.gpus(overview):
        if gpu.info.partitioned:
            yield f"MIG  {gpu.info.name or 'unknown model'}  {wording.memory_in_use(gpu)}"
        else:
            yield from _device(gpu)
        for each in slices:
            yield from (f"  {line}" for line in _device(each))


def _device(device: DeviceView) -> Iterator[str]:
    figures = f"{wording.memory_in_use(device)}, {wording.utilization(device)}"
    yield "  ".join(filter(None, [*wording.titles(device), figures]))
    if reason := wording.why_unreachable(device):
        yield f"  unreachable: {reason}"
        return
    parts = wording.memory_parts(device)
    if total := device.info.total_bytes:
        bar, so_far = "", 0
        for part, size in parts.items():
            so_far += size or 0
            bar = bar.ljust(min(_BAR, round(_BAR * so_far / total)), _LETTERS[part])
        used = device.info.used_bytes
        bar = bar.ljust(_BAR if used is None else min(_BAR, round(_BAR * used / total)), "?")
        yield f"  [{bar.ljust(_BAR, '.')}]"
    yield "  " + ", ".join(f"{part} ({_LETTERS[part]}) {size_text(size)}" for part, size in parts.items())
