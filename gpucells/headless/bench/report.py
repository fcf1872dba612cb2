"""From the benchmark's timings to its table."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from nbformat import NotebookNode

from gpucells.headless.bench.notebook import BY_HAND, PLAIN, PUBLISH, SWEEPS, TASKS, WAYS
from gpucells.headless.execution import Watcher
from gpucells.status import text

_OVER_PLAIN, _OF_BY_HAND = 1.7, 1.05  # targets: a speed-up, and a ratio of times


@dataclass(frozen=True, slots=True)
class Measured:
    machine: str
    computes: bool  # a simulated device does not
    timings: Sequence[tuple[str, str, float, list[float]]]  # workload, way, seconds, results

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(timing[0] for timing in self.timings))

    def seconds(self, workload: str, way: str) -> list[float]:
        """Without the warm-up."""
        return [seconds for name, how, seconds, _ in self.timings if (name, how) == (workload, way)][1:]


class Rounds(Watcher):
    """Passes on the lines that announce each round."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say

    def output_added(self, output: NotebookNode) -> None:
        if output.get("name") == "stdout" and not output.text.startswith("{"):
            self._say(output.text.strip())


def latest(notebook: NotebookNode) -> Measured | None:
    """Of the workloads that were finished."""
    outputs = (output for cell in notebook.cells if cell.source == PUBLISH for output in cell.outputs)
    printed = [output.text for output in outputs if output.get("name") == "stdout"]
    return Measured(**json.loads(printed[-1])) if printed else None


def disagreements(measured: Measured) -> list[str]:
    """The workloads whose results were not the same every time."""
    first: dict[str, list[float]] = {}
    differing = {
        name
        for name, _, _, results in measured.timings
        for pair in zip(results, first.setdefault(name, results), strict=True)
        if not math.isclose(*pair, rel_tol=1e-3)
    }
    return sorted(differing) if measured.computes else []


def render(measured: Measured, judge: bool) -> str:
    header = ["workload", *(f"{way}, s" for way in WAYS), "speed-up over plain", "time against by hand"]
    rows = [_row(measured, name, judge and measured.computes) for name in measured.workloads]
    if not measured.computes:
        verdict = "This device does no arithmetic, so these are not a GPU's figures. Do not publish them."
    elif differing := disagreements(measured):
        verdict = f"The results differed: {', '.join(differing)}. Please report this."
    else:
        verdict = "All three ways gave the same results."
    legend = "Medians over the rounds, with the lowest and highest."
    return "\n\n".join([measured.machine, text.table([header, *rows]), f"{legend} {verdict}"])


def _row(measured: Measured, name: str, judge: bool) -> list[str]:
    seconds = {way: measured.seconds(name, way) for way in WAYS}
    speed_ups = [plain / ours for plain, ours in zip(seconds[PLAIN], seconds[TASKS], strict=True)]
    ratios = [ours / theirs for ours, theirs in zip(seconds[TASKS], seconds[BY_HAND], strict=True)]
    too_slow = judge and name in SWEEPS and median(speed_ups) < _OVER_PLAIN
    behind = judge and median(ratios) > _OF_BY_HAND
    return [
        name,
        *map(_spread, seconds.values()),
        _spread(speed_ups, "x") + f", misses {_OVER_PLAIN}x" * too_slow,
        _spread(ratios, "x") + f", misses {_OF_BY_HAND}x" * behind,
    ]


def _spread(values: Sequence[float], unit: str = "") -> str:
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"
