"""Large blocks in Ray's object store. The kernel hands on the reference, and nodes exchange the bytes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy
import ray

from gpucells.model.errors import VariableLost
from gpucells.tensors import blocks
from gpucells.tensors.blocks import Block
from gpucells.workers.transports.payloads import Copied, Payload


@dataclass(frozen=True, slots=True)
class InStore(Copied):
    reference: Any

    def source(self) -> Block:
        _require_connection()
        try:
            array = ray.get(self.reference)
        except ray.exceptions.ObjectLostError:
            raise VariableLost(
                "A variable was lost on its way, with the Ray worker that held it. Run the cell that made "
                "it again."
            ) from None
        return Block(array.ctypes.data, array.nbytes, None, [array])


def through_object_store(block: Block) -> tuple[Payload, object]:
    _require_connection()
    if block.gpu is not None:
        block = blocks.clone(block, None, for_torch=False)
    # Ray writes an array straight into the store, and readers map it from there.
    payload = InStore(ray.put(numpy.frombuffer(block.view(), "u1")))
    return payload, payload


def _require_connection() -> None:
    if not ray.is_initialized():
        raise VariableLost("A variable was lost on its way, because Ray was shut down. Run this cell again.")
