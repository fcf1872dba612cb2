"""Every GPU and MIG slice: NVML's figures, CUDA's indices, and why a device cannot be used."""

from __future__ import annotations

import os
from dataclasses import replace

from gpucells.cuda.devices.nvml import Driver, Found, Nvml
from gpucells.cuda.devices.ordinals import enumerated, merge
from gpucells.cuda.devices.visibility import permitted
from gpucells.model import forks, slice_names
from gpucells.model.devices import DeviceInfo

_PARTITIONED = "it is in MIG mode, so use its slices"


class Inventory:
    """Safe on any thread. It never raises, imports torch, starts CUDA or creates a context."""

    def __init__(self) -> None:
        self._lock = forks.lock()
        self._nvml = Nvml()
        self._cuda: list[DeviceInfo] = []
        self._setting: str | None = None

    @property
    def knows_cuda(self) -> bool:
        return bool(self._cuda)

    def ask_cuda(self) -> None:
        """Once CUDA has started, its devices are fixed, so it is asked only until it has answered."""
        if not self._cuda:
            self._setting = os.environ.get("CUDA_VISIBLE_DEVICES")
            self._cuda = enumerated()

    def devices(self, ask_cuda: bool = True) -> tuple[DeviceInfo, ...]:
        """Each GPU followed by its slices, with fresh figures. Those that only CUDA knows come last."""
        with self._lock:
            if ask_cuda:
                self.ask_cuda()
            elif not self._cuda:
                self._setting = os.environ.get("CUDA_VISIBLE_DEVICES")
            found, cuda, setting = self._nvml.scan(), self._cuda, self._setting
        order = permitted(setting, found)
        devices = merge(found, cuda, order)
        slice_names.learn(devices)
        hidden = _hidden(found, devices, order)
        why = f"CUDA_VISIBLE_DEVICES='{setting}' does not permit it"
        return tuple(
            replace(device, unusable=_PARTITIONED if device.partitioned else why if at in hidden else None)
            for at, device in enumerate(devices)
        )

    def as_visible_devices(self) -> str | None:
        """A CUDA_VISIBLE_DEVICES that gives another process this one's devices, in this one's order.

        The variable itself may have been changed since CUDA read it.
        """
        ours = sorted((each.index, each.uuid or "") for each in self.devices() if each.index is not None)
        return ",".join(uuid for _, uuid in ours) if all(uuid for _, uuid in ours) else self._setting

    def driver(self) -> Driver:
        with self._lock:
            return self._nvml.driver()

    def close(self) -> None:
        """Let go of NVML for good. Later calls list only what CUDA knows."""
        with self._lock:
            self._nvml.close()


def _hidden(found: list[Found], devices: list[DeviceInfo], order: list[int]) -> set[int]:
    refused = set(range(len(found))) - set(order)
    seen = {at for at in range(len(found)) if devices[at].index is not None}
    whole = {at for at, one in enumerate(found) if not one.is_slice}
    if refused & seen & whole:
        # CUDA numbers unlike GPUs fastest first and NVML by bus, so the indices meant other GPUs.
        refused |= whole
    return refused - seen
