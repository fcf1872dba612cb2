"""What NVML says about every GPU and slice. Any call may fail, and its figure is then None."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gpucells.model.devices import DeviceInfo, profile_in

_SLOTS = 8  # how many to try when NVML will not say
_P2P_READ = 0  # pynvml's constant for this is a tuple, by accident
_P2P_OK = 0


@dataclass(frozen=True, slots=True)
class Found:
    """A device, and the other names that CUDA_VISIBLE_DEVICES has for it."""

    info: DeviceInfo
    gpu: int  # NVML's index of the GPU that it is, or is a slice of
    is_slice: bool = False
    instance: str | None = None  # "<GPU instance>/<compute instance>"


@dataclass(frozen=True, slots=True)
class Driver:
    version: str | None = None
    cuda: tuple[int, int] | None = None  # the newest CUDA that it supports
    problem: str | None = None  # why NVML did not start, as the name of its error


class Nvml:
    """One use of the library, started on demand. The caller serialises its calls."""

    def __init__(self) -> None:
        self._library: Any = None
        self._problem: str | None = None
        self._closed = False
        # Keyed by UUID: handles go stale and are reused after repartitioning, so none is kept.
        self._facts: dict[tuple[object, ...], Any] = {}

    def driver(self) -> Driver:
        self._start()
        cuda = self._ask("SystemGetCudaDriverVersion")
        newest = (cuda // 1000, cuda % 1000 // 10) if cuda else None
        return Driver(self._ask("SystemGetDriverVersion"), newest, self._problem)

    def scan(self) -> list[Found]:
        """Every GPU, each followed by its slices."""
        self._start()
        found: list[Found] = []
        whole: dict[str, Any] = {}
        for gpu in range(self._ask("DeviceGetCount") or 0):
            if (handle := self._ask("DeviceGetHandleByIndex", gpu)) is None:
                found.append(Found(DeviceInfo(None, None), gpu))
                continue
            info = self._describe(handle)
            slices = [self._slice(part, gpu, info.uuid) for part in self._slice_handles(handle)]
            mode = self._ask("DeviceGetMigMode", handle)
            if slices or (mode and mode[0]):
                info = replace(info, partitioned=True)
            else:
                rates = self._ask("DeviceGetUtilizationRates", handle)
                info = replace(info, utilization=getattr(rates, "gpu", None))
                if info.uuid:
                    whole[info.uuid] = handle
            found += [Found(info, gpu), *slices]
        return [replace(one, info=replace(one.info, peers=self._peers(one.info, whole))) for one in found]

    def close(self) -> None:
        self._ask("Shutdown")
        self._library, self._closed = None, True

    def _start(self) -> None:
        if self._library or self._problem or self._closed:
            return
        try:
            import pynvml

            pynvml.nvmlInit()
        except Exception as error:
            self._problem = type(error).__name__.removeprefix("NVMLError_")
        else:
            self._library = pynvml

    def _ask(self, call: str, *arguments: object) -> Any:
        try:
            return getattr(self._library, f"nvml{call}")(*arguments) if self._library else None
        except Exception:  # not only NVMLError: an old pynvml lacks calls, and a name may not decode
            return None

    def _fact(self, uuid: object, call: str, *arguments: object) -> Any:
        """An answer that cannot change for this UUID. A failure is asked again."""
        if (answer := self._facts.get((uuid, call))) is None:
            answer = self._ask(call, *arguments)
            if uuid:
                self._facts[uuid, call] = answer
        return answer

    def _describe(self, handle: object) -> DeviceInfo:
        uuid = self._ask("DeviceGetUUID", handle)
        info = DeviceInfo(self._fact(uuid, "DeviceGetName", handle), uuid)
        memory = self._ask("DeviceGetMemoryInfo", handle)
        if memory is None or not memory.total:  # a GPU that shares the host's memory may report 0
            return info
        return replace(info, total_bytes=memory.total, used_bytes=memory.used)

    def _slice_handles(self, handle: object) -> list[object]:
        slots = self._ask("DeviceGetMaxMigDeviceCount", handle)
        tried = range(_SLOTS if slots is None else slots)
        handles = (self._ask("DeviceGetMigDeviceHandleByIndex", handle, slot) for slot in tried)
        return [part for part in handles if part is not None]

    def _slice(self, handle: object, gpu: int, parent: str | None) -> Found:
        info = self._describe(handle)
        attributes = self._fact(info.uuid, "DeviceGetAttributes", handle)
        info = replace(
            info,
            parent=parent,
            profile=profile_in(info.name) or _profile_from(attributes),
            multiprocessors=getattr(attributes, "multiprocessorCount", None) or None,
        )
        ids = [self._ask(f"DeviceGet{kind}InstanceId", handle) for kind in ("Gpu", "Compute")]
        return Found(info, gpu, is_slice=True, instance=None if None in ids else f"{ids[0]}/{ids[1]}")

    def _peers(self, info: DeviceInfo, whole: dict[str, Any]) -> tuple[str, ...]:
        if info.uuid is None or info.uuid not in whole:
            return ()
        return tuple(
            other
            for other, handle in whole.items()
            if other != info.uuid
            if self._fact((info.uuid, other), "DeviceGetP2PStatus", whole[info.uuid], handle, _P2P_READ)
            == _P2P_OK
        )


def _profile_from(attributes: Any) -> str | None:
    """A profile's name rounds its memory up, by a little more than this on some GPUs."""
    if attributes is None or not attributes.gpuInstanceSliceCount:
        return None
    size = f"{attributes.gpuInstanceSliceCount}g.{math.ceil(attributes.memorySizeMB / 1024)}gb"
    return profile_in(f"{attributes.computeInstanceSliceCount}c.{size}")
