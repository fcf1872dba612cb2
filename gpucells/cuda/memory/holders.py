"""The report on who held a GPU's memory when a task ran out."""

from __future__ import annotations

from typing import NamedTuple

from gpucells.cuda.memory import cupy_pool, holdings, readings
from gpucells.cuda.memory.budget import Budget
from gpucells.cuda.memory.meters import Meter
from gpucells.model.devices import gpu_index, gpu_label, needs_worker
from gpucells.model.units import size_option, size_text

_LISTED = 8


class OtherTask(NamedTuple):
    label: str
    meter: Meter
    is_waiting: bool


class DeviceState(NamedTuple):
    device: str
    total: int
    others: list[OtherTask]
    variables: list[holdings.Piece]
    kept_by_workers: int
    copied_by_workers: int  # the part of that which is also somewhere else


def explain_out_of_memory(
    error: BaseException, task: int, meter: Meter, state: DeviceState, budget: Budget
) -> tuple[str, int]:
    """The report, and the bytes that the task needs."""
    budget.meters.sample(exact=True)
    device = state.device
    own = meter.current_on(device)
    needed = max(meter.peak, own + readings.asked_for(str(error)), 1)
    others = [(size, other) for other in state.others if (size := other.meter.current_on(device))]
    others.sort(key=lambda pair: -pair[0])
    held = [("this task", own)]
    held += _few([(other.label, size) for size, other in others], "tasks")
    variables = [each for each in holdings.apportion(state.variables) if each.device == device]
    held += _few([(each.holder("`"), each.nbytes) for each in variables], "variables")
    named = sum(size for block, size, _ in state.variables if block.device == device and block.start > 0)
    if (rest := _apart_from_tasks(device, budget) - named) >= holdings.WORTH_LISTING:
        held.append((holdings.UNNAMED, rest))
    if dropped := budget.dropped_for(task):
        held.append(("copies of earlier tasks' inputs, which have now been dropped", dropped))
    if copies := state.copied_by_workers:
        held.append(("copies that workers keep of variables, until those change or are deleted", copies))
    # This task's worker has by now freed all but its results.
    in_workers = state.kept_by_workers + budget.meters.in_workers(device) - meter.in_worker_on(device)
    if (outside := budget.outside_the_kernel(device) - in_workers) > 0:
        held.append(("CUDA itself and other processes", outside))

    option = f"`--mem {size_option(needed)}`"
    if needed > min(state.total, budget.after_running_tasks(device) + dropped) or not (others or dropped):
        advice = "Waiting would not help: use less, as with a smaller batch, or delete variables."
    elif not others:
        advice = f"Run it again. With {option}, such copies are dropped in time."
    elif all(other.is_waiting for _, other in others):
        advice = (
            f"Those tasks wait for earlier ones, and keep their memory meanwhile. Add {option} here and "
            "--mem to them, or give them --after."
        )
    else:
        advice = f"Add {option}, and it will wait its turn."
    lines = [f"Memory on {device} is held by:", *(f"  {who}: {size_text(size)}" for who, size in held)]
    return "\n".join([*lines, f"This task needs at least {size_text(needed)}. {advice}"]), needed


def short_of_memory(error: BaseException, placed_on: str) -> str:
    index = readings.failed_on(str(error))
    is_renumbered = needs_worker(placed_on) and hasattr(error, "_cell_line")  # it was raised in the worker
    return placed_on if index is None or is_renumbered else gpu_label(index)


def _apart_from_tasks(device: str, budget: Budget) -> int:
    """What the kernel has allocated there, other than for running tasks."""
    if (index := gpu_index(device)) is None or not (pool := (budget.meters.pools() or {}).get(index)):
        return 0
    in_use, _ = cupy_pool.figures(index) or (0, 0)
    return pool.others + in_use - sum(budget.meters.cupy_blocks()[index].values())


def _few(holders: list[tuple[str, int]], kind: str) -> list[tuple[str, int]]:
    rest = holders[_LISTED:]
    if len(rest) < 2:
        return holders
    return [*holders[:_LISTED], (f"{len(rest)} more {kind}", sum(size for _, size in rest))]
