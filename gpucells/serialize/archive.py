"""Variables as the parts of a stored entry: a table in JSON, their pickles, and each block of memory.

The pickles name functions of the modules in `renamed.py`. Entries that users have stored must go on opening,
so those functions keep their names and arguments. tests/stored has the samples.
"""

from __future__ import annotations

import io
import json
import marshal
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from gpucells.serialize import bars, frames, memory_index, renamed
from gpucells.serialize.memory_index import MemoryIndex
from gpucells.serialize.pickler import Packer, TravelError, Unpacker
from gpucells.store.entry import Part
from gpucells.tensors import autograd, blocks
from gpucells.tensors.blocks import Block, Extent

Reference = int | str


@dataclass(slots=True)
class Notebook:
    """What is there both when variables are stored and when they are restored. It is only referred to."""

    namespace: dict[str, Any]
    refer: Callable[[object], Reference | None]
    resolve: Callable[[Any], object]
    memory: MemoryIndex = field(default_factory=lambda: MemoryIndex(()))
    filename: str = ""  # of the cell


def pack(values: dict[str, Any], notebook: Notebook) -> list[Part]:
    writer = _Writer(notebook)
    for name, value in values.items():
        try:
            writer.add(value)
        except Exception as error:
            raise TravelError(name, writer.last) from error
    parts = list(map(memory_index.memory_of, writer.extents))
    own = MemoryIndex(part for part in parts if not notebook.memory.find(part))
    extents = [
        {
            "theirs": notebook.memory.find(part),
            "own": own.find(part),
            "nbytes": part.nbytes,
            "gpu": part.gpu,
            "had_graph": autograd.has_graph(extent.tensor),
        }
        for extent, part in zip(writer.extents, parts, strict=True)
    ]
    layout = [{"gpu": block.gpu, "for_torch": block.for_torch} for block in own.blocks]
    table = json.dumps({"names": list(values), "blocks": layout, "extents": extents})
    memory = (Part(block.nbytes, memory_index.chunks(block)) for block in own.blocks)
    return [Part.of(table.encode()), Part.of(writer.close()[0]), *memory]


def unpack(
    parts: Iterator[bytearray], notebook: Notebook, place: Callable[[int], int | None], sever: bool
) -> dict[str, Any]:
    """`place` chooses a GPU for what was on one. Every part is read before any pickle is loaded."""

    def device(described: dict[str, Any]) -> int | None:
        return None if described["gpu"] is None else place(described["gpu"])

    table, pickles = json.loads(next(parts)), bytes(next(parts))
    own = [
        blocks.clone(blocks.around(next(parts)), device(block), block["for_torch"])
        for block in table["blocks"]
    ]
    extents = []
    for each in table["extents"]:
        number, offset = each["theirs"] or each["own"] or (None, 0)
        source = notebook.memory.blocks if each["theirs"] else own
        block = Block(0, 0, device(each)) if number is None else source[number]
        extents.append(Extent(block, offset, each["nbytes"]))
    reader = _Reader(pickles, notebook, extents)
    values = {name: reader.load() for name in table["names"]}
    for thing in reader.memo.copy().values():
        frames.mark_shared(thing)
    for extent, each in zip(extents, table["extents"], strict=True):
        if sever and each["had_graph"]:
            autograd.mark_severed(extent.tensor)
    return values


class _Filename:
    """Stands for that of the cell, which differs from run to run."""


class _Writer(Packer):
    def __init__(self, notebook: Notebook) -> None:
        super().__init__(notebook.namespace, {})
        self._notebook = notebook

    def persistent_id(self, thing: object) -> Any:
        if thing is _Filename:
            return ("filename",)
        reference = self._notebook.refer(thing)
        return super().persistent_id(thing) if reference is None else ("notebook", reference)

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is CodeType and thing.co_filename == self._notebook.filename:
            self.last = CodeType
            return _load_code, (marshal.dumps(thing), _Filename)
        if isinstance(thing, io.IOBase) and thing.closed:  # as after `with open(...) as file`
            return _ClosedFile, ({name: getattr(thing, name, None) for name in ("name", "mode")},)
        return bars.reduce(thing, self._can_store) or super().reducer_override(thing)

    def _can_store(self, thing: object) -> bool:
        try:
            _Writer(self._notebook).add(thing)
        except Exception:
            return False
        return True


class _Reader(Unpacker):
    def __init__(self, data: bytes, notebook: Notebook, extents: list[Extent]) -> None:
        super().__init__(data, notebook.namespace, {}, extents)
        self._notebook = notebook

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(renamed.present_name(module), name)

    def persistent_load(self, key: Any) -> object:
        match key:
            case ("filename",):
                return self._notebook.filename
            case ("notebook", reference):
                return self._notebook.resolve(reference)
        return super().persistent_load(key)


class _ClosedFile(io.StringIO):
    def __init__(self, attributes: dict[str, Any]) -> None:
        super().__init__()
        vars(self).update(attributes)
        self.close()


def _load_code(data: bytes, filename: str) -> CodeType:
    def moved(code: Any) -> Any:
        if type(code) is not CodeType:
            return code
        return code.replace(co_filename=filename, co_consts=tuple(map(moved, code.co_consts)))

    code: CodeType = moved(marshal.loads(data))
    return code
