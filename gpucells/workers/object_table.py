"""What one side knows that the other has too, for the length of one task: objects, and blocks of memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

from gpucells.serialize import frames
from gpucells.serialize.pickler import TravelError, Unpacker, can_pickle, unable_to_travel
from gpucells.tensors.blocks import Block, Extent
from gpucells.workers.messages import Batch
from gpucells.workers.packer import LivePacker

EDITS = "<edits>"  # in a worker's batch: the changes to what it was sent
_PER_BATCH = 1 << 40  # keys of objects, and numbers of blocks


@dataclass(slots=True)
class Packed:
    batch: Batch  # its `block_info` is for the sender to fill in
    packer: LivePacker
    blocks: dict[int, Block] = field(default_factory=dict)  # those that the other side lacks
    sizes: dict[str, int] = field(default_factory=dict)  # of each variable's pickle
    stranded: dict[str, str] = field(default_factory=dict)


class ObjectTable:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.keys: dict[int, int] = {}  # by the id of an object
        self.objects: dict[int, object] = {}  # by key
        self.blocks: dict[int, Block] = {}
        self.variables: dict[int, str] = {}  # by block: the first variable that led to it
        self.tensors: defaultdict[int, list[Any]] = defaultdict(list)  # by block
        self._namespace = namespace
        self._batches = 0
        self._index: list[tuple[int, int, int]] = []  # the device, address and number of each block

    def can_go(self, thing: object) -> bool:
        return can_pickle(thing, self._namespace, self.keys)

    def pack_what_can_go(self, values: dict[str, Any], strand: Iterable[str]) -> Packed:
        """An object that cannot be pickled is replaced by one that raises when it is used."""
        stay: dict[int, object] = {id(values[name]): values[name] for name in strand}
        tried: set[str] = set()
        while True:
            try:
                return self.pack(values, stay)
            except TravelError as error:
                value = values[error.name]
                if id(value) in stay:
                    raise
                whole = error.name in tried and error.name != EDITS
                found = {id(value): value} if whole else unable_to_travel(value, self._namespace, self.keys)
                if error.name in tried and not whole:
                    raise
                tried.add(error.name)
                stay |= found

    def pack(
        self, values: dict[str, Any], stay: Container[int] = (), substitutes: dict[int, Any] | None = None
    ) -> Packed:
        packer = LivePacker(self._namespace, self.keys, stay, substitutes)
        owners: list[str] = []
        sizes, stranded = {}, {}
        for name, value in values.items():
            before = packer.size
            try:
                packer.add(value)
            except Exception as error:
                raise TravelError(name, packer.last) from error
            sizes[name] = packer.size - before
            owners += [name] * (len(packer.extents) - len(owners))
            if packer.stranded:
                stranded[name], packer.stranded = packer.stranded[0], []
        self._batches += 1
        data, lasting = packer.close()
        numbers, new = self._gather([extent.block for extent in packer.extents])
        extents = [self._locate(extent, numbers[extent.block]) for extent in packer.extents]
        for name, extent, (number, _, _) in zip(owners, packer.extents, extents, strict=True):
            self.variables.setdefault(number, name)
            if extent.tensor is not None:
                self.tensors[number].append(extent.tensor)
        self._learn(self._batches, lasting)
        batch = Batch(self._batches, list(values), data, extents, list(lasting))
        return Packed(batch, packer, new, sizes, stranded)

    def unpack(
        self, batch: Batch, blocks: dict[int, Block], loaded: Callable[[str, Any], None]
    ) -> list[object]:
        """Pass each variable to `loaded`, and return the objects whose identity matters."""
        self._batches = batch.number
        for number, block in blocks.items():
            self._add(number, block)
        self._index.sort()
        extents = [Extent(self.blocks[number], offset, size) for number, offset, size in batch.extents]
        unpacker = Unpacker(batch.data, self._namespace, self.objects, extents)
        for name in batch.names:
            try:
                value = unpacker.load()
            except Exception as error:
                raise TravelError(name, None) from error
            loaded(name, value)
        for extent, (number, _, _) in zip(extents, batch.extents, strict=True):
            if extent.tensor is not None:
                self.tensors[number].append(extent.tensor)
        memo = unpacker.memo.copy()
        for thing in memo.values():
            frames.mark_shared(thing)
        lasting: dict[int, object] = {at: memo[at] for at in batch.lasting}
        self._learn(batch.number, lasting)
        return list(lasting.values())

    def forget(self, batch: Batch) -> None:
        """From here on, what was in it counts as made on this side."""
        for at in batch.lasting:
            key = batch.number * _PER_BATCH + at
            if self.keys.get(identity := id(self.objects.pop(key))) == key:
                del self.keys[identity]
        self._index = [entry for entry in self._index if entry[2] not in batch.block_info]

    def _learn(self, batch: int, lasting: dict[int, object]) -> None:
        for at, thing in lasting.items():
            self.objects[key := batch * _PER_BATCH + at] = thing
            self.keys.setdefault(id(thing), key)

    def _add(self, number: int, block: Block) -> None:
        self.blocks[number] = block
        self._index.append((*_place(block), number))

    def _gather(self, blocks: list[Block]) -> tuple[dict[Block, int], dict[int, Block]]:
        """The number of each, and the new ones. Those that overlap become one, which keeps aliases."""
        numbers = {block: number for block in blocks if (number := self._find(block)) is not None}
        merged: list[Block] = []
        first, unknown = self._batches * _PER_BATCH, (block for block in blocks if block not in numbers)
        for block in sorted(unknown, key=lambda block: (_place(block), -block.nbytes)):
            if merged and _reaches(merged[-1], block):
                merged[-1].absorb(block)
            else:
                merged.append(block)
            numbers[block] = first + len(merged) - 1
        new = dict(enumerate(merged, first))
        for number, block in new.items():
            self._add(number, block)
        self._index.sort()
        return numbers, new

    def _find(self, block: Block) -> int | None:
        at = bisect.bisect_right(self._index, (*_place(block), float("inf")))
        for _, _, number in reversed(self._index[max(0, at - 4) : at]):
            known = self.blocks[number]
            if _reaches(known, block) and _fits(block, known) and known.intact:
                return number
        return None

    def _locate(self, extent: Extent, number: int) -> tuple[int, int, int]:
        start = extent.block.address - self.blocks[number].address if extent.nbytes else 0
        return number, start + extent.offset, extent.nbytes


def _place(block: Block) -> tuple[int, int]:
    if block.remote:
        return -2, id(block.remote)
    device = -1 if block.gpu is None else block.gpu
    return (device, block.address) if block.nbytes else (-10 - device, 0)


def _reaches(first: Block, second: Block) -> bool:
    """Whether the second starts inside the first."""
    (device, start), (other_device, other_start) = _place(first), _place(second)
    return device == other_device and (
        start == other_start or (device >= -1 and start < other_start < first.end)
    )


def _fits(block: Block, known: Block) -> bool:
    return not block.nbytes or block.end <= known.end
