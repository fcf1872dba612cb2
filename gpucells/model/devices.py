"""GPUs and MIG slices, and how users name them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

_PROFILE = re.compile(r"(?:(\d+)c\.)?(\d+)g\.(\d+)gb((?:[+.-][a-z]+)*)")
_KUBERNETES = "nvidia.com/mig-"

MOST_WORKERS = max(8, os.cpu_count() or 1)  # that run on one device, and that idle there with no results


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A GPU or a MIG slice. A figure that the driver will not give is None, never zero."""

    name: str | None
    uuid: str | None
    profile: str | None = None  # None for a whole GPU
    total_bytes: int | None = None
    used_bytes: int | None = None
    utilization: int | None = None  # percent
    index: int | None = None  # N in cuda:N, if this process's CUDA sees it
    parent: str | None = None  # the UUID of a slice's GPU
    partitioned: bool = False  # a GPU in MIG mode, which runs work only on its slices
    multiprocessors: int | None = None
    peers: tuple[str, ...] = ()  # the UUIDs of the GPUs that it can copy to directly
    unusable: str | None = None  # why no task can run on it


def profile_of(text: str) -> str | None:
    """The MIG profile that this spells, as NVML writes it. None if it is not one."""
    found = _PROFILE.fullmatch(text.lower().removeprefix(_KUBERNETES))
    if found is None:
        return None
    compute, slices, size, suffix = found.groups()
    part = f"{compute}c." if compute and compute != slices else ""
    return f"{part}{slices}g.{size}gb" + re.sub(r"^\.", "+", suffix)


def profile_in(name: str | None) -> str | None:
    """The profile that ends a slice's name, as in "NVIDIA H100 80GB HBM3 MIG 1g.10gb"."""
    return profile_of(name.strip().rpartition(" ")[2]) if name else None


def gpu_label(index: int | None) -> str:
    return "cpu" if index is None else f"cuda:{index}"


def gpu_index(label: str) -> int | None:
    """None for the CPU, and for a device that this process's CUDA does not see."""
    return int(label.removeprefix("cuda:")) if label.startswith("cuda:") else None


def needs_worker(label: str) -> bool:
    return label not in ("cpu", "any") and gpu_index(label) is None
