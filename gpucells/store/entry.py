"""The format of one stored file.

    "gpucells", the format version (u32), the parts, an index in JSON, its length (u64) and CRC-32 (u32)

Numbers are little-endian. The index comes last, so that parts can be streamed and a short file shows at once.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

FORMAT = 1
_MAGIC = b"gpucells"
_HEAD = struct.Struct("<8sI")
_TAIL = struct.Struct("<QI")


class Unreadable(Exception):
    """Its text completes "The entry ..."."""


class Damaged(Unreadable):
    def __init__(self) -> None:
        super().__init__("is damaged")


class Part(NamedTuple):
    nbytes: int
    chunks: Iterable[bytes | memoryview]

    @classmethod
    def of(cls, data: bytes) -> Part:
        return cls(len(data), [data])


def write(file: BinaryIO, about: dict[str, Any], parts: Iterable[Part]) -> None:
    file.write(_HEAD.pack(_MAGIC, FORMAT))
    table = []
    for part in parts:
        checksum = 0
        for chunk in part.chunks:
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        table.append((part.nbytes, checksum))
    index = json.dumps({"about": about, "parts": table}).encode()
    file.write(index + _TAIL.pack(len(index), zlib.crc32(index)))


class Entry:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        size = file.seek(0, os.SEEK_END)
        magic, version = _HEAD.unpack(self._read(0, _HEAD.size))
        if magic != _MAGIC or not version:
            raise Damaged
        if version > FORMAT:
            raise Unreadable(f"has format {version}, which needs a newer gpucells")
        length, checksum = _TAIL.unpack(self._read(size - _TAIL.size, _TAIL.size))
        index = json.loads(self._checked(size - _TAIL.size - length, length or -1, checksum))
        self.about: dict[str, Any] = index["about"]
        self._parts: list[tuple[int, int]] = index["parts"]

    def parts(self) -> Iterator[bytearray]:
        start = _HEAD.size
        for nbytes, checksum in self._parts:
            yield self._checked(start, nbytes, checksum)
            start += nbytes

    def _checked(self, start: int, nbytes: int, checksum: int) -> bytearray:
        if zlib.crc32(data := self._read(start, nbytes)) != checksum:
            raise Damaged
        return data

    def _read(self, start: int, nbytes: int) -> bytearray:
        if start < 0 or nbytes < 0:
            raise Damaged
        self._file.seek(start)
        if self._file.readinto(data := bytearray(nbytes)) != nbytes:  # type: ignore[attr-defined]
            raise Damaged
        return data
