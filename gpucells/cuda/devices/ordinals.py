"""The devices that this process's CUDA enumerates, and which of NVML's each one is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpucells.cuda.devices.nvml import Found
from gpucells.model.devices import DeviceInfo, profile_in
from gpucells.patching.patches import loaded

_SIZE_TOLERANCE = 0.1  # NVML's total includes what the driver reserves, and CUDA's does not


def enumerated() -> list[DeviceInfo]:
    """CUDA's devices in order, or none if it has not started. Starts nothing."""
    torch = loaded("torch")
    try:
        count = torch.cuda.device_count() if torch and torch.cuda.is_initialized() else 0
    except Exception:
        return []
    return [_describe(torch, index) for index in range(count)]


def _describe(torch: Any, index: int) -> DeviceInfo:
    try:
        properties = torch.cuda.get_device_properties(index)
    except Exception:
        return DeviceInfo(None, None, index=index)
    profile = profile_in(properties.name)
    uuid = getattr(properties, "uuid", None)
    return DeviceInfo(
        properties.name,
        f"{'MIG' if profile else 'GPU'}-{uuid}" if uuid else None,
        profile,
        properties.total_memory or None,
        index=index,
        multiprocessors=properties.multi_processor_count or None,
    )


def merge(found: Sequence[Found], cuda: Sequence[DeviceInfo], order: Sequence[int]) -> list[DeviceInfo]:
    """`found` with CUDA's indices and figures, then the CUDA devices that NVML did not list.

    `order` has the positions in `found` that CUDA is expected to use, and settles what UUIDs cannot.
    """
    merged = [one.info for one in found]
    free = [at for at in dict.fromkeys([*order, *range(len(found))]) if not merged[at].partitioned]
    # Those that a UUID settles go first, so that a guess cannot take their place.
    for device in sorted(
        cuda, key=lambda device: not any(_same(device.uuid, merged[at].uuid) for at in free)
    ):
        exact = [at for at in free if _same(device.uuid, merged[at].uuid)]
        likely = exact or [at for at in free if _could_be(device, found[at])]
        device = _with_own_uuid(device, cuda, found)
        if not likely:
            merged.append(device)
            continue
        free.remove(at := likely[0])
        known = merged[at]
        merged[at] = replace(
            known,
            index=device.index,
            name=known.name or device.name,
            uuid=known.uuid or device.uuid,
            profile=profile_in(known.name) or device.profile or known.profile,
            total_bytes=known.total_bytes or device.total_bytes,
            multiprocessors=device.multiprocessors or known.multiprocessors,
        )
    return merged


def _same(first: str | None, second: str | None) -> bool:
    """Whether two UUIDs are known and equal but for `GPU-` or `MIG-`, which torch does not give."""
    return first is not None and second is not None and first[4:] == second[4:]


def _could_be(device: DeviceInfo, one: Found) -> bool:
    info = one.info
    if device.uuid and info.uuid and not _same(device.uuid, info.parent):
        return False
    if device.name and info.name and device.profile and device.profile != info.profile:
        return False
    if device.profile and not one.is_slice:
        return False
    if device.multiprocessors and info.multiprocessors not in (None, device.multiprocessors):
        return False
    if device.total_bytes and info.total_bytes:
        return abs(device.total_bytes - info.total_bytes) <= _SIZE_TOLERANCE * info.total_bytes
    return True


def _with_own_uuid(device: DeviceInfo, cuda: Sequence[DeviceInfo], found: Sequence[Found]) -> DeviceInfo:
    """For a slice, torch may give the UUID of its GPU, which must not pass for the slice's."""
    parents = [one.info.uuid for one in found if one.info.partitioned]
    if parent := next((uuid for uuid in parents if _same(device.uuid, uuid)), None):
        return replace(device, uuid=None, parent=parent)
    shared = sum(_same(device.uuid, other.uuid) for other in cuda) > 1
    parent = parents[0] if device.profile and len(parents) == 1 else None
    return replace(device, uuid=None if shared else device.uuid, parent=parent)
