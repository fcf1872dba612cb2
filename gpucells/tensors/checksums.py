"""Whether a block's bytes have changed. torch's version counters miss writes through `.data` and numpy."""

from __future__ import annotations

import importlib
import zlib

from gpucells.patching.patches import loaded
from gpucells.tensors import blocks
from gpucells.tensors.blocks import LARGE, Block

# Words in a row. It is a prime, so that no tensor's rows are likely to line up with these.
_WIDTH = 8191
_ROW = 8 * _WIDTH


def checksum(block: Block) -> bytes:
    """Of every byte. A large block is summed by rows and by columns, which is several times a CRC's speed."""
    if block.remote:
        return b""
    if block.nbytes < LARGE:
        return _bytes(block)
    start = -block.address % 8
    rows = (block.nbytes - start) // _ROW
    head, table, tail = (
        Block(block.address + offset, nbytes, block.gpu, block.owners)
        for offset, nbytes in (
            (0, start),
            (start, rows * _ROW),
            (start + rows * _ROW, (block.nbytes - start) % _ROW),
        )
    )
    sums = _host_sums(table, rows) if block.gpu is None else _device_sums(table, rows)
    return zlib.crc32(_bytes(head) + sums + _bytes(tail)).to_bytes(4)


def _bytes(block: Block) -> bytes:
    return bytes((block if block.gpu is None else blocks.clone(block, None, for_torch=True)).view())


def _host_sums(block: Block, rows: int) -> bytes:
    if (numpy := loaded("numpy")) is None:
        return zlib.crc32(block.view()).to_bytes(4)
    table = numpy.frombuffer(block.view(), "u8").reshape(rows, _WIDTH)
    return bytes(table.sum(0).tobytes() + table.sum(1).tobytes())


def _device_sums(block: Block, rows: int) -> bytes:
    torch = importlib.import_module("torch")
    with blocks.plainly():
        table = torch.empty(0, dtype=torch.int64, device=blocks.device(block.gpu))
        table.set_(block.storage(0, block.nbytes), 0, (rows, _WIDTH))
        sums = torch.zeros(_WIDTH + rows, dtype=torch.int64, device="cpu").to(table.device)
        torch.sum(table, 0, out=sums[:_WIDTH])
        torch.sum(table, 1, out=sums[_WIDTH:])
    return _bytes(Block.behind(sums))
