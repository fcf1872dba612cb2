"""The kernel's side of a task's variables: sending its inputs, and taking back what it made and changed."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpucells.adapters import blocks, buffers, frames, graphs
from gpucells.adapters.absent import Absence
from gpucells.adapters.blocks import LARGE, Block
from gpucells.analysis.outlines import ITEM
from gpucells.backends.live import as_unpatched
from gpucells.backends.messages import Cargo, Deliver, Finished, ModuleState
from gpucells.backends.mirror import EDITS, RESULT, Mirror, Packed, TravelError
from gpucells.backends.modules import standins
from gpucells.backends.modules.members import Address, is_mutable_container
from gpucells.backends.parcels import DeviceHandle, Inline, Parcel
from gpucells.model.devices import gpu_index, gpu_label
from gpucells.model.errors import CannotPlace, describe
from gpucells.model.patches import loaded
from gpucells.model.snapshots import Transfer
from gpucells.runtime.remote.companions import Companions
from gpucells.runtime.remote.residents import Stored, region_of, route_of
from gpucells.runtime.remote.workers import Site, Worker
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task

_WORTH_LISTING = 1 << 16  # bytes of a pickle; tensors and arrays are listed whatever their size


class Courier:
    def __init__(self, shared: Shared, task: Task, site: Site) -> None:
        assert task.body is not None and task.seat is not None
        self.companions = Companions(shared, task.body.program)
        self._shared = shared
        self._residents = shared.remote.residents
        self._task = task
        self._site = site
        self._gpus = set(map(gpu_index, task.seat.devices))
        self._mirror = Mirror(shared.ledger.namespace)
        self._stored: dict[int, Stored] = {}  # by block
        self._copied: Counter[tuple[str, str, str, str]] = Counter()

    # Sending

    def pack(self, values: dict[str, Any], private: bool = False) -> Packed:
        try:
            packed = self._mirror.pack(values)
        except TravelError as error:
            raise refusal(self._task, error, values[error.name]) from None
        return self._register(packed, private)

    def pack_members(self, members: dict[Address, Any]) -> Packed:
        """A part that cannot go has a stand-in, since the task may never use it."""
        values, addresses = {str(at): value for at, value in members.items()}, {str(at): at for at in members}
        substitutes = {
            id(v): standins.reduce(at, (), v) for at, v in members.items() if standins.is_compiled(v)
        }
        substitutes |= {id(v): how for at, v in members.items() if (how := as_unpatched(at, v))}
        while True:
            try:
                return self._register(self._mirror.pack(values, substitutes=substitutes), private=False)
            except TravelError as error:
                found = standins.for_parts_of(addresses[error.name], values[error.name], self._mirror.can_go)
                if found.keys() <= substitutes.keys():
                    raise refusal(self._task, error, values[error.name]) from None
                substitutes |= found

    def send_anew(self, container: Any) -> None:
        """It has changed since the worker got it."""
        if is_mutable_container(container) and self._mirror.keys.pop(id(container), None) is not None:
            for item in container.values() if isinstance(container, dict) else container:
                self.send_anew(item)

    def _register(self, packed: Packed, private: bool) -> Packed:
        for number, block in packed.blocks.items():
            if block.absence or block.nbytes >= LARGE:
                self._stored[number] = self._residents.of(block, self._mirror.tensors[number])
            if self._task.cell.claims.backward and not private:
                self._refuse_graphs(number)
        if private:
            self._mirror.forget(packed.shipment)
        return packed

    def _refuse_graphs(self, number: int) -> None:
        with buffers.without_overrides():
            if any(t.grad_fn is not None and not graphs.is_severed(t) for t in self._mirror.tensors[number]):
                name = self._mirror.variables[number]
                raise CannotPlace(
                    f"`{name}` holds a Tensor with an autograd graph, which cannot be sent to a worker, and "
                    "this cell computes gradients. Compute it in this cell, or `.detach()` it first."
                )

    @property
    def inputs(self) -> set[Stored]:
        return set(self._stored.values())

    def holdings(self) -> Counter[Worker]:
        """How much of what has been packed each worker has."""
        sizes: Counter[Worker] = Counter()
        for number, stored in self._stored.items():
            sizes.update(dict.fromkeys(stored.alive, self._mirror.blocks[number].nbytes))
        return sizes

    def deliver(
        self, worker: Worker, packed: Packed, private: bool = False, state: ModuleState | None = None
    ) -> None:
        shipment, moved = packed.shipment, {}
        with contextlib.ExitStack() as in_transit:
            for number, block in packed.blocks.items():
                shipment.cargo[number] = self._cargo(worker, number, block, in_transit)
                if private:
                    moved[number] = None if block.arrays and block.gpu is None else self._site.gpu
                if private and shipment.cargo[number].shared:
                    ends = gpu_label(block.gpu), str(self._site)
                    self._copied[self._mirror.variables[number], "device", *ends] += block.nbytes
            worker.request(
                Deliver(
                    shipment, *self.companions.of(packed.packer, worker.link.local), private, moved, state
                )
            )
        for number, cargo in shipment.cargo.items():
            if cargo.key:
                self._stored[number].holders[worker] = cargo.gpu
        for name, size in packed.sizes.items():
            if size >= _WORTH_LISTING:
                self._copied[name, route_of(None, worker), gpu_label(None), str(self._site)] += size
        self._record()

    def _gpu_there(self, gpu: int | None) -> int | None:
        stays = self._site.sees_our_gpus and (gpu in self._gpus or not self._task.spec.is_placed)
        return gpu if gpu is None or stays else self._site.gpu

    def _cargo(self, worker: Worker, number: int, block: Block, in_transit: contextlib.ExitStack) -> Cargo:
        stored, name, gpu = (
            self._stored.get(number),
            self._mirror.variables[number],
            self._gpu_there(block.gpu),
        )
        if block.absence and stored and stored.was_on_a_gpu and gpu is None and not self._site.sees_our_gpus:
            gpu = self._site.gpu  # the kernel has no GPU, and that is where it was made
        size = block.nbytes, gpu, block.for_torch or bool(block.absence)
        if stored and worker in stored.holders:
            self._task.note(f"`{self._shown(name)}` was already in its worker.")
            return Cargo(*size, key=stored.key)
        if block.absence and not block.absence.arrived and stored:
            if all(holder.link.local == worker.link.local for holder in list(stored.holders)):
                holder, parcel = in_transit.enter_context(stored.exported(gpu, self._shown(name), self._site))
                route = route_of(parcel, holder, worker)
                self._copied[name, route, str(holder.site), str(self._site)] += block.nbytes
                return Cargo(*size, parcel, stored.key)
        block = block.absence.fetch() if block.absence else block
        if self._site.sees_our_gpus and gpu == block.gpu and (handle := DeviceHandle.of(block)):
            self._task.note(f"It shared `{self._shown(name)}` with the kernel by CUDA IPC.")
            return Cargo(*size, handle, shared=True)
        self._copied[name, route_of(None, worker), gpu_label(block.gpu), str(self._site)] += block.nbytes
        if stored is None:
            return Cargo(*size, Inline.of(block))
        packed = stored.packed.get(worker.link.local) or worker.link.pack(block)
        in_transit.callback(lambda: packed)
        if gpu is None and block.gpu is None and block.for_torch:  # every worker maps the same pages
            stored.packed[worker.link.local] = packed
        return Cargo(*size, packed[0], stored.key)

    # Taking back

    def expected(self) -> set[int]:
        """The blocks that the task claims to change."""
        changes = self._task.cell.claims.changes
        regions = (
            {number: region_of(block) for number, block in self._mirror.blocks.items()} if changes else {}
        )
        return {n for n, region in regions.items() if any(region.overlaps(each.region) for each in changes)}

    def take_back(self, worker: Worker, finished: Finished) -> dict[str, Any]:
        """Make the notebook's objects as the worker's are, and return the variables.

        After a TravelError, none of them has been changed.
        """
        names, values = finished.variables, dict[str, Any]()
        cargo = finished.shipment.cargo
        new = {number: self._receive(worker, number, names[number], cargo[number]) for number in cargo}
        self._mirror.unpack(finished.shipment, new, values.__setitem__)
        self._residents.drop_changed(self._task.cell.claims)
        for number in finished.moved & self._stored.keys():
            self._stored[number].keep_only(None)
        for number, parcel in finished.changed.items():
            self._write_back(worker, number, parcel)
        for edit, arguments in values.pop(EDITS):
            edit(*arguments)
            frames.mark_shared(arguments[0])
        for number in (finished.changed.keys() | new.keys()) & self._stored.keys():
            block = self._mirror.blocks[number]
            if present := block.absence.arrived if block.absence else block:
                self._residents.remember(self._stored[number], present, self._mirror.tensors[number])
        for name, size in finished.sizes.items():
            if size >= _WORTH_LISTING:
                self._copied[name, route_of(None, worker), str(self._site), gpu_label(None)] += size
        self._record()
        return values

    def outdated(self, finished: Finished) -> list[object]:
        """The notebook's iterators and tensors that have a successor, since they cannot be changed."""
        things = (self._mirror.objects[key] for key in finished.outdated)
        return [thing for thing in things if isinstance(thing, Iterator) or buffers.is_tensor(thing)]

    def _receive(self, worker: Worker, number: int, name: str, cargo: Cargo) -> Block:
        gpu = cargo.gpu if cargo.gpu is None or self._site.sees_our_gpus else self._task.home
        if cargo.parcel is not None:
            self._count(name, cargo.parcel, worker, cargo.nbytes, gpu)
            return cargo.parcel.open(gpu, cargo.for_torch)
        stored = self._stored[number] = Stored(self._residents, cargo.key)
        stored.holders[worker] = cargo.gpu
        stored.name, stored.record = self._shown(name), self._whole().add_transfer
        if cargo.may_stay:
            return Absence(stored, cargo.nbytes, gpu).block
        with stored.exported(gpu, stored.name) as (_, parcel):
            self._count(name, parcel, worker, cargo.nbytes, gpu)
            block = parcel.open(gpu, cargo.for_torch)
        if isinstance(parcel, DeviceHandle):
            stored.keep_only(None)
        return block

    def _write_back(self, worker: Worker, number: int, parcel: Parcel | None) -> None:
        block, name, stored = (
            self._mirror.blocks[number],
            self._mirror.variables[number],
            self._stored.get(number),
        )
        present = block.absence.arrived if block.absence else block
        if stored:
            stored.keep_only(worker)
        with contextlib.ExitStack() as in_transit:
            if present and stored and worker in stored.holders:
                _, parcel = in_transit.enter_context(stored.exported(present.gpu, self._shown(name)))
            if present and parcel:
                blocks.copy(present, parcel.source())
                self._count(name, parcel, worker, present.nbytes, present.gpu)
        with buffers.without_overrides():
            for tensor in self._mirror.tensors[number]:
                if not tensor.is_inference():
                    loaded("torch").autograd.graph.increment_version(tensor)

    def _whole(self) -> Task:
        parent = self._task.cell.parent
        return self._shared.live[parent.number] if parent else self._task

    def _count(self, name: str, parcel: Parcel, worker: Worker, nbytes: int, gpu: int | None) -> None:
        self._copied[name, route_of(parcel, worker), str(self._site), gpu_label(gpu)] += nbytes

    def _shown(self, name: str) -> str:
        return shown(self._task, name)

    def _record(self) -> None:
        for (name, route, source, target), size in self._copied.items():
            if size:
                self._task.add_transfer(Transfer(self._shown(name), size, route, source, target, time.time()))
        self._copied.clear()


def shown(task: Task, name: str) -> str:
    special = {ITEM: task.spec.item_name, RESULT: f"Out[{task.spec.count}]", EDITS: "changes in place"}
    return special.get(name, name)


def refusal(task: Task, error: TravelError, value: object) -> CannotPlace:
    kind, culprit = type(value).__name__, (error.culprit or type(value)).__name__
    what = f"of type {kind}" + (f", with a {culprit} in it" if culprit != kind else "")
    other_way = "remove --backend" if task.spec.backend else "use a slice that the kernel itself sees"
    return CannotPlace(
        f"`{shown(task, error.name)}`, {what}, cannot be sent to a worker "
        f"({describe(error.__cause__ or error)}). Make it inside this cell, or {other_way}."
    )
