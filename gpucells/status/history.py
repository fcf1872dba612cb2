"""The last minute of a device's memory use, and their small chart."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from gpucells.model.overview import DeviceView, Overview
from gpucells.status.markup import Markup, tag

SECONDS = 60
_HEIGHT = 30

Samples = tuple[tuple[float, int | None], ...]  # when and how many bytes, oldest first
History = Mapping[str, Samples]


def _identity(device: DeviceView) -> str:
    return device.info.uuid or device.label  # the label changes when CUDA starts


def extended(history: History, overview: Overview) -> History:
    """Keeps the latest sample of each second, so a burst of overviews cannot make it grow."""
    second = int(overview.at)
    return {
        _identity(device): (
            *(each for each in history.get(_identity(device), ()) if second - SECONDS <= each[0] < second),
            (second, device.info.used_bytes),
        )
        for device in overview.devices
    }


def chart(history: History, device: DeviceView) -> Markup:
    samples, total = history.get(_identity(device), ()), device.info.total_bytes
    if not total or all(used is None for _, used in samples):
        return tag("div", "history note", "history unknown")
    now, shapes = samples[-1][0], []
    for known, stretch in itertools.groupby(samples, lambda sample: sample[1] is not None):
        if known:
            points = [(SECONDS - now + at, _HEIGHT * max(0, 1 - (used or 0) / total)) for at, used in stretch]
            shapes.append(_area(points))
    box = f"0 0 {SECONDS} {_HEIGHT}"
    label = "Memory in use over the last minute"
    drawing = tag("svg", "", shapes, viewBox=box, preserveAspectRatio="none", role="img", aria_label=label)
    return tag("div", "history", drawing, tag("span", "", "last minute"), title=label)


def _area(points: list[tuple[float, float]]) -> list[Markup]:
    """In steps, with a point only where the level changes, so that a steady level is drawn the same."""
    left = 0 if points[0][0] <= 2 else points[0][0] - 1  # samples drift, and skip a second now and then
    changes = [next(same) for _, same in itertools.groupby(points, lambda point: round(point[1], 1))]
    line = f"M{left:.0f} {changes[0][1]:.1f}" + "".join(f"H{x - 1:.0f}V{y:.1f}" for x, y in changes[1:])
    line += f"H{points[-1][0]:.0f}"
    return [tag("path", "area", d=f"{line}V{_HEIGHT}H{left:.0f}Z"), tag("path", "level", d=line)]
