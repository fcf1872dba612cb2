"""The kernel's side of modules: the state that a worker needs in order to see them as they are here."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.model.context import on_behalf_of
from gpucells.model.shallow import SCALARS, attributes
from gpucells.workers.kernel_side.exchange import KernelExchange
from gpucells.workers.kernel_side.inputs import WorkerInputs
from gpucells.workers.kernel_side.pool import Worker
from gpucells.workers.messages import ModuleState, NeedModules
from gpucells.workers.modules import libraries, members, mentions
from gpucells.workers.modules.code import is_own_source, is_users, shape, wrapped
from gpucells.workers.modules.members import Address


class Modules:
    def __init__(self, core: Core, task: Task, inputs: WorkerInputs, exchange: KernelExchange) -> None:
        with on_behalf_of(None):  # it is not the task that reads their files
            self.mentions = mentions.gather(core.namespace)
        self._core = core
        self._task = task
        self._inputs = inputs
        self._exchange = exchange
        self._libraries: libraries.State | None = None
        self._sent: dict[Address, tuple[object, str]] = {}  # of libraries: each member, and its contents then
        self._earlier = self._unfinished()

    def _unfinished(self) -> int:
        cell = self._task.cell
        return sum(not each.exited and each.order < cell.order for each in self._core.earlier(cell))

    def may_have_changed(self) -> bool:
        """Whether an earlier task has ended since this was last asked."""
        before, self._earlier = self._earlier, self._earlier and self._unfinished()
        if self._earlier != before:
            self._libraries = None
        return self._earlier != before

    def supply(self, worker: Worker, need: NeedModules) -> set[str]:
        """Deliver their state, and return the other libraries' modules that have some."""
        for name in sorted(need.own - sys.modules.copy().keys()):
            with contextlib.suppress(Exception, SystemExit):  # it is only on the worker's machine
                importlib.import_module(name)
            self._libraries = None
        own = [name for name in sorted(need.own) if is_own_source(sys.modules.get(name))]
        self._inputs.await_modules(own)
        if self._libraries is None:
            self._libraries = libraries.state(self.mentions)
        state = ModuleState()
        values = {at: value for name in own for at, value in self._of_own(name, state)}
        for address, value in self._libraries.items():
            if address.module in need.libraries and self._is_news(address, value):
                values[address] = value
        if values or state.holders:
            packed = self._exchange.pack_members(values)
            state.members.update({str(at): at for at in values})
            self._exchange.deliver(worker, packed, state=state)
            while variables := self._inputs.globals_of(packed.packer.codes):
                self._exchange.deliver(worker, packed := self._exchange.pack(variables))
        return {address.module for address in self._libraries}

    def _is_news(self, address: Address, value: object) -> bool:
        before, text = self._sent.get(address), repr(value) if members.is_mutable_container(value) else ""
        self._sent[address] = value, text
        if before and before[0] is value and before[1] != text:
            self._exchange.send_anew(value)
        return not before or before[0] is not value or before[1] != text

    def _of_own(self, name: str, state: ModuleState) -> Iterator[tuple[Address, Any]]:
        start, module = Address(name), sys.modules[name]
        for address, holder in [(start, module), *members.classes_of(start, module)]:
            state.holders[address] = set(members.table_of(holder))
            if address.path:
                state.shapes[address] = shape(holder)
            for key, value in members.of_own_holder(holder).items():
                if source := self._source(key, value):
                    state.borrowed[address.child(key)] = source
                    continue
                if type(value) is FunctionType and is_users(value) and wrapped(value):
                    state.shapes[address.child(key)] = shape(value)  # in case it goes by name
                yield address.child(key), value

    def _source(self, name: str, value: Any) -> Address | None:
        """Where a library has this object, as after `from os import environ`. Each process has its own."""
        if type(value) in (*SCALARS, tuple) or issubclass(type(value), type | ModuleType) or is_users(value):
            return None
        for dotted in self.mentions.aliases.get(name, ()):
            module, _, attribute = dotted.rpartition(".")
            theirs = attributes(sys.modules.get(module)).get(attribute)
            # While tasks run, a function that draws random numbers has a stand-in.
            is_it = theirs is value or (callable(value) and libraries.is_gpucells(theirs))
            address = Address(module, (attribute,))
            if is_it and not is_own_source(sys.modules[module]) and address not in (self._libraries or ()):
                return address
        return None


def own_modules() -> frozenset[str]:
    return frozenset(name for name, module in sys.modules.copy().items() if is_own_source(module))
