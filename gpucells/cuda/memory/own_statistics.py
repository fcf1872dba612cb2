"""torch's memory statistics are per device. Asked in a task, they leave out the other running tasks."""

from __future__ import annotations

from typing import Any

from gpucells.cuda.memory.meters import Meter, Meters
from gpucells.isolation.compiled import never_compiled
from gpucells.model import forks
from gpucells.model.context import current_task
from gpucells.patching.patches import Patches


def _meter_if_overlapped() -> Meter | None:
    task = current_task()
    return task.meter if task and task.meter and task.meter.overlapped and not forks.in_child() else None


def divide(torch: Any, patches: Patches, meters: Meters, shielded: Any) -> None:
    """`shielded` runs our code where a cancellation cannot land."""
    read, reset = torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats

    @never_compiled
    def read_own(index: int) -> Any:
        if (meter := _meter_if_overlapped()) is None:
            return read(index)
        others, stats = shielded(lambda: meters.others_on(index, meter)), read(index)
        for figures in (stats[f"{name}_bytes"]["all"] for name in ("allocated", "active", "requested")):
            figures["current"] = max(0, figures["current"] - others)
            figures["peak"] = figures["current"] + max(0, meter.torch_peaks[index] - meter.torch_on(index))
        return stats

    @never_compiled
    def reset_own(index: int) -> None:
        if (task := current_task()) and (meter := task.meter) and not forks.in_child():
            shielded(meters.sample)
            meter.torch_peaks[index] = meter.torch_on(index)
        reset(index)

    patches.set(torch._C, "_cuda_memoryStats", read_own)
    patches.set(torch._C, "_cuda_resetPeakMemoryStats", reset_own)
