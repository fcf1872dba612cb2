"""A row of the table: paired samples, and the target for their ratio."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

HEADER = "| Measure | gpucells | Against | Ratio | Target |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    measure: str
    unit: str
    ours: Sequence[float]
    against: str
    theirs: Sequence[float]  # from the same rounds
    at_most: float | None = None  # for ours over theirs
    at_least: float | None = None  # for a speed-up, which is theirs over ours

    def __str__(self) -> str:
        pairs = zip(self.ours, self.theirs, strict=True)
        ratios = [theirs / ours if self.at_least else ours / theirs for ours, theirs in pairs]
        if self.at_least:
            target, met = f"≥ {self.at_least:g}x", median(ratios) >= self.at_least
        else:
            target, met = f"≤ {self.at_most:g}x", median(ratios) <= (self.at_most or 0)
        cells = (
            self.measure,
            spread(self.ours, f" {self.unit}"),
            f"{self.against}: {figure(median(self.theirs))} {self.unit}",
            spread(ratios, "x faster" if self.at_least else "x"),
            target if met else f"{target}, **missed**",
        )
        return f"| {' | '.join(cells)} |"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def spread(values: Sequence[float], unit: str = "") -> str:
    return f"{figure(median(values))}{unit} ({figure(min(values))} to {figure(max(values))})"
