"""Who holds a GPU's memory."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gpucells.adapters import memory
from gpucells.model.devices import gpu_index
from gpucells.model.snapshots import Holding
from gpucells.model.units import size_option, size_text
from gpucells.runtime import reasons
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task

_HISTORY = re.compile(r"_+|_i+\d*|_[idoh]h|In|Out")
_RESULT = re.compile(r"_(\d+)")
_LISTED = 8


def variables(shared: Shared) -> list[Holding]:
    """The notebook's variables that hold GPU memory, largest first."""
    return memory.holdings(_named(shared.ledger.namespace), shared.notebook.inspector)


def _named(namespace: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    results = []
    for name, value in namespace.copy().items():
        if found := _RESULT.fullmatch(name):
            results.append((f"Out[{found[1]}]", value))
        elif not _HISTORY.fullmatch(name):
            yield name, value
    yield from results  # last, so that they are blamed only for what nothing else holds


def explain_out_of_memory(shared: Shared, task: Task, error: BaseException) -> str:
    device, index = task.device, gpu_index(task.device)
    assert task.body is not None and task.body.meter is not None and index is not None
    shared.budget.meters.sample()
    meter = task.body.meter
    task.usage.needed = max(task.usage.needed, meter.peak, meter.current + memory.asked_for(str(error)))
    with shared.lock:
        holding = [
            (other.body.meter.current, other)
            for other in shared.live.values()
            if other is not task and other.device == device and other.body and other.body.meter
        ]
    holding = sorted((pair for pair in holding if pair[0]), key=lambda pair: -pair[0])
    lines = [f"Memory on {device} is held by:", f"  this task: {size_text(meter.current)}"]
    lines += [f"  {reasons.label(other.cell.name)}: {size_text(size)}" for size, other in holding[:_LISTED]]
    held = [each for each in variables(shared) if each.device == device]
    for each in held[:_LISTED]:
        also = f" (also {', '.join(f'`{name}`' for name in each.aliases[:3])})" if each.aliases else ""
        lines.append(f"  `{each.name}`{also}: {size_text(each.nbytes)}")
    needed = max(task.usage.needed, 1)
    if needed + sum(each.nbytes for each in held) > shared.cuda.total_memory(index) or not holding:
        advice = "Waiting would not help: use less, as with a smaller batch, or delete variables."
    elif all(other.current_wait for _, other in holding):
        advice = (
            "Those tasks wait for earlier ones, and keep their memory meanwhile. Add `--mem "
            f"{size_option(needed)}` "
            "here and --mem to them, or give them --after."
        )
    else:
        advice = f"Add `--mem {size_option(needed)}`, and it will wait its turn."
    return "\n".join([*lines, f"This task needs at least {size_text(needed)}. {advice}"])
