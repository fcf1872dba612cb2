"""Which of the storages that can move should: the least recently used, and no more than is needed."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpucells.cuda.memory import allocator
from gpucells.patching.patches import loaded

_HOST_SHARE = 0.8  # of the host's free memory. The system ends a process that takes it all


class Group(NamedTuple):
    """Storages that give room only if they all move."""

    storages: list[int]
    gain: int  # bytes


def groups(index: int, spans: dict[int, tuple[int, int]]) -> Iterator[Group]:
    """Of these storages, by their spans. torch can give a segment back only when all of it is free."""
    if allocator.backend() != "native":
        yield from (Group([key], end - start) for key, (start, end) in spans.items())
        return
    by_address = {start: key for key, (start, _) in spans.items()}
    for segment in loaded("torch").cuda.memory_snapshot(include_traces=False):
        if segment["device"] != index or any(segment["segment_pool_id"]):
            continue
        used = {b["address"]: b["size"] for b in segment["blocks"] if b["state"] == "active_allocated"}
        if segment["is_expandable"]:  # which gives back page by page
            yield from (Group([by_address[at]], size) for at, size in used.items() if at in by_address)
        elif used and used.keys() <= by_address.keys():
            yield Group([by_address[at] for at in used], segment["total_size"])


def choose(candidates: list[Group], last_use: Callable[[int], tuple[int, int]], needed: int) -> list[Group]:
    """All of them if that is not enough."""
    chosen, excess = [], -needed
    for group in sorted(candidates, key=lambda group: max(map(last_use, group.storages))):
        if excess >= 0:
            break
        chosen.append(group)
        excess += group.gain
    kept = []
    for group in reversed(chosen):  # a large one may have made smaller ones before it needless
        if group.gain <= excess:
            excess -= group.gain
        else:
            kept.append(group)
    return kept[::-1]


def host_room() -> int:
    """Where the system does not say, an allocation that is too large fails by itself."""
    free = sys.maxsize
    with contextlib.suppress(OSError):
        free = _figure(Path("/proc/meminfo"), "MemAvailable:") << 10
    with contextlib.suppress(OSError, ValueError):  # a container's limit, which may be "max"
        group = Path("/sys/fs/cgroup")
        free = min(free, int((group / "memory.max").read_text()) - _figure(group / "memory.stat", "anon"))
    return int(free * _HOST_SHARE)


def _figure(file: Path, label: str) -> int:
    return int(re.findall(rf"^{label} +(\d+)", file.read_text(), re.MULTILINE)[0])
