"""What views call a MIG slice, since its UUID tells a reader nothing. labextension/src/format.ts agrees."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpucells.model.devices import DeviceInfo

_UUID = re.compile(r"MIG-[0-9a-f-]{36}")
_names: dict[str | None, str] = {}  # by UUID. A slice that is destroyed keeps its name in old runs


def learn(devices: Sequence[DeviceInfo]) -> None:
    """The index counts a GPU's slices, and follows the GPU's own where several are partitioned."""
    gpus = [each for each in devices if not each.parent]
    several = sum(gpu.partitioned for gpu in gpus) > 1
    for number, gpu in enumerate(gpus):
        slices = (each for each in devices if each.parent and each.parent == gpu.uuid)
        for index, each in enumerate(slices):
            if each.uuid:
                _names[each.uuid] = f"{each.profile or 'slice'} #{f'{number}:' * several}{index}"


def name_of(device: DeviceInfo) -> str:
    return _names.get(device.uuid) or device.profile or "profile unknown"


def in_text(text: str) -> str:
    """With a name such as "MIG 2g.10gb #1" for the UUID of each slice that is known."""
    return _UUID.sub(lambda found: f"MIG {_names[found[0]]}" if found[0] in _names else found[0], text)
