"""Which devices CUDA_VISIBLE_DEVICES permits. It does not filter NVML, so it is applied here."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gpucells.cuda.devices.nvml import Found

_INDEX = re.compile(r"\+?\d{1,9}")  # CUDA ignores whatever follows the digits
_OLD_SLICE = re.compile(r"MIG-(GPU-[^/]+)/(\d+/\d+)")


def permitted(setting: str | None, found: Sequence[Found]) -> list[int]:
    """Positions in `found`, in the order that the setting gives. A GPU stands for its slices too."""
    if setting is None:
        return list(range(len(found)))
    named: list[int] = []
    for entry in setting.split(","):
        matches = [at for at, one in enumerate(found) if _names(entry.strip(), one)]
        if len(matches) != 1:
            break  # Slurm numbers slices past the last GPU; that GPU's index has already permitted them
        if matches[0] in named:
            return []
        named += matches
    covered = (
        at
        for chosen in named
        for at, one in enumerate(found)
        if at == chosen or (not found[chosen].is_slice and one.gpu == found[chosen].gpu)
    )
    return list(dict.fromkeys(covered))


def _names(entry: str, one: Found) -> bool:
    if index := _INDEX.match(entry):
        return not one.is_slice and one.gpu == int(index[0])
    if old := _OLD_SLICE.fullmatch(entry):
        return one.instance == old[2] and _begins(one.info.parent, old[1])
    return _begins(one.info.uuid, entry)


def _begins(uuid: str | None, prefix: str) -> bool:
    return uuid is not None and len(prefix) > len("GPU-") and uuid.startswith(prefix[:4] + prefix[4:].lower())
