"""Sizes and durations, read from and written for people."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fractions import Fraction

MIB = 1 << 20
_QUANTITY = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15}) ?([a-z%]*) ?")
_BYTES = {"b": 1} | {
    prefix + ending: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for base, endings in ((1000, ("", "b")), (1024, ("i", "ib")))
    for ending in endings
}
_SECONDS = {
    unit: seconds
    for seconds, units in (
        (0.001, "ms msec millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for unit in units.split()
}


@dataclass(frozen=True, slots=True)
class Size:
    """So many bytes, or a part of whichever device it is applied to."""

    amount: Fraction
    relative: bool = False

    def of(self, total: int) -> int:
        return math.ceil(self.amount * total if self.relative else self.amount)


def parse_size(text: str) -> Size:
    found = _QUANTITY.fullmatch(text.lower())
    if found and found[2] == "%" and Fraction(found[1]) <= 100:
        return Size(Fraction(found[1]) / 100, relative=True)
    if found and (found[2] in _BYTES or not (found[2] or Fraction(found[1]))):
        return Size(Fraction(found[1]) * _BYTES.get(found[2], 0))
    raise ValueError(f"'{text}' is not a size. Write it as 512MiB, 2GB, 3Gi, or up to 100% of the device.")


def parse_seconds(text: str) -> float:
    """A bare number, or a sum such as `1h 30min`."""
    terms = _QUANTITY.findall(text.lower())
    units = _SECONDS if len(terms) > 1 else _SECONDS | {"": 1}
    if not _QUANTITY.sub("", text.lower()) and all(unit in units for _, unit in terms):
        if seconds := sum(float(number) * units[unit] for number, unit in terms):
            return seconds
    raise ValueError(f"'{text}' is not a duration. Write it as 500ms, 90s, 10min or 2h.")


def size_text(nbytes: int | None) -> str:
    if nbytes is None:
        return "unknown"
    power = min(4, max(0, (abs(nbytes).bit_length() - 1) // 10))
    number = f"{nbytes / 1024**power:.1f}".removesuffix(".0")
    return f"{number} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def size_option(nbytes: int) -> str:
    """As the value of `--mem`, rounded up."""
    return f"{math.ceil(nbytes / (16 * MIB)) * 16}MiB"
