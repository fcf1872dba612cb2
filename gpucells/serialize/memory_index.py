"""Number the memory behind some tensors and arrays, in a way that does not depend on its addresses."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator

from gpucells.model.units import MIB
from gpucells.tensors import blocks
from gpucells.tensors.blocks import Block, Extent

_CHUNK = 64 * MIB


class MemoryIndex:
    def __init__(self, parts: Iterable[Block]) -> None:
        """Parts that overlap become one block. Blocks are numbered as they first appear."""
        parts = [part for part in parts if part.nbytes]
        self._sorted: list[Block] = []
        for part in sorted(parts, key=_place):
            last = self._sorted[-1] if self._sorted else None
            if last is None or last.gpu != part.gpu or last.end <= part.address:
                self._sorted.append(last := Block(part.address, 0, part.gpu))
            last.absorb(part)
        self.blocks = list(dict.fromkeys(filter(None, map(self._holder, parts))))
        self._numbers = {block: number for number, block in enumerate(self.blocks)}

    def find(self, part: Block) -> tuple[int, int] | None:
        """The number of the block that holds all of it, and its offset there."""
        holder = self._holder(part)
        return (self._numbers[holder], part.address - holder.address) if holder else None

    def _holder(self, part: Block) -> Block | None:
        at = bisect.bisect_right(self._sorted, _place(part), key=_place)
        block = self._sorted[at - 1] if at and part.nbytes else None
        return block if block and block.gpu == part.gpu and part.end <= block.end else None


def _place(block: Block) -> tuple[int, int]:
    return -1 if block.gpu is None else block.gpu, block.address


def memory_of(extent: Extent) -> Block:
    """It is fetched, if it is still in a worker."""
    if extent.block.remote is None:
        return extent.block
    whole = extent.block.remote.fetch()
    return Block.of_storage(whole.storage(extent.offset, extent.nbytes))


def chunks(block: Block) -> Iterator[memoryview]:
    """Its bytes, a little at a time, so that the work can be stopped and takes little host memory."""
    for start in range(0, block.nbytes, _CHUNK):
        part = Block(block.address + start, min(_CHUNK, block.nbytes - start), block.gpu, block.owners)
        yield (part if part.gpu is None else blocks.clone(part, None, for_torch=True)).view()
