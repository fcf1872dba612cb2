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


def join(shards: list[Any], counts: list[int]) -> Any:
    """Concatenate what has rows, join records field by field, and list anything else.

    `counts` are the rows that each shard was given. Its buffers must be on one device by now.
    """
    first = shards[0]
    if all(map(buffers.is_tensor, shards)):
        return _concatenate(loaded("torch"), shards)
    for library in ("cupy", "numpy"):
        if all(buffers.is_array(shard, library) for shard in shards):
            return _concatenate(loaded(library), shards)
    if any(type(shard) is not type(first) for shard in shards):
        return shards
    if isinstance(first, dict):
        return _join_dicts(shards, counts)
    if isinstance(first, tuple) and hasattr(first, "_make"):
        return first._make(join(list(field), counts) for field in zip(*shards, strict=True))
    if type(first) is tuple and any(map(_is_buffer, first)) and len(set(map(len, shards))) == 1:
        if not _has_an_entry_per_row(shards, counts):
            return tuple(join(list(field), counts) for field in zip(*shards, strict=True))
    return type(first)(itertools.chain.from_iterable(shards)) if type(first) in (list, tuple) else shards


def _join_dicts(shards: list[dict[Any, Any]], counts: list[int]) -> Any:
    by_row = _has_an_entry_per_row((shard.values() for shard in shards), counts)
    if (len(shards) > 1 or not by_row) and all(shard.keys() == shards[0].keys() for shard in shards):
        return {key: join([shard[key] for shard in shards], counts) for key in shards[0]}
    merged = {key: value for shard in shards for key, value in shard.items()}
    return merged if len(merged) == sum(map(len, shards)) else shards


def _has_an_entry_per_row(shards: Iterable[Any], counts: list[int]) -> bool:
    """As `{word: vector}` has, and `(logits, labels)` has not, even for two rows."""
    pairs = list(zip(shards, counts, strict=True))
    return all(len(shard) == count for shard, count in pairs) and not all(
        count in map(rows, shard) for shard, count in pairs
    )


def _is_buffer(value: object) -> bool:
    return buffers.is_tensor(value) or buffers.is_array(value, "numpy") or buffers.is_array(value, "cupy")


def _concatenate(library: Any, shards: list[Any]) -> Any:
    if not shards[0].ndim:
        return library.stack(shards)
    return shards[0] if len(shards) == 1 else library.concatenate(shards)
