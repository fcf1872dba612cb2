"""Where a task's inputs are, and bringing them to its device."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from gpucells.analysis.fanout_programs import ITEM
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.cuda.memory import copies
from gpucells.execute.namespace import ABSENT
from gpucells.model.claims import Claims
from gpucells.model.devices import gpu_index, gpu_label, needs_worker
from gpucells.model.errors import CannotPlace, describe
from gpucells.model.snapshots import Transfer
from gpucells.model.spec import CPU, PROCESS, RAY
from gpucells.model.units import MIB
from gpucells.scheduler.messages import Demand, Slot
from gpucells.tensors import buffers, proxies
from gpucells.tensors.rebuild import Graph


def to_be_copied(claims: Claims) -> Claims:
    """What must be final before inputs are looked at: the names, and the tensors behind them."""
    wanted = Claims(reads=claims.reads)
    wanted.uses = [touch for touch in claims.uses if next(buffers.in_region(touch.region), None) is not None]
    return wanted


@dataclass(slots=True)
class _Variable:
    on_gpus: dict[int, Any] = field(default_factory=dict)  # the buffers that the task uses, by id
    fixed: str | None = None  # why it cannot be replaced by a copy

    @property
    def devices(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for buffer in self.on_gpus.values():
            sizes[gpu_label(buffers.gpu_of(buffer))] += copies.nbytes(buffer)
        return sizes

    def cost(self, slot: Slot) -> int:
        """The bytes to copy there. Any large copy outweighs the size of a slice."""
        away = 0
        for buffer in self.on_gpus.values():
            remote = proxies.remote_of(buffer)
            places = remote.source.places if remote else {gpu_label(buffers.gpu_of(buffer))}
            away += copies.nbytes(buffer) if places.isdisjoint(slot.devices) else 0
        return away + (away // MIB << 50)


class Inputs:
    def __init__(self, core: Core, task: Task) -> None:
        """Expects the claims of `to_be_copied` to have been waited for."""
        assert task.body is not None
        self._core = core
        self._task = task
        self._body = task.body
        self._variables: dict[str, _Variable] = {}
        self._replicas: list[tuple[str, Any, int | None]] = []
        claims = task.cell.claims
        for touch in claims.uses if task.spec.is_placed or task.spec.backend == RAY else ():
            if touch.variable not in task.spec.copy:
                found = {id(b): b for b in buffers.in_region(touch.region) if self._is_placed(b)}
                if found or touch.variable in task.body.from_host:
                    variable = self._variables.setdefault(touch.variable, _Variable())
                    variable.on_gpus |= found
                    changes = [each for each in claims.changes if each.region.overlaps(touch.region)]
                    if changes and not variable.fixed:
                        variable.fixed = self._why_changed(touch.variable, all(c.assumed for c in changes))
        for name, variable in self._variables.items():
            variable.fixed = variable.fixed or self._why_not_private(name)

    def _is_placed(self, buffer: Any) -> bool:
        in_cluster = self._task.spec.backend == RAY and proxies.remote_of(buffer) is not None
        return in_cluster or buffers.gpu_of(buffer) is not None

    def _why_changed(self, name: str, assumed: bool) -> str:
        if assumed:
            return f"it may be changed in place. If it is only read, add `--readonly {self._shown(name)}`"
        return f"it is changed in place. To change a copy instead, add `--copy {self._shown(name)}`"

    def _why_not_private(self, name: str) -> str | None:
        if self._body.namespace is None:
            return "this cell runs in the foreground, in the notebook's own variables. Move it yourself"
        if name in self._task.cell.claims.globals and self._task.spec.backend != PROCESS:
            return "a function reads it as a global. Pass it as an argument"
        return None

    def _shown(self, name: str) -> str:
        return self._task.spec.item_name if name == ITEM else name

    def narrow(self, demand: Demand) -> Demand:
        """Keep the slots that the inputs allow, and price each by the bytes that would be copied."""
        slots = list(demand.slots)
        for name, variable in self._variables.items():
            devices = variable.devices
            if variable.fixed and devices:
                allowed = [s for s in slots if needs_worker(s.devices[0]) or devices.keys() & s.devices]
                if not allowed:
                    raise CannotPlace(
                        f"`{self._shown(name)}` is on {', '.join(devices)}, so this task cannot run on "
                        f"{slots[0].devices[0]}: {variable.fixed}."
                    )
                slots = allowed
            if len(slots) > 1 and (self._task.cell.parent is None or name == ITEM):
                # What all items read is copied once, which is a small price for using every GPU.
                slots = [dataclasses.replace(slot, cost=slot.cost + variable.cost(slot)) for slot in slots]
        return dataclasses.replace(demand, slots=tuple(self._core.budget.with_enough_memory(slots)))

    def bring(self) -> None:
        """Put copies in the task's namespace."""
        task = self._task
        assert task.slot is not None
        made: list[tuple[str, Any]] = []
        for name, variable in self._variables.items():
            if not variable.fixed:
                made += [(self._shown(name), copy) for copy in self._replicate(name, variable)]
            elif name in self._body.from_host and not variable.on_gpus and task.device != CPU:
                raise CannotPlace(f"`{name}` cannot be copied to {task.device}: {variable.fixed}.")
        if task.spec.copy:
            self._copy_privately(task.spec.copy)
        self._replicas = [(name, copy, buffers.version(copy)) for name, copy in made]

    def check_replicas(self) -> None:
        """After the run: the copies that it was only to read."""
        for name, copy, version in self._replicas:
            if buffers.version(copy) != version:
                raise CannotPlace(
                    f"This task changed `{name}` in a way that could not be seen, and had only a copy of it "
                    f"on {self._task.device}. Add `--writes {name}`, or `--copy {name}` if the change is not "
                    "to last. For a model with batch norm, call `.eval()` first."
                )

    def _value(self, name: str) -> Any:
        value = self._core.dependencies.version(self._task.cell, name).value
        if value is ABSENT:
            raise NameError(f"name {name!r} is not defined", name=name)
        return value

    def _can_go(self, buffer: Any) -> bool:
        return buffers.is_tensor(buffer) or self._task.device != CPU  # CuPy has no host arrays

    def _replicate(self, name: str, variable: _Variable) -> list[Any]:
        task, body = self._task, self._body
        assert task.slot is not None and body.namespace is not None
        here, from_host = task.slot.devices, name in body.from_host and task.device != CPU
        if not from_host and variable.devices.keys() <= set(here):
            return []
        value = self._value(name)
        graph = Graph([value], self._core.notebook.inspector)
        wanted = [b for b in graph.buffers if (from_host or id(b) in variable.on_gpus) and self._can_go(b)]
        if variable.on_gpus and not graph.buffers:
            raise CannotPlace(
                f"`{name}` holds tensors on {', '.join(variable.devices)} inside a function, where they "
                f"cannot be replaced by copies on {task.device}. Pass them as arguments."
            )
        self._core.budget.guard_replicas()
        replacements, new = {}, []
        for buffer in (each for each in wanted if gpu_label(buffers.gpu_of(each)) not in here):
            copy, is_new = self._core.budget.replicas.get(buffer, gpu_index(task.device), body.held)
            replacements[id(buffer)] = copy
            new += [buffer] if is_new else []
        if len(new) < len(replacements):
            task.note(f"It reused a copy of `{self._shown(name)}` that was already on {task.device}.")
        record(task, self._shown(name), new, gpu_index(task.device))
        self._substitute({name: value}, graph, replacements, share_the_rest=True)
        return list(replacements.values())

    def _copy_privately(self, names: tuple[str, ...]) -> None:
        """All at once, so that a copied optimizer trains the copied model."""
        task, inspector, target = self._task, self._core.notebook.inspector, gpu_index(self._task.device)
        for name in names:
            if why := self._why_not_private(name):
                raise CannotPlace(f"--copy cannot replace `{name}`: {why}.")
        values = {name: self._value(name) for name in names}
        replacements: dict[int, Any] = {}
        for name, value in values.items():
            graph = Graph([value], inspector)
            new = [b for b in graph.buffers if id(b) not in replacements and self._can_go(b)]
            for buffer in new:
                replacements[id(buffer)] = copies.copy_to(self._core.cuda, buffer, target, self._body.held)
            record(task, name, new, target)
            if not graph.buffers and target is not None:
                task.note(f"`{name}` holds no tensor or CuPy array, so --copy left it on the host.")
        self._substitute(values, graph, replacements, share_the_rest=False)

    def _substitute(
        self, values: dict[str, Any], graph: Graph, replacements: dict[int, Any], share_the_rest: bool
    ) -> None:
        assert self._body.namespace is not None
        self._body.held.append(replacements)
        rebuild = graph.rebuilder(replacements, share_the_rest)
        for name, value in values.items():
            try:
                self._body.namespace.substitute(name, rebuild(value))
            except Exception as error:
                raise CannotPlace(
                    f"`{self._shown(name)}` cannot be copied ({describe(error)}). Give its tensors "
                    "variables of their own."
                ) from None


def record(task: Task, name: str, copied: list[Any], target: int | None) -> None:
    sizes: Counter[int | None] = Counter()
    for buffer in copied:
        sizes[buffers.gpu_of(buffer)] += copies.nbytes(buffer)
    for source, size in sizes.items():
        route = copies.route(source, target)
        task.add_transfer(Transfer(name, size, route, gpu_label(source), gpu_label(target), time.time()))
