"""A task's variables in its worker: receiving inputs, and sending back what it made and changed."""

from __future__ import annotations

import dataclasses
import importlib
import uuid
from typing import Any

from gpucells.execute.namespace import ABSENT
from gpucells.tensors import blocks, buffers
from gpucells.tensors.blocks import LARGE, Block
from gpucells.tensors.checksums import checksum
from gpucells.workers.changes import Changes, Edit
from gpucells.workers.messages import BlockInfo, Deliver, Finish, Finished
from gpucells.workers.object_table import EDITS, ObjectTable
from gpucells.workers.transports.payloads import Inline, Payload
from gpucells.workers.worker_side.overlay import Overlay


class WorkerExchange:
    def __init__(self, namespace: dict[str, Any], kept: dict[str, Any], overlay: Overlay) -> None:
        self._overlay = overlay
        self.inputs: dict[str, Any] = {}
        self.lent: dict[str, Any] = {}  # what has been put in the real namespace
        self.has_gpu = True
        self._namespace = namespace
        self._kept = kept
        self._table = ObjectTable(namespace)
        self._changes = Changes(self._table.keys)
        self._edits: list[Edit] | None = None
        self._replaced: list[str] = []
        self._received: dict[int, BlockInfo] = {}  # the blocks whose changes go back
        self._stamps: dict[int, tuple[bytes, list[int | None]]] = {}

    @property
    def holds_much(self) -> bool:
        return any(block.nbytes >= LARGE or block.gpu is not None for block in self._table.blocks.values())

    def receive(self, delivery: Deliver) -> None:
        batch = delivery.batch
        for name, module in delivery.modules.items():
            if name not in self._namespace:
                self._namespace[name] = self.lent[name] = importlib.import_module(module)
        for module, constants in delivery.constants.items():
            vars(importlib.import_module(module)).update(constants)
        opened = {number: self._open(info) for number, info in batch.block_info.items()}
        if delivery.private:
            for number, gpu in delivery.moved.items():
                opened[number] = blocks.clone(
                    opened[number], gpu if self.has_gpu else None, batch.block_info[number].for_torch
                )
        values: dict[str, Any] = {}
        lasting = self._table.unpack(batch, opened, values.__setitem__ if delivery.state else self._take)
        if state := delivery.state:
            self._overlay.install(state, {state.members[name]: value for name, value in values.items()})
        if not delivery.private:
            self._received |= batch.block_info
            self._changes.watch(lasting)
            self._stamps |= {number: self._stamp(number) for number in opened}
        else:
            self._table.forget(batch)

    def _take(self, name: str, value: Any) -> None:
        self.inputs[name] = value
        if self._namespace.get(name, ABSENT) is self.lent.get(name, ABSENT):
            self._namespace[name] = self.lent[name] = value

    def _open(self, info: BlockInfo) -> Block:
        if not self.has_gpu:
            info = dataclasses.replace(info, gpu=None)
        if info.payload is None:
            block: Block = self._kept[info.key or ""]
            return block if block.gpu == info.gpu else self._keep(info, blocks.clone(block, info.gpu, True))
        if info.shared:
            return info.payload.source()
        return self._keep(info, info.payload.open(info.gpu, info.for_torch))

    def _keep(self, info: BlockInfo, block: Block) -> Block:
        if info.key:
            self._kept[info.key] = block
        return block

    def _stamp(self, number: int) -> tuple[bytes, list[int | None]]:
        with buffers.without_overrides():
            versions = [buffers.version(tensor) for tensor in self._table.tensors[number]]
        return b"" if self._received[number].shared else checksum(self._table.blocks[number]), versions

    def _has_changed(self, number: int, expected: set[int]) -> bool:
        block, (before, versions) = self._table.blocks[number], self._stamps[number]
        if block.gpu is None and block.nbytes < LARGE:
            return checksum(block) != before
        if number in expected:
            return True
        now = self._stamp(number)
        return now[0] != before or now[1][: len(versions)] != versions

    def send_back(self, values: dict[str, Any], finish: Finish) -> Finished:
        table = self._table
        moved = {number for number in self._received if not table.blocks[number].intact}
        changed: dict[int, Payload | None] = {}
        for number, info in self._received.items():
            if number not in moved and number in self._stamps and self._has_changed(number, finish.expected):
                changed[number] = None if info.key or info.shared else Inline.of(table.blocks[number])
        if self._edits is None:
            tracked = [name for name, value in self.inputs.items() if id(value) in table.keys]
            self._edits = self._changes.edits(table.can_go)
            self._edits += self._overlay.edits(self._changes.replaced, table.can_go)
            self._replaced = [name for name in tracked if id(self.inputs[name]) not in table.keys]
        replaced = {name: self.inputs[name] for name in self._replaced if name not in values}
        present = {name: value for name, value in values.items() if value is not ABSENT}
        packed = table.pack_what_can_go({**present, **replaced, EDITS: self._edits}, finish.strand)
        for number, block in packed.blocks.items():
            packed.batch.block_info[number] = self._hand_out(block, finish.keep_all)
        table.forget(packed.batch)  # it may be asked for again
        deleted = [name for name in values if name not in present]
        names = {number: table.variables[number] for number in packed.blocks}
        outdated = [key for key, thing in table.objects.items() if id(thing) in self._changes.replaced]
        about = packed.stranded, names, packed.sizes
        return Finished(packed.batch, deleted, changed, moved, list(replaced), *about, outdated=outdated)

    def _hand_out(self, block: Block, keep_all: bool) -> BlockInfo:
        if block.nbytes < LARGE and not (keep_all and block.nbytes and block.gpu is not None):
            return BlockInfo(block.nbytes, block.gpu, block.for_torch, Inline.of(block))
        self._kept[key := uuid.uuid4().hex] = block
        return BlockInfo(block.nbytes, block.gpu, block.for_torch, key=key, may_stay=not block.arrays)
