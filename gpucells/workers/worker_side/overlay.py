"""The kernel's state of modules, laid over a worker's own for one task, and what the task changes in it."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpucells.execute.namespace import ABSENT
from gpucells.model.errors import CannotPlace
from gpucells.model.shallow import is_same
from gpucells.workers.changes import Edit
from gpucells.workers.messages import ModuleState
from gpucells.workers.modules import libraries, members
from gpucells.workers.modules.code import is_users, shape
from gpucells.workers.modules.members import Address, is_mutable_container, items_of, refill
from gpucells.workers.modules.mentions import Mentions
from gpucells.workers.packer import displaced


class Overlay:
    def __init__(self, mentions: Mentions) -> None:
        self.is_permanent = False  # the task has changed a library in a way that cannot be undone
        self._mentions = mentions
        self._undo = contextlib.ExitStack()
        self._own: dict[Address, tuple[object, dict[str, Any]]] = {}  # each holder, and its members at first
        self._seen: set[str] = set()  # modules
        self._sent: set[Address] = set()  # of libraries' members
        self._libraries: dict[Address, tuple[Any, str | None]] = {}  # each at first, and its text if not sent

    def install(self, state: ModuleState, values: dict[Address, Any]) -> None:
        holders = {address: _holder(address) for address in state.holders}
        values |= {address: source.resolve() for address, source in state.borrowed.items()}
        for address, holder in holders.items():
            self._undo.callback(_restore, holder, before := members.of_own_holder(holder))
            for name in before.keys() - state.holders[address]:
                address.child(name).remove()
        for address, value in values.items():
            if Address(address.module, address.path[:-1]) in holders:
                address.set(value)
            else:
                self._patch(address, value)
        for address, expected in state.shapes.items():
            if shape(address.get()) != expected:
                raise _out_of_date(address)
        self._own |= {address: (holder, members.of_own_holder(holder)) for address, holder in holders.items()}

    def _patch(self, address: Address, value: object) -> None:
        try:
            before = address.get()
        except AttributeError:  # its holder is made on first use
            return
        self._sent.add(address)
        if type(value) in (tuple, frozenset) and repr(before) == repr(value):  # its holder may be read-only
            value = before
        self._libraries[address] = value, None
        self._undo.callback(_put_back, address, before)
        if is_same(before, value):
            return
        if type(before) is type(value) and is_mutable_container(before):  # others may hold it
            self._undo.callback(refill, before, items_of(before))
            refill(before, items_of(value))
        address.set(value)
        if before is not ABSENT and address not in displaced:
            displaced[address] = before
            self._undo.callback(displaced.pop, address)

    def watch_libraries(self, modules: Iterable[str]) -> None:
        """From now on, a change to these is the task's."""
        new = set(modules) - self._seen
        self._seen |= new
        for address, value in libraries.state(self._mentions, rescan=False).items() if new else ():
            if address.module in new and address not in self._sent:
                self._libraries[address] = value, _text(value)

    def edits(self, replaced: set[int], can_go: Callable[[object], bool]) -> Iterator[Edit]:
        """`replaced` has the ids of the objects that changed and must travel anew."""
        for address, (holder, before) in self._own.items():
            now = members.of_own_holder(holder)
            yield from ((Address.remove, (address.child(name),)) for name in before.keys() - now.keys())
            for name, value in now.items():
                old = before.get(name, ABSENT)
                if not is_same(old, value) or id(value) in replaced:
                    # What is made on first use and cannot travel, such as a connection, each process makes.
                    if old is not None or isinstance(value, Iterator) or can_go(value):
                        yield Address.set, (address.child(name), value)
        for address, value in libraries.state(self._mentions).items():
            old, text = self._libraries.get(address, (ABSENT, None))
            if is_same(old, value) and id(value) not in replaced:
                if text is None or text == _text(value):
                    continue
                yield Address.refill, (address, value)
            elif address.module in self._seen or is_users(value) or str(address) in self._mentions.assigned:
                yield Address.set, (address, value)
            else:
                continue
            self.is_permanent |= address not in self._sent

    def remove(self) -> None:
        self._undo.close()


def _put_back(address: Address, value: object) -> None:
    with contextlib.suppress(AttributeError):  # the task has removed its holder
        if not is_same(address.get(), value):
            address.set(value)


def _text(value: object) -> str | None:
    return repr(value) if is_mutable_container(value) else None


def _holder(address: Address) -> object:
    importlib.import_module(address.module)
    try:
        return address.resolve()
    except AttributeError:
        raise _out_of_date(address) from None


def _restore(holder: Any, before: dict[str, Any]) -> None:
    now = members.of_own_holder(holder)
    for name in now.keys() - before.keys():
        delattr(holder, name)
    for name, value in before.items():
        if now.get(name, ABSENT) is not value:
            setattr(holder, name, value)


def _out_of_date(address: Address) -> CannotPlace:
    return CannotPlace(
        f"`{address}` in the kernel is not what its file now defines, and cannot be sent to a worker. Reload "
        f"`{address.module}` if it has been edited, or run the cell with `--backend thread`."
    )
