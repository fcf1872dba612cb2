"""Split inputs by rows for `--scatter`, and join the results again."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from gpucells.patching.patches import loaded
from gpucells.tensors import buffers


def rows(value: Any) -> int | None:
    """None if it cannot be split."""
    if _is_buffer(value):
        return len(value) if value.ndim else None
    return len(value) if type(value) in (list, tuple, range) else None


def split(length: int, parts: int) -> list[slice]:
    """Even to within a row, and none empty unless all would be."""
    parts = max(1, min(parts, length))
    size, extra = divmod(length, parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def is_optimizer(cls: type) -> bool:
    torch = loaded("torch")
    return bool(torch) and issubclass(cls, torch.optim.Optimizer)


def join(shares: list[Any], counts: list[int]) -> Any:
    """Concatenate what has rows, join records field by field, and list anything else.

    `counts` are the rows that each share was given. Its buffers must be on one device by now.
    """
    first = shares[0]
    if all(map(buffers.is_tensor, shares)):
        return _concatenate(loaded("torch"), shares)
    for library in ("cupy", "numpy"):
        if all(buffers.is_array(share, library) for share in shares):
            return _concatenate(loaded(library), shares)
    if any(type(share) is not type(first) for share in shares):
        return shares
    if isinstance(first, dict):
        return _join_dicts(shares, counts)
    if isinstance(first, tuple) and hasattr(first, "_make"):
        return first._make(join(list(field), counts) for field in zip(*shares, strict=True))
    if type(first) is tuple and any(map(_is_buffer, first)) and len(set(map(len, shares))) == 1:
        if not _has_an_entry_per_row(shares, counts):
            return tuple(join(list(field), counts) for field in zip(*shares, strict=True))
    return type(first)(itertools.chain.from_iterable(shares)) if type(first) in (list, tuple) else shares


def _join_dicts(shares: list[dict[Any, Any]], counts: list[int]) -> Any:
    by_row = _has_an_entry_per_row((share.values() for share in shares), counts)
    if (len(shares) > 1 or not by_row) and all(share.keys() == shares[0].keys() for share in shares):
        return {key: join([share[key] for share in shares], counts) for key in shares[0]}
    merged = {key: value for share in shares for key, value in share.items()}
    return merged if len(merged) == sum(map(len, shares)) else shares


def _has_an_entry_per_row(shares: Iterable[Any], counts: list[int]) -> bool:
    """As `{word: vector}` has, and `(logits, labels)` has not, even for two rows."""
    pairs = list(zip(shares, counts, strict=True))
    return all(len(share) == count for share, count in pairs) and not all(
        count in map(rows, share) for share, count in pairs
    )


def _is_buffer(value: object) -> bool:
    return buffers.is_tensor(value) or buffers.is_array(value, "numpy") or buffers.is_array(value, "cupy")


def _concatenate(library: Any, shares: list[Any]) -> Any:
    if not shares[0].ndim:
        return library.stack(shares)
    return shares[0] if len(shares) == 1 else library.concatenate(shares)
