"""Which variables a task in a worker needs, and when each may be taken from the notebook."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gpucells.analysis.fanout_programs import ITEM
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.core.waits import TaskWaiter
from gpucells.execute.namespace import ABSENT
from gpucells.model import bytecode
from gpucells.model.claims import Cause, Claims, Touch
from gpucells.model.objects import Region
from gpucells.model.shallow import attributes
from gpucells.serialize.pickler import TravelError
from gpucells.workers.kernel_side.exchange import refusal
from gpucells.workers.modules.code import is_own_source
from gpucells.workers.modules.members import Address, classes_of, of_own_holder
from gpucells.workers.object_table import ObjectTable


class WorkerInputs:
    """Each variable is given once. It is then the worker's copy that counts."""

    def __init__(self, core: Core, task: Task) -> None:
        assert task.body is not None
        self._core = core
        self._task = task
        self._body = task.body
        self._waits = TaskWaiter.of(task)
        self._given: set[str] = set()

    def copies(self) -> dict[str, Any]:
        """The inputs that the task is to have its own copies of."""
        if names := {*self._task.spec.copy, *self._body.from_host}:
            self._waits.await_claims(lambda _: Claims(reads=names))
        return self._values(names)

    def at_start(self) -> dict[str, Any]:
        """The inputs that need no wait. The others are checked now, so that nothing runs in vain."""
        found = set()
        for name, causes in self._waits.causes(self._claims_of_inputs).items():
            if not causes:
                found.add(name)
            elif Cause.SETS not in causes:
                self._check(name, self._value(name))
        return self._values(found | self._reads(0))

    def _claims_of_inputs(self) -> dict[str, Claims]:
        wanted = {name: self._waits.whole(name) for name in self._reads(None) - self._given}
        for name, claims in wanted.items():
            claims.absorb(self._state_of(_defining_module(self._value(name))))
        return wanted

    def _value(self, name: str) -> Any:
        return self._core.dependencies.version(self._task.cell, name).value

    def for_statement(self, index: int) -> dict[str, Any]:
        return self._values(self._reads(index))

    def on_demand(self, name: str) -> dict[str, Any] | None:
        """For a name that the task has turned out not to bind itself. None if it does not exist."""
        if name in self._task.cell.inputs:
            return None if self._waits.fetch(name) is ABSENT else self._values({name})
        value = self._core.dependencies.current(name).value  # which only pickle asks for
        return self._values({name}) if isinstance(value, type | FunctionType) else None

    def globals_of(self, codes: Iterable[CodeType]) -> dict[str, Any]:
        """For the notebook's functions that a module holds, which the cell need not mention."""
        steps = (step for code in codes for step in bytecode.instructions(code))
        return self._values({step.argval for step in steps if step.opname in bytecode.GLOBAL_READS})

    def await_modules(self, names: list[str]) -> None:
        """Return once no earlier task can still change these modules of the user's."""
        if names:
            self._waits.await_claims(lambda _: self._state_of(names))
            self._waits.await_whole(set())

    def _state_of(self, modules: list[str]) -> Claims:
        """Only to wait on: it holds no object, so that none is watched for changes."""
        claims, earlier = Claims(packages=set(modules)), self._core.earlier(self._task.cell)
        for name in modules if earlier else ():
            holders = [module := sys.modules[name], *(cls for _, cls in classes_of(Address(name), module))]
            values = [value for holder in holders for value in of_own_holder(holder).values()]
            regions = [self._core.notebook.inspector.survey(values).everything, *map(Region.of, holders)]
            changes = (touch for cell in earlier for touch in cell.claims.changes)
            regions += [
                touch.region
                for touch in changes
                if name in (touch.variable, touch.variable.rpartition(".")[0])
            ]
            claims.uses += [Touch(name, region.ids_only()) for region in regions]
        return claims

    def _check(self, name: str, value: object) -> None:
        try:
            ObjectTable(self._core.namespace).pack({} if value is ABSENT else {name: value})
        except TravelError as error:
            if isinstance(error.__cause__, TypeError | pickle.PicklingError):  # and not its being changed
                raise refusal(self._task, error, value) from None

    def _reads(self, last: int | None) -> set[str]:
        """Up to this statement, or all."""
        cell = self._task.cell
        needs = self._core.needs(cell)
        if cell.parent and cell.number not in cell.parent.items:  # its map has waited for everything
            reached = self._body.program.names | cell.parent.claims.globals
            assert cell.parent.needs is not None
            return (cell.parent.needs.total.reads | {ITEM, *self._task.spec.hints.reads}) & reached
        steps = needs.steps[: None if last is None else last + 1]
        return set().union(*(step.reads for step in steps), needs.doubtful & self._body.published)

    def _values(self, names: set[str]) -> dict[str, Any]:
        """Once no earlier task can still change them, on the host or on a GPU."""
        names = names - self._given
        self._given |= names
        self._waits.await_whole(names)
        values = {name: self._value(name) for name in sorted(names)}
        return {name: value for name, value in values.items() if value is not ABSENT}


def _defining_module(value: Any) -> list[str]:
    """The user's module that a worker imports in order to unpickle this, if there is one."""
    if issubclass(type(value), ModuleType):
        name = attributes(value).get("__name__")
    else:
        name = (value if issubclass(type(value), type | FunctionType) else type(value)).__module__
    return [name] if isinstance(name, str) and is_own_source(sys.modules.get(name)) else []
