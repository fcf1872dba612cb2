"""Streams that are confined to some of a GPU's multiprocessors, through green contexts.

torch's own green contexts each split the device afresh, so they overlap. Here a device is split once,
into the smallest groups that it allows, and a context is made of some of those groups.
"""

from __future__ import annotations

import importlib
from typing import Any

from gpucells.model.errors import BadRequest


def call(name: str, *arguments: object) -> list[Any]:
    """A function of the CUDA driver. Raises RuntimeError if it fails or is missing."""
    status, *results = getattr(driver(), name)(*arguments)
    if int(status):
        raise RuntimeError(f"{name} gave {getattr(status, 'name', status)}")
    return list(results)


def driver() -> Any:
    return importlib.import_module("cuda.bindings.driver")


class Split:
    def __init__(self, index: int) -> None:
        try:
            (self._device,) = call("cuDeviceGet", index)
            kind = driver().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            (whole,) = call("cuDeviceGetDevResource", self._device, kind)
            # The driver rounds a group up to the smallest size that the GPU allows.
            groups, count, _ = call("cuDevSmResourceSplitByCount", whole.sm.smCount, whole, 0, 2)
        except ImportError:
            raise BadRequest("--sms needs the package cuda-bindings. Install it, or remove --sms.") from None
        except (AttributeError, RuntimeError) as error:
            raise BadRequest(_unsupported(error)) from None
        if not count:
            raise BadRequest(_unsupported("its multiprocessors cannot be split"))
        self._groups = groups[:count]
        self._contexts: list[Any] = []  # never destroyed: torch's allocator remembers their streams
        self.count = int(count)
        self.group_size = int(self._groups[0].sm.smCount)

    def groups_for(self, sms: int) -> int:
        return -(-sms // self.group_size)

    def stream(self, groups: frozenset[int], priority: int) -> int:
        """The handle of a new stream that runs on these groups alone."""
        try:
            resources = [self._groups[group] for group in sorted(groups)]
            (description,) = call("cuDevResourceGenerateDesc", resources, len(resources))
            flags = int(driver().CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
            (context,) = call("cuGreenCtxCreate", description, self._device, flags)
            self._contexts.append(context)
            flags = int(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
            return int(call("cuGreenCtxStreamCreate", context, flags, priority)[0])
        except (AttributeError, RuntimeError) as error:
            raise BadRequest(_unsupported(error)) from None


def _unsupported(error: Exception | str) -> str:
    return (
        f"--sms needs green contexts, which this driver or GPU does not give ({error}). "
        "Update the driver to CUDA 12.8 or newer, or remove --sms."
    )
