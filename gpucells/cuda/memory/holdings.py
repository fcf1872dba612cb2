"""Shares out GPU memory among the notebook's variables, so that each byte counts for one."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpucells.analysis.objects.inspector import LiveInspector
from gpucells.cuda.memory.reach import Block, Reach
from gpucells.model.snapshots import Holding, Through
from gpucells.model.units import MIB

UNNAMED = "other objects in the kernel"
WORTH_LISTING = MIB  # of those

_LAST_ERROR = "the last error"  # whose frames are kept for `%debug`
_HISTORY = re.compile(r"_+|_i+\d*|_[idoh]h|In|Out")
_RESULT = re.compile(r"_(\d+)")


class Found(NamedTuple):
    """What one variable keeps alive. It holds none of that itself."""

    key: str  # in the namespace
    name: str
    identity: int  # of its value
    blocks: list[Block]
    is_whole: bool

    def is_current(self, namespace: dict[str, Any]) -> bool:
        return id(_value(namespace, self.key)) == self.identity


Piece = tuple[Block, int, Found]  # with how much of the block no piece before it has


def shown_name(name: object) -> str | None:
    """None for IPython's own records, and for a key that is no name."""
    if not isinstance(name, str) or _HISTORY.fullmatch(name):
        return None
    return f"Out[{found[1]}]" if (found := _RESULT.fullmatch(name)) else name


def of_variables(namespace: dict[str, Any]) -> list[Piece]:
    inspector = LiveInspector(namespace)
    return list(without_overlaps(filter(None, (find(namespace, key, inspector) for key in keys(namespace)))))


def keys(namespace: dict[str, Any]) -> list[str]:
    return [*namespace.copy(), _LAST_ERROR]


def _value(namespace: dict[str, Any], key: str) -> object:
    return getattr(sys, "last_traceback", None) if key == _LAST_ERROR else namespace.get(key)


def find(namespace: dict[str, Any], key: str, inspector: LiveInspector) -> Found | None:
    value, name = _value(namespace, key), shown_name(key)
    if key == "_" and all(value is not each for each in list(namespace.get("_oh", {}).values())):
        name = key  # the user has set it, as in `_, state = model(x)`
    if name is None or not (reach := Reach(value, inspector)).blocks:
        return None
    return Found(key, name, id(value), reach.blocks, reach.is_whole)


def without_overlaps(found: Iterable[Found]) -> Iterator[Piece]:
    """By address. A graph, a closure or `Out` is blamed only for what no variable holds directly."""

    def order(pair: tuple[Block, Found]) -> tuple[object, ...]:
        # A view that another library made has an address of its own, inside its owner's block.
        block, each = pair
        return block.device, block.start, -block.end, bool(block.through), each.name != each.key

    counted_to, pairs = ("", 0), [(block, each) for each in found for block in each.blocks]
    for block, each in sorted(pairs, key=order):
        start, end = max((block.device, block.start), counted_to), (block.device, block.end)
        yield block, end[1] - start[1] if end > start else 0, each
        counted_to = max(counted_to, end)


def apportion(pieces: Iterable[Piece]) -> list[Holding]:
    """Largest first."""
    sizes: Counter[tuple[str, str, Through | None]] = Counter()
    others: defaultdict[object, dict[str, bool]] = defaultdict(dict)  # and whether each is the same object
    for block, size, each in pieces:
        if size:
            owner, row = each, (each.name, block.device, block.through)
            sizes[row] += size
        elif each is not owner and block.through == row[2]:
            others[row][each.name] = each.identity == owner.identity
    return [
        Holding(
            *row[:2],
            size,
            aliases=tuple(name for name, is_same in others[row].items() if is_same),
            shared_with=tuple(name for name, is_same in others[row].items() if not is_same),
            through=row[2],
        )
        for row, size in sizes.most_common()
    ]
