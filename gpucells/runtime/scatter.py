"""`--scatter`: a share of the rows for each GPU, and the results joined again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from gpucells.adapters import buffers, copies, shares
from gpucells.execution.namespace import ABSENT
from gpucells.model.errors import CannotPlace
from gpucells.model.objects import Survey
from gpucells.model.spec import ANY
from gpucells.runtime.inputs import record
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task
from gpucells.scheduler.messages import Demand


class Scatter:
    def __init__(self, shared: Shared, task: Task) -> None:
        """Expects the task's inputs to be final. Raises what rules the scatter out, on any machine."""
        self._shared = shared
        self._task = task
        self._values = {name: self._input(name) for name in task.spec.scatter}
        self._rows = self._common_length()
        cell, inspector = task.cell, shared.notebook.inspector
        reached = {touch.variable for touch in cell.claims.uses} - {*self._values, *task.spec.copy}
        surveys = {
            name: inspector.survey(shared.ledger.version(cell, name).value) for name in sorted(reached)
        }
        models = {name: found for name, found in surveys.items() if found.modules}
        self._refuse_changes(models)
        self.from_host = frozenset({*self._values, *models})
        self.resources = dataclasses.replace(task.spec.resources, device=ANY)
        with shared.lock:
            cell.hints = dataclasses.replace(cell.hints, readonly=(*cell.hints.readonly, *models))
            cell.needs = None

    def _input(self, name: str) -> Any:
        value = self._shared.ledger.version(self._task.cell, name).value
        if value is ABSENT:
            raise NameError(f"name {name!r} is not defined", name=name)
        if name in self._task.cell.claims.globals:
            raise CannotPlace(
                f"--scatter cannot give each GPU its own `{name}`: a function reads it as a global. "
                "Pass it as an argument."
            )
        return value

    def _common_length(self) -> int:
        lengths = {name: shares.rows(value) for name, value in self._values.items()}
        for name, length in lengths.items():
            if length is None:
                raise CannotPlace(
                    f"--scatter cannot split `{name}`, a {type(self._values[name]).__name__} with no rows. "
                    "Give it tensors, arrays or lists."
                )
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
            raise CannotPlace(f"--scatter needs the same number of rows in each, and {listed}.")
        return next(iter(lengths.values())) or 0

    def _refuse_changes(self, models: dict[str, Survey]) -> None:
        claims = self._task.cell.claims
        for name, found in models.items():
            trainable = any(
                getattr(each, "requires_grad", False) for each in buffers.in_region(found.modules)
            )
            if claims.backward and trainable:
                raise CannotPlace(
                    f"--scatter cannot train `{name}`: each GPU would train a copy of its own. To train on "
                    "several "
                    "GPUs, use `--gpus N` with DataParallel or DistributedDataParallel."
                )
        for touch in claims.changes:
            if touch.variable in self._values and not touch.assumed:
                raise CannotPlace(
                    f"--scatter gives each GPU a copy of its share of `{touch.variable}`, so changing it "
                    "in place "
                    "would be lost. Assign the result to a name, and --collect that."
                )

    def shares(self) -> Iterator[tuple[dict[str, Any], Demand]]:
        demand = self._task.demand
        parts = shares.split(self._rows, len(demand.seats))
        self._task.progress = 0, len(parts)
        for part, seat in zip(parts, demand.seats, strict=False):
            yield (
                {name: value[part] for name, value in self._values.items()},
                dataclasses.replace(demand, seats=(seat,)),
            )

    def join(self, name: str, values: list[Any]) -> Any:
        task = self._task
        assert task.body is not None
        held = task.body.held
        held.append(values)

        def bring(buffer: Any) -> Any:
            if buffers.gpu_of(buffer) in (None, task.home):
                return buffer
            record(task, name, [buffer], task.home)
            return copies.copy_to(self._shared.cuda, buffer, task.home, held)

        try:
            return shares.join(values, bring)
        except (RuntimeError, ValueError) as error:
            error.add_note(
                f"The shares of `{name}` could not be joined. They must differ only in their rows."
            )
            raise
