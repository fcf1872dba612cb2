"""`--scatter`: a shard of the rows for each GPU, and the results joined again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from gpucells.core.inputs import record
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.cuda.memory import copies
from gpucells.execute.namespace import ABSENT
from gpucells.fanout import rows
from gpucells.model.errors import BadRequest, CannotPlace, GPUCellsError, describe
from gpucells.model.objects import Survey
from gpucells.model.spec import ANY
from gpucells.scheduler.messages import Demand
from gpucells.tensors import buffers
from gpucells.tensors.rebuild import Graph


class Scatter:
    def __init__(self, core: Core, task: Task) -> None:
        """Expects the task's inputs to be final. Raises what rules the scatter out, on any machine."""
        self._core = core
        self._task = task
        self._values = {name: self._input(name) for name in task.spec.scatter}
        self._parts = rows.split(self._common_length(), len(task.demand.slots))
        cell, inspector = task.cell, core.notebook.inspector
        reached = {touch.variable for touch in cell.claims.uses} - {*self._values, *task.spec.copy}
        surveys = {
            name: inspector.survey(core.dependencies.version(cell, name).value) for name in sorted(reached)
        }
        models = {name: found for name, found in surveys.items() if found.modules}
        self._refuse_training(surveys)
        self._refuse_changes()
        with_tensors = (name for name, value in self._values.items() if Graph([value], inspector).buffers)
        self.from_host = frozenset({*with_tensors, *models})
        self.resources = dataclasses.replace(task.spec.resources, device=ANY)
        cell.hints = dataclasses.replace(cell.hints, readonly=(*cell.hints.readonly, *models))
        core.retrace(lambda each: each is cell)

    def _input(self, name: str) -> Any:
        value = self._core.dependencies.version(self._task.cell, name).value
        if value is ABSENT:
            raise BadRequest(f"--scatter names `{name}`, which is not defined.")
        if name in self._task.cell.claims.globals:
            raise CannotPlace(
                f"--scatter cannot give each GPU its own `{name}`: a function reads it as a global. "
                "Pass it as an argument."
            )
        return value

    def _common_length(self) -> int:
        lengths = {name: rows.rows(value) for name, value in self._values.items()}
        for name, length in lengths.items():
            if length is None:
                value = self._values[name]
                what = type(value).__name__ + " with no rows" * (getattr(value, "ndim", None) == 0)
                raise CannotPlace(
                    f"--scatter cannot split `{name}`, of type {what}. Give it tensors, arrays or lists."
                )
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"`{name}` has {length}" for name, length in lengths.items())
            raise CannotPlace(f"--scatter needs the same number of rows in each, and {listed}.")
        return next(iter(lengths.values())) or 0

    def _refuse_training(self, surveys: dict[str, Survey]) -> None:
        backward = self._task.cell.claims.backward
        trained = [
            f"`{name}`"
            for name, found in surveys.items()
            if backward and any(getattr(b, "requires_grad", False) for b in buffers.in_region(found.modules))
        ]
        trained += [
            f"with `{name}`"
            for name, found in surveys.items()
            if any(map(rows.is_optimizer, found.everything.types)) and not found.modules
        ]
        if trained:
            raise CannotPlace(
                f"--scatter cannot train {trained[0]}: each GPU would train a copy of its own. To train on "
                "several GPUs, use `--gpus N` with DataParallel or DistributedDataParallel."
            )

    def _refuse_changes(self) -> None:
        for touch in self._task.cell.claims.changes:
            if touch.variable in self._values and not touch.assumed:
                raise CannotPlace(
                    f"--scatter gives each GPU a copy of its shard of `{touch.variable}`, so changing it "
                    "in place would be lost. Assign the result to a name, and --collect that."
                )

    def shards(self) -> Iterator[tuple[dict[str, Any], Demand]]:
        demand = self._task.demand
        self._task.progress = 0, len(self._parts)
        for part, slot in zip(self._parts, demand.slots, strict=False):
            yield (
                {name: value[part] for name, value in self._values.items()},
                dataclasses.replace(demand, slots=(slot,)),
            )

    def join(self, name: str, values: list[Any]) -> Any:
        counts = [part.stop - part.start for part in self._parts]
        values = self._to_default_gpu(name, values)
        try:
            return rows.join(values, counts)
        except (RuntimeError, ValueError) as error:
            raise GPUCellsError(
                f"The shards of `{name}` could not be joined ({describe(error)}). They must differ only in "
                "their number of rows."
            ) from None

    def _to_default_gpu(self, name: str, values: list[Any]) -> list[Any]:
        """Also the tensors inside lists and objects."""
        task = self._task
        assert task.body is not None
        if task.default_gpu is None:
            return values
        held, graph = task.body.held, Graph([values], self._core.notebook.inspector)
        away = [each for each in graph.buffers if buffers.gpu_of(each) not in (None, task.default_gpu)]
        held.append(graph.buffers)
        if not away:
            return values
        record(task, name, away, task.default_gpu)
        brought = {id(each): copies.copy_to(self._core.cuda, each, task.default_gpu, held) for each in away}
        return list(graph.rebuilder(brought, share_the_rest=True)(values))
