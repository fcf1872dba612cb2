"""A task's variables in its worker: receiving inputs, and sending back what it made and changed."""

from __future__ import annotations

import dataclasses
import importlib
import uuid
from typing import Any

from gpucells.adapters import blocks, buffers
from gpucells.adapters.blocks import LARGE, Block
from gpucells.adapters.checksums import checksum
from gpucells.backends.changes import Changes, Edit
from gpucells.backends.messages import Cargo, Deliver, Finish, Finished
from gpucells.backends.mirror import EDITS, Mirror
from gpucells.backends.parcels import Inline, Parcel
from gpucells.backends.worker.overlay import Overlay
from gpucells.execution.namespace import ABSENT


class Depot:
    def __init__(self, namespace: dict[str, Any], kept: dict[str, Any], overlay: Overlay) -> None:
        self._overlay = overlay
        self.inputs: dict[str, Any] = {}
        self.lent: dict[str, Any] = {}  # what has been put in the real namespace
        self.has_gpu = True
        self._namespace = namespace
        self._kept = kept
        self._mirror = Mirror(namespace)
        self._changes = Changes(self._mirror.keys)
        self._edits: list[Edit] | None = None
        self._replaced: list[str] = []
        self._cargo: dict[int, Cargo] = {}
        self._stamps: dict[int, tuple[bytes, list[int | None]]] = {}

    @property
    def holds_much(self) -> bool:
        return any(block.nbytes >= LARGE or block.gpu is not None for block in self._mirror.blocks.values())

    def receive(self, delivery: Deliver) -> None:
        shipment = delivery.shipment
        for name, module in delivery.modules.items():
            if name not in self._namespace:
                self._namespace[name] = self.lent[name] = importlib.import_module(module)
        for module, constants in delivery.constants.items():
            vars(importlib.import_module(module)).update(constants)
        opened = {number: self._open(cargo) for number, cargo in shipment.cargo.items()}
        if delivery.private:
            for number, gpu in delivery.moved.items():
                opened[number] = blocks.clone(
                    opened[number], gpu if self.has_gpu else None, shipment.cargo[number].for_torch
                )
        values: dict[str, Any] = {}
        lasting = self._mirror.unpack(shipment, opened, values.__setitem__ if delivery.state else self._take)
        if state := delivery.state:
            self._overlay.install(state, {state.members[name]: value for name, value in values.items()})
        if not delivery.private:
            self._cargo |= shipment.cargo
            self._changes.watch(lasting)
            self._stamps |= {number: self._stamp(number) for number in opened}
        else:
            self._mirror.forget(shipment)

    def _take(self, name: str, value: Any) -> None:
        self.inputs[name] = value
        if self._namespace.get(name, ABSENT) is self.lent.get(name, ABSENT):
            self._namespace[name] = self.lent[name] = value

    def _open(self, cargo: Cargo) -> Block:
        if not self.has_gpu:
            cargo = dataclasses.replace(cargo, gpu=None)
        if cargo.parcel is None:
            block: Block = self._kept[cargo.key or ""]
            return (
                block if block.gpu == cargo.gpu else self._keep(cargo, blocks.clone(block, cargo.gpu, True))
            )
        if cargo.shared:
            return cargo.parcel.source()
        return self._keep(cargo, cargo.parcel.open(cargo.gpu, cargo.for_torch))

    def _keep(self, cargo: Cargo, block: Block) -> Block:
        if cargo.key:
            self._kept[cargo.key] = block
        return block

    def _stamp(self, number: int) -> tuple[bytes, list[int | None]]:
        with buffers.without_overrides():
            versions = [buffers.version(tensor) for tensor in self._mirror.tensors[number]]
        return b"" if self._cargo[number].shared else checksum(self._mirror.blocks[number]), versions

    def _has_changed(self, number: int, expected: set[int]) -> bool:
        block, (before, versions) = self._mirror.blocks[number], self._stamps[number]
        if block.gpu is None and block.nbytes < LARGE:
            return checksum(block) != before
        if number in expected:
            return True
        now = self._stamp(number)
        return now[0] != before or now[1][: len(versions)] != versions

    def send_back(self, values: dict[str, Any], finish: Finish) -> Finished:
        mirror = self._mirror
        moved = {number for number in self._cargo if not mirror.blocks[number].intact}
        changed: dict[int, Parcel | None] = {}
        for number, cargo in self._cargo.items():
            if number not in moved and number in self._stamps and self._has_changed(number, finish.expected):
                changed[number] = None if cargo.key or cargo.shared else Inline.of(mirror.blocks[number])
        if self._edits is None:
            tracked = [name for name, value in self.inputs.items() if id(value) in mirror.keys]
            self._edits = self._changes.edits(mirror.can_go)
            self._edits += self._overlay.edits(self._changes.replaced, mirror.can_go)
            self._replaced = [name for name in tracked if id(self.inputs[name]) not in mirror.keys]
        replaced = {name: self.inputs[name] for name in self._replaced if name not in values}
        present = {name: value for name, value in values.items() if value is not ABSENT}
        packed = mirror.pack_what_can_go({**present, **replaced, EDITS: self._edits}, finish.strand)
        for number, block in packed.blocks.items():
            packed.shipment.cargo[number] = self._cargo_for(block, finish.keep_all)
        mirror.forget(packed.shipment)  # it may be asked for again
        deleted = [name for name in values if name not in present]
        names = {number: mirror.variables[number] for number in packed.blocks}
        outdated = [key for key, thing in mirror.objects.items() if id(thing) in self._changes.replaced]
        about = packed.stranded, names, packed.sizes
        return Finished(packed.shipment, deleted, changed, moved, list(replaced), *about, outdated=outdated)

    def _cargo_for(self, block: Block, keep_all: bool) -> Cargo:
        if block.nbytes < LARGE and not (keep_all and block.nbytes and block.gpu is not None):
            return Cargo(block.nbytes, block.gpu, block.for_torch, Inline.of(block))
        self._kept[key := uuid.uuid4().hex] = block
        return Cargo(block.nbytes, block.gpu, block.for_torch, key=key, may_stay=not block.arrays)
