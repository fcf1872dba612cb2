"""Who holds the memory of each GPU and MIG slice, as HTML."""

from __future__ import annotations

import re

from gpucells.model.overview import DeviceView, Overview
from gpucells.model.units import size_text
from gpucells.status import wording
from gpucells.status.history import History, chart
from gpucells.status.markup import Markup, clipped, heading, join, key, note, percent, tag, task_name

_MEANINGS = {
    "tasks": "Allocated by running tasks",
    "variables": "Held by the notebook's variables, and by other objects in the kernel",
    "cache": "Freed, and kept by the allocator for reuse",
    "other": "CUDA itself, workers' caches, and other processes",
    "reserved": "Reserved by running tasks, and not yet used",
}
_LEAST_SPARE = 0.08  # less than this of a MIG GPU is overhead, not room for another slice


def devices(overview: Overview, history: History) -> Markup:
    if not overview.devices:
        return join(heading("GPU memory"), note(wording.NO_GPU))
    return join(
        heading("GPU memory"),
        (
            _partitioned(gpu, slices, overview, history) if gpu.info.partitioned else _gpu(gpu, history)
            for gpu, slices in wording.gpus(overview)
        ),
    )


def _gpu(device: DeviceView, history: History) -> Markup:
    reason = wording.why_unreachable(device)
    title = _title(
        *wording.titles(device),
        f"{wording.utilization(device)} · {wording.memory_in_use(device)}",
    )
    legend = clipped("note", f"⊘ unreachable: {reason}") if reason else _legend(device)
    return tag("div", "device", tag("div", "", title, _bar(device), legend), chart(history, device))


def _title(label: str, name: str, figures: str) -> Markup:
    return tag("div", "title", tag("b", "", label), clipped("muted", name), tag("span", "figures", figures))


def _bar(device: DeviceView) -> Markup:
    total, used = device.info.total_bytes, device.info.used_bytes
    parts = {name: size for name, size in wording.memory_parts(device).items() if size and name != "reserved"}
    if not total or (used is None and not parts):
        return tag("div", "bar unknown", tag("span", "", "unknown"))
    parts["unknown"] = (used or 0) - sum(parts.values())
    parts["reserved"] = device.reserved_bytes
    pieces = [
        tag("i", name, style=f"width:{percent(size, total)}", title=f"{name}: {size_text(size)}")
        for name, size in parts.items()
        if size > 0
    ]
    if used is None:  # the rest must not look free
        pieces.append(tag("i", "unknown rest", title="unknown"))
    return tag("div", "bar", pieces, role="img", aria_label=wording.memory_in_use(device))


def _legend(device: DeviceView) -> Markup:
    keys = (
        key(name, name, " ", tag("span", "size", size_text(size)), title=_MEANINGS[name])
        for name, size in wording.memory_parts(device).items()
    )
    return tag("div", "legend", keys)


def _partitioned(gpu: DeviceView, slices: list[DeviceView], overview: Overview, history: History) -> Markup:
    sizes = [_size(each) for each in slices]
    whole = gpu.info.total_bytes or 0
    spare = whole - sum(sizes) if all(each.info.total_bytes for each in slices) else 0
    cells = [_slice(each, size, overview) for each, size in zip(slices, sizes, strict=True)]
    if spare > whole * _LEAST_SPARE:
        cells.append(
            tag("div", "slice spare", "not in a slice", tag("div", "", size_text(spare)), style=_flex(spare))
        )
    count = f"{len(slices)} slice{'' if len(slices) == 1 else 's'}"
    title = _title("MIG", gpu.info.name or "unknown model", f"{count} · {wording.memory_in_use(gpu)}")
    in_use = [
        each for each in slices if each.info.index is not None or each.task_bytes or each.variable_bytes
    ]
    return join(
        tag("div", "mig", title, tag("div", "slices", cells)),
        (_gpu(each, history) for each in in_use),
    )


def _size(device: DeviceView) -> int:
    nominal = re.search(r"(\d+)gb", device.info.profile or "")
    return device.info.total_bytes or (int(nominal[1]) if nominal else 5) << 30


def _flex(nbytes: int) -> str:
    return f"flex:{max(1, nbytes >> 20)} 1 0"


def _slice(device: DeviceView, size: int, overview: Overview) -> Markup:
    reason = wording.why_unreachable(device)
    name, label = wording.titles(device)
    title = tag("div", "title", tag("b", "", name), clipped("muted", label))
    if reason:
        tasks = tag("span", "clip muted", "⊘ unreachable", title=reason)
    else:
        names = wording.running_on(device, overview)
        tasks = task_name(", ".join(names)) if names else clipped("muted", "no tasks")
    body = tag("div", "", title, _bar(device), clipped("muted", wording.memory_in_use(device)), tasks)
    return tag(
        "div", "slice unreachable" if reason else "slice", body, style=_flex(size), title=device.info.uuid
    )


def variables(overview: Overview) -> Markup:
    shown = overview.variables[: wording.MOST_VARIABLES]
    largest = max((each.nbytes for each in shown), default=0) or 1
    rows = [
        tag(
            "div",
            "variable",
            clipped("code", wording.variable_names(each)),
            clipped("muted", wording.place(each.device)),
            tag("span", "gauge", tag("i", "variables", style=f"width:{percent(each.nbytes, largest)}")),
            tag("span", "number", size_text(each.nbytes)),
        )
        for each in shown
    ]
    return join(heading("Largest variables"), rows or note(wording.NO_VARIABLES))
