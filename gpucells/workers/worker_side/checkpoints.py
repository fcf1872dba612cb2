"""A worker's checkpoints are kept by the kernel, so they outlive the worker and its machine."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpucells.model.errors import BadRequest
from gpucells.store.entry import Part
from gpucells.workers.messages import LoadCheckpoint, SaveCheckpoint

T = TypeVar("T")


class KernelStorage:
    def __init__(self, ask: Callable[[object], Any]) -> None:
        self._ask = ask

    def put(self, parts: list[Part]) -> None:
        self._request(SaveCheckpoint([b"".join(part.chunks) for part in parts]))

    def get(self, read: Callable[[Iterator[bytearray]], T]) -> T | None:
        parts = self._request(LoadCheckpoint())
        return None if parts is None else read(iter(parts))

    def _request(self, request: object) -> Any:
        if isinstance(answer := self._ask(request), str):
            raise BadRequest(answer)
        return answer
