"""A task may run parts of its work as tasks of their own, which take its place in the order of cells."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from typing import Any

from gpucells.analysis.interpreter.world import Trace
from gpucells.analysis.program import Program
from gpucells.core.cells import Cell, Version
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.model.errors import Interruption
from gpucells.model.spec import Hints
from gpucells.scheduler.messages import Submitted


def new_cell(
    core: Core, whole: Task, index: int, program: Program, hints: Hints, values: dict[str, Any]
) -> Cell:
    """`values` are inputs that only this item has."""
    with core.lock:
        number = core.dependencies.next_number()
    cell = Cell(number, f"{whole.cell.name}[{index}]", program.statements, program.displayed, hints)
    cell.parent, cell.index, cell.exported = whole.cell, index, frozenset()
    cell.real_globals, cell.wants_worker = program.real_globals, whole.cell.wants_worker
    own = {name: Version(whole.number, value) for name, value in values.items()}
    cell.inputs = ChainMap(own, whole.cell.inputs)
    return cell


def enqueue(core: Core, whole: Task, item: Task, trace: Trace | None, accepted: Callable[[], None]) -> None:
    """A `trace` stands for its own, if items cannot conflict. `accepted` is called before it can start."""
    cell, body = item.cell, whole.body
    assert body is not None and item.body is not None
    if trace:
        cell.needs = cell.footprint = trace

    def forget() -> None:
        del body.items[item.number]
        whole.cell.items.pop(item.number, None)

    with core.locked_and_traced(None if trace else cell):
        if body.ending:
            raise Interruption
        for feature in core.features:
            feature.queued(item)
        core.live[item.number] = body.items[item.number] = item
        if not trace:
            whole.cell.items[item.number] = cell
        item.body.on_finish.append(forget)
        accepted()
        may_block = not trace or any(feature.may_wait(whole) for feature in core.features)
        demand = None if item.chooses_later else item.demand
        core.tell(Submitted(item.number, demand, may_block=may_block, parent=whole.number))
