"""Split inputs by rows for `--scatter`, and join the results again."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from gpucells.adapters import buffers
from gpucells.model.patches import loaded


def rows(value: Any) -> int | None:
    """None if it cannot be split."""
    if buffers.is_tensor(value) or buffers.is_array(value, "numpy") or buffers.is_array(value, "cupy"):
        return len(value) if value.ndim else None
    return len(value) if type(value) in (list, tuple, range) else None


def split(length: int, parts: int) -> list[slice]:
    """Even to within a row, and none empty unless all would be."""
    parts = max(1, min(parts, length))
    size, extra = divmod(length, parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def join(shares: list[Any], bring: Callable[[Any], Any]) -> Any:
    """Concatenate what has rows, and list anything else. `bring` moves a buffer to the notebook's device."""
    first = shares[0]
    if all(map(buffers.is_tensor, shares)):
        return _concatenate(loaded("torch"), list(map(bring, shares)))
    if all(buffers.is_array(share, "cupy") for share in shares):
        return _concatenate(loaded("cupy"), list(map(bring, shares)))
    if all(buffers.is_array(share, "numpy") for share in shares):
        return _concatenate(loaded("numpy"), shares)
    if type(first) in (list, tuple) and all(type(share) is type(first) for share in shares):
        return type(first)(itertools.chain.from_iterable(shares))
    if isinstance(first, dict) and all(isinstance(s, dict) and s.keys() == first.keys() for s in shares):
        return {key: join([share[key] for share in shares], bring) for key in first}
    return shares


def _concatenate(library: Any, shares: list[Any]) -> Any:
    if not shares[0].ndim:
        return library.stack(shares)
    return shares[0] if len(shares) == 1 else library.concatenate(shares)
