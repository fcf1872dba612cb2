"""The kernel's side of a task's variables: sending its inputs, and taking back what it made and changed."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpucells.analysis.fanout_programs import ITEM
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.execute.namespace import RESULT
from gpucells.model.devices import gpu_index, gpu_label
from gpucells.model.errors import CannotPlace, describe
from gpucells.model.snapshots import Transfer
from gpucells.patching.patches import loaded
from gpucells.serialize import frames
from gpucells.serialize.pickler import TravelError
from gpucells.tensors import autograd, blocks, buffers
from gpucells.tensors.blocks import LARGE, Block
from gpucells.tensors.proxies import RemoteMemory
from gpucells.workers.kernel_side.code_dependencies import CodeDependencies
from gpucells.workers.kernel_side.directory import BlockDirectory, StoredBlock, region_of, route_of
from gpucells.workers.kernel_side.pool import Site, Worker
from gpucells.workers.messages import BlockInfo, Deliver, Finished, ModuleState
from gpucells.workers.modules import unpicklable
from gpucells.workers.modules.members import Address, is_mutable_container
from gpucells.workers.object_table import EDITS, ObjectTable, Packed
from gpucells.workers.packer import as_unpatched
from gpucells.workers.transports.payloads import DeviceHandle, Inline, Payload

_WORTH_LISTING = 1 << 16  # bytes of a pickle; tensors and arrays are listed whatever their size


class KernelExchange:
    def __init__(self, core: Core, directory: BlockDirectory, task: Task, site: Site) -> None:
        assert task.body is not None and task.slot is not None
        self.code_dependencies = CodeDependencies(core, task.body.program)
        self._core = core
        self._directory = directory
        self._task = task
        self._site = site
        self._gpus = set(map(gpu_index, task.slot.devices))
        self._table = ObjectTable(core.namespace)
        self._stored: dict[int, StoredBlock] = {}  # by block
        self._copied: Counter[tuple[str, str, str, str]] = Counter()

    # Sending

    def pack(self, values: dict[str, Any], private: bool = False) -> Packed:
        try:
            packed = self._table.pack(values)
        except TravelError as error:
            raise refusal(self._task, error, values[error.name]) from None
        return self._register(packed, private)

    def pack_members(self, members: dict[Address, Any]) -> Packed:
        """A part that cannot go has a stand-in, since the task may never use it."""
        values, addresses = {str(at): value for at, value in members.items()}, {str(at): at for at in members}
        substitutes = {
            id(v): unpicklable.reduce(at, (), v) for at, v in members.items() if unpicklable.is_compiled(v)
        }
        substitutes |= {id(v): how for at, v in members.items() if (how := as_unpatched(at, v))}
        while True:
            try:
                return self._register(self._table.pack(values, substitutes=substitutes), private=False)
            except TravelError as error:
                found = unpicklable.for_parts_of(
                    addresses[error.name], values[error.name], self._table.can_go
                )
                if found.keys() <= substitutes.keys():
                    raise refusal(self._task, error, values[error.name]) from None
                substitutes |= found

    def send_anew(self, container: Any) -> None:
        """It has changed since the worker got it."""
        if is_mutable_container(container) and self._table.keys.pop(id(container), None) is not None:
            for item in container.values() if isinstance(container, dict) else container:
                self.send_anew(item)

    def _register(self, packed: Packed, private: bool) -> Packed:
        for number, block in packed.blocks.items():
            if block.remote or block.nbytes >= LARGE:
                self._stored[number] = self._directory.of(block, self._table.tensors[number])
            if self._task.cell.claims.backward and not private:
                self._refuse_graphs(number)
        if private:
            self._table.forget(packed.batch)
        return packed

    def _refuse_graphs(self, number: int) -> None:
        with buffers.without_overrides():
            if any(t.grad_fn is not None and not autograd.is_severed(t) for t in self._table.tensors[number]):
                name = self._table.variables[number]
                raise CannotPlace(
                    f"`{name}` holds a Tensor with an autograd graph, which cannot be sent to a worker, and "
                    "this cell computes gradients. Compute it in this cell, or `.detach()` it first."
                )

    @property
    def inputs(self) -> set[StoredBlock]:
        return set(self._stored.values())

    def holdings(self) -> Counter[Worker]:
        """How much of what has been packed each worker has."""
        sizes: Counter[Worker] = Counter()
        for number, stored in self._stored.items():
            sizes.update(dict.fromkeys(stored.alive, self._table.blocks[number].nbytes))
        return sizes

    def deliver(
        self, worker: Worker, packed: Packed, private: bool = False, state: ModuleState | None = None
    ) -> None:
        batch, moved = packed.batch, {}
        with contextlib.ExitStack() as in_transit:
            for number, block in packed.blocks.items():
                batch.block_info[number] = self._block_info(worker, number, block, in_transit)
                if private:
                    moved[number] = None if block.arrays and block.gpu is None else self._site.gpu
                if private and batch.block_info[number].shared:
                    ends = gpu_label(block.gpu), str(self._site)
                    self._copied[self._table.variables[number], "device", *ends] += block.nbytes
            worker.request(
                Deliver(
                    batch, *self.code_dependencies.of(packed.packer, worker.link.local), private, moved, state
                )
            )
        for number, block_info in batch.block_info.items():
            if block_info.key:
                self._stored[number].holders[worker] = block_info.gpu
        for name, size in packed.sizes.items():
            if size >= _WORTH_LISTING:
                self._copied[name, route_of(None, worker), gpu_label(None), str(self._site)] += size
        self._record()

    def _gpu_there(self, gpu: int | None) -> int | None:
        stays = self._site.sees_our_gpus and (gpu in self._gpus or not self._task.spec.is_placed)
        return gpu if gpu is None or stays else self._site.gpu

    def _block_info(
        self, worker: Worker, number: int, block: Block, in_transit: contextlib.ExitStack
    ) -> BlockInfo:
        stored, name, gpu = (
            self._stored.get(number),
            self._table.variables[number],
            self._gpu_there(block.gpu),
        )
        if block.remote and stored and stored.was_on_a_gpu and gpu is None and not self._site.sees_our_gpus:
            gpu = self._site.gpu  # the kernel has no GPU, and that is where it was made
        size = block.nbytes, gpu, block.for_torch or bool(block.remote)
        if stored and worker in stored.holders:
            self._task.note(f"`{self._shown(name)}` was already in its worker.")
            return BlockInfo(*size, key=stored.key)
        if block.remote and not block.remote.arrived and stored:
            if all(holder.link.local == worker.link.local for holder in list(stored.holders)):
                holder, payload = in_transit.enter_context(
                    stored.exported(gpu, self._shown(name), self._site)
                )
                route = route_of(payload, holder, worker)
                self._copied[name, route, str(holder.site), str(self._site)] += block.nbytes
                return BlockInfo(*size, payload, stored.key)
        block = block.remote.fetch() if block.remote else block
        if self._site.sees_our_gpus and gpu == block.gpu and (handle := DeviceHandle.of(block)):
            self._task.note(f"It shared `{self._shown(name)}` with the kernel by CUDA IPC.")
            return BlockInfo(*size, handle, shared=True)
        self._copied[name, route_of(None, worker), gpu_label(block.gpu), str(self._site)] += block.nbytes
        if stored is None:
            return BlockInfo(*size, Inline.of(block))
        packed = stored.packed.get(worker.link.local) or worker.link.pack(block)
        in_transit.callback(lambda: packed)
        if gpu is None and block.gpu is None and block.for_torch:  # every worker maps the same pages
            stored.packed[worker.link.local] = packed
        return BlockInfo(*size, packed[0], stored.key)

    # Taking back

    def expected(self) -> set[int]:
        """The blocks that the task claims to change."""
        changes = self._task.cell.claims.changes
        regions = (
            {number: region_of(block) for number, block in self._table.blocks.items()} if changes else {}
        )
        return {n for n, region in regions.items() if any(region.overlaps(each.region) for each in changes)}

    def take_back(self, worker: Worker, finished: Finished) -> dict[str, Any]:
        """Make the notebook's objects as the worker's are, and return the variables.

        After a TravelError, none of them has been changed.
        """
        names, values = finished.variables, dict[str, Any]()
        block_info = finished.batch.block_info
        new = {
            number: self._receive(worker, number, names[number], block_info[number]) for number in block_info
        }
        self._table.unpack(finished.batch, new, values.__setitem__)
        self._directory.drop_changed(self._task.cell.claims)
        for number in finished.moved & self._stored.keys():
            self._stored[number].keep_only(None)
        for number, payload in finished.changed.items():
            self._write_back(worker, number, payload)
        for edit, arguments in values.pop(EDITS):
            edit(*arguments)
            frames.mark_shared(arguments[0])
        for number in (finished.changed.keys() | new.keys()) & self._stored.keys():
            block = self._table.blocks[number]
            if present := block.remote.arrived if block.remote else block:
                self._directory.remember(self._stored[number], present, self._table.tensors[number])
        for name, size in finished.sizes.items():
            if size >= _WORTH_LISTING:
                self._copied[name, route_of(None, worker), str(self._site), gpu_label(None)] += size
        self._record()
        return values

    def outdated(self, finished: Finished) -> list[object]:
        """The notebook's iterators and tensors that have a successor, since they cannot be changed."""
        things = (self._table.objects[key] for key in finished.outdated)
        return [thing for thing in things if isinstance(thing, Iterator) or buffers.is_tensor(thing)]

    def _receive(self, worker: Worker, number: int, name: str, block_info: BlockInfo) -> Block:
        gpu = block_info.gpu if block_info.gpu is None or self._site.sees_our_gpus else self._task.default_gpu
        if block_info.payload is not None:
            self._count(name, block_info.payload, worker, block_info.nbytes, gpu)
            return block_info.payload.open(gpu, block_info.for_torch)
        stored = self._stored[number] = StoredBlock(self._directory, block_info.key)
        stored.holders[worker] = block_info.gpu
        stored.name, stored.record = self._shown(name), self._whole().add_transfer
        if block_info.may_stay:
            return RemoteMemory(stored, block_info.nbytes, gpu).block
        with stored.exported(gpu, stored.name) as (_, payload):
            self._count(name, payload, worker, block_info.nbytes, gpu)
            block = payload.open(gpu, block_info.for_torch)
        if isinstance(payload, DeviceHandle):
            stored.keep_only(None)
        return block

    def _write_back(self, worker: Worker, number: int, payload: Payload | None) -> None:
        block, name, stored = (
            self._table.blocks[number],
            self._table.variables[number],
            self._stored.get(number),
        )
        present = block.remote.arrived if block.remote else block
        if stored:
            stored.keep_only(worker)
        with contextlib.ExitStack() as in_transit:
            if present and stored and worker in stored.holders:
                _, payload = in_transit.enter_context(stored.exported(present.gpu, self._shown(name)))
            if present and payload:
                blocks.copy(present, payload.source())
                self._count(name, payload, worker, present.nbytes, present.gpu)
        with buffers.without_overrides():
            for tensor in self._table.tensors[number]:
                if not tensor.is_inference():
                    loaded("torch").autograd.graph.increment_version(tensor)

    def _whole(self) -> Task:
        parent = self._task.cell.parent
        return self._core.live[parent.number] if parent else self._task

    def _count(self, name: str, payload: Payload, worker: Worker, nbytes: int, gpu: int | None) -> None:
        self._copied[name, route_of(payload, worker), str(self._site), gpu_label(gpu)] += nbytes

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
    other_way = "use `--backend thread`" if task.spec.backend else "use a slice that the kernel itself sees"
    return CannotPlace(
        f"`{shown(task, error.name)}`, {what}, cannot be sent to a worker "
        f"({describe(error.__cause__ or error)}). Make it inside this cell, or {other_way}."
    )
