"""From the benchmark's timings to its table."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from nbformat import NotebookNode

from gpucells.headless.bench.notebook import BY_HAND, EAGER, GRAPHED, PLAIN, PUBLISH, SWEEPS, TASKS, WAYS
from gpucells.headless.execution import Watcher
from gpucells.status import text

# Targets: speed-ups by workload and way, and a ratio of times.
_OVER = {**{(name, PLAIN): 1.7 for name in SWEEPS}, (GRAPHED, PLAIN): 3, (GRAPHED, EAGER): 16}
_OF_BY_HAND = 1.05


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
    header = ["workload", "way", "seconds", "gpucells is faster by"]
    rows = [row for name in measured.workloads for row in _rows(measured, name, judge and measured.computes)]
    if not measured.computes:
        verdict = "This device does no arithmetic, so these are not a GPU's figures. Do not publish them."
    elif differing := disagreements(measured):
        verdict = f"The results differed: {', '.join(differing)}. Please report this."
    else:
        verdict = "All ways gave the same results."
    legend = "Medians over the rounds, with the lowest and highest."
    return "\n\n".join([measured.machine, text.table([header, *rows]), f"{legend} {verdict}"])


def _rows(measured: Measured, name: str, judge: bool) -> Iterator[list[str]]:
    ours = measured.seconds(name, TASKS)
    yield [name, TASKS, _spread(ours), ""]
    for way in WAYS:
        if way != TASKS and (theirs := measured.seconds(name, way)):
            speed_ups = [other / own for other, own in zip(theirs, ours, strict=True)]
            target = 1 / _OF_BY_HAND if way == BY_HAND else _OVER.get((name, way), 0)
            misses = judge and median(speed_ups) < target
            yield ["", way, _spread(theirs), _spread(speed_ups, "x") + f", misses {target:.2g}x" * misses]


def _spread(values: Sequence[float], unit: str = "") -> str:
    return f"{median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"
