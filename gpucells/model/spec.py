"""What the user asked for."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

DEFAULT_SHARE = Fraction(1, 8)
FILE_PREFIX = "file:"


@dataclass(frozen=True, slots=True)
class Hints:
    """What inference cannot see. Each is a variable, or FILE_PREFIX and a path."""

    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    readonly: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class TaskSpec:
    name: str  # the user's, or the execution count in brackets
    identity: str  # recognises a later run of the same task
    count: int  # the cell's execution count
    after: tuple[str, ...] = ()
    hints: Hints = Hints()
    replace: bool = False
    exact_random: bool = False
    share: Fraction = DEFAULT_SHARE
