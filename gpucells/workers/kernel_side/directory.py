"""Which workers hold a good copy of each large block, and fetching those that the kernel lacks."""

from __future__ import annotations

import contextlib
import functools
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpucells.model.claims import Claims
from gpucells.model.devices import gpu_label
from gpucells.model.errors import VariableLost, WorkerDied
from gpucells.model.objects import Buffer, Region
from gpucells.model.snapshots import Transfer
from gpucells.tensors import buffers, proxies
from gpucells.tensors.blocks import Block
from gpucells.tensors.checksums import checksum
from gpucells.tensors.proxies import RemoteMemory
from gpucells.workers.kernel_side.pool import Site, Worker
from gpucells.workers.transports.payloads import DeviceHandle, Payload, through_shared_memory

Record = Callable[[Transfer], None]


class StoredBlock:
    """One block that workers keep. They are told to free it when this is collected."""

    def __init__(self, directory: BlockDirectory, key: str | None = None) -> None:
        self.key = key or uuid.uuid4().hex
        self.holders: dict[Worker, int | None] = {}  # and the GPU on which each has it, in its numbering
        self.packed: dict[bool, tuple[Payload, object]] = {}  # for the next worker, by whether it is local
        self.backup: Block | None = None  # in the kernel's host memory, for when no worker has it any more
        self.revision = 0  # goes up whenever copies become stale
        self.stamp: object = None
        self.name = ""  # of the variable that it first came in
        self.record: Record = lambda transfer: None  # for the task that made it
        self._directory = directory
        weakref.finalize(self, _free, self.key, self.holders).atexit = False

    @property
    def alive(self) -> list[Worker]:
        return [worker for worker in list(self.holders) if not worker.death]

    @property
    def places(self) -> set[str]:
        return {worker.site.device for worker in self.alive}

    @property
    def gpus(self) -> list[str]:
        """The device of each copy that is in GPU memory."""
        return [
            gpu_label(gpu) if worker.site.sees_our_gpus else worker.site.device
            for worker in self.alive
            if (gpu := self.holders.get(worker)) is not None
        ]

    @property
    def place(self) -> str | None:
        """The GPU that has it."""
        return next(iter(self.gpus), None)

    @property
    def was_on_a_gpu(self) -> bool:
        return any(gpu is not None for gpu in list(self.holders.values()))

    def keep_only(self, worker: Worker | None) -> None:
        from gpucells.workers.messages import Free

        self.revision += 1
        self.backup = None
        self.packed.clear()
        for other in [each for each in list(self.holders) if each is not worker]:
            del self.holders[other]
            other.tell(Free(self.key))

    @contextlib.contextmanager
    def exported(
        self, gpu: int | None, name: str, to: Site | None = None
    ) -> Iterator[tuple[Worker, Payload]]:
        """For the kernel, or a worker at the site `to`, which wants it on what it calls `gpu`."""
        from gpucells.workers.messages import Export, Free

        def is_on_that_gpu(worker: Worker) -> bool:
            alike = worker.site.sees_our_gpus if to is None or to.sees_our_gpus else worker.site == to
            return alike and worker.link.local and gpu is not None and self.holders.get(worker) == gpu

        for worker in sorted(self.alive, key=is_on_that_gpu, reverse=True):
            receipt = uuid.uuid4().hex
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(worker.tell, Free(receipt))
                try:
                    payload = worker.request(Export(self.key, receipt, is_on_that_gpu(worker)))
                except WorkerDied:
                    continue
                yield worker, payload
                return
        holder = next(iter(self.holders), None)
        if holder and (backup := self.backup):
            payload, _kept = through_shared_memory(backup)
            yield holder, payload
            return
        how = f"when {holder.site} {holder.death}" if holder else "with the worker that held it"
        raise VariableLost(f"`{name}` was lost {how}. Run the cell that made it again.")

    def bring(self, remote: RemoteMemory, name: str | None = None, record: Record | None = None) -> Block:
        with self.exported(remote.gpu, name or self.name) as (worker, payload):
            block = payload.open(remote.gpu, for_torch=True)
        route = route_of(payload, worker)
        transfer = name or self.name, block.nbytes, route, str(worker.site), gpu_label(block.gpu)
        (record or self.record)(Transfer(*transfer, time.time()))
        if isinstance(payload, DeviceHandle):  # from now on, workers on this GPU share the kernel's
            self.keep_only(None)
        return block

    def arrived(self, remote: RemoteMemory, tensors: list[Any]) -> None:
        self.backup = None
        self._directory.note_arrival(self, remote, tensors)


def _free(key: str, holders: dict[Worker, int | None]) -> None:
    from gpucells.workers.messages import Free

    for worker in holders:
        worker.tell(Free(key))


def route_of(payload: Payload | None, *workers: Worker) -> str:
    if isinstance(payload, DeviceHandle):
        return "device"
    return "host" if all(worker.link.local for worker in workers) else "network"


def region_of(block: Block) -> Region:
    block = block.remote.stub if isinstance(block.remote, RemoteMemory) else block
    return Region(spans=[(block.address, block.end)], types={Buffer})


class BlockDirectory:
    def __init__(self, claims: Callable[[], Iterable[Claims]]) -> None:
        """`claims` gives those of the cells that have not ended."""
        self._claims = claims
        self._copies: dict[tuple[int | None, int, int], tuple[weakref.ref[Any], Region, StoredBlock]] = {}

    def __bool__(self) -> bool:
        return bool(self._copies) or proxies.any_remote()

    def of(self, block: Block, tensors: list[Any]) -> StoredBlock:
        """Its record, with no holders if it is new or has changed."""
        if isinstance(block.remote, RemoteMemory):
            assert isinstance(block.remote.source, StoredBlock)
            return block.remote.source
        found = self._copies.get((block.gpu, block.address, block.nbytes))
        if found and found[2].stamp == _stamp(block, tensors):
            return found[2]
        self.remember(stored := StoredBlock(self), block, tensors)
        return stored

    def remember(self, stored: StoredBlock, block: Block, tensors: list[Any]) -> None:
        """The holders' copies are as the kernel's is now. They go with it, or when it changes."""
        key, table = (block.gpu, block.address, block.nbytes), self._copies
        stored.stamp = _stamp(block, tensors)
        table[key] = weakref.ref(block.owners[0], lambda _: table.pop(key, None)), region_of(block), stored

    def note_arrival(self, stored: StoredBlock, remote: RemoteMemory, tensors: list[Any]) -> None:
        block = remote.arrived
        assert block is not None
        self.remember(stored, block, tensors)
        for claims in self._claims():
            _follow(claims, remote)

    def drop_changed(self, claims: Claims) -> None:
        for key, (_, region, _) in self._copies.copy().items():
            if claims.any_name or any(region.overlaps(touch.region) for touch in claims.changes):
                self._copies.pop(key, None)

    def prepare(self, claims: Claims, record: Record | None = None) -> None:
        """For a cell that runs in the kernel: fetch what it needs, and drop copies of what it changes."""
        for remote in proxies.everything() if claims.any_name else ():
            with contextlib.suppress(VariableLost):  # the cell may not use it
                remote.fetch()
        for touch in (*claims.uses, *claims.changes):
            for remote in set(proxies.in_region(touch.region)):
                assert isinstance(remote.source, StoredBlock)
                remote.fetch(functools.partial(remote.source.bring, name=touch.variable, record=record))
                _follow(claims, remote)
        self.drop_changed(claims)

    def bytes_on(self, device: str) -> int:
        """All that workers keep there between tasks."""
        sizes = {stored: nbytes for (_, _, nbytes), (_, _, stored) in self._copies.copy().items()}
        sizes |= {
            each.source: each.nbytes for each in proxies.everything() if isinstance(each.source, StoredBlock)
        }
        return sum(nbytes * stored.gpus.count(device) for stored, nbytes in sizes.items())

    def copies_on(self, device: str) -> int:
        """The part of that which the kernel or another worker has too."""
        only = (each.nbytes for each in proxies.everything() if each.source.place == device)
        return max(0, self.bytes_on(device) - sum(only))

    def held_by(self, worker: Worker) -> dict[StoredBlock, int]:
        """What it has and the kernel lacks, with the sizes."""
        return {
            each.source: each.nbytes
            for each in proxies.everything()
            if isinstance(each.source, StoredBlock)
            and worker in each.source.holders
            and not each.source.backup
        }

    def held_only_by(self, worker: Worker) -> list[StoredBlock]:
        return [stored for stored in self.held_by(worker) if set(stored.alive) <= {worker}]

    def fetch_all(self) -> None:
        for remote in proxies.everything():
            with contextlib.suppress(VariableLost, RuntimeError):  # it then raises by name when it is used
                remote.fetch()
        self._copies.clear()


def _follow(claims: Claims, remote: RemoteMemory) -> None:
    """Claims that were made while it was away must cover the memory that it has now."""
    assert remote.arrived is not None
    stub, span = (remote.stub.address, remote.stub.end), (remote.arrived.address, remote.arrived.end)
    for touch in (*claims.uses, *claims.changes):
        if stub in touch.region.spans and span not in touch.region.spans:
            touch.region.spans = sorted([*touch.region.spans, span])


def _stamp(block: Block, tensors: list[Any]) -> object:
    with buffers.without_overrides():
        return max((buffers.version(tensor) or 0 for tensor in tensors), default=0), checksum(block)
