"""The GPU memory that an object keeps alive, found without running any of its code.

This goes further than the survey of what a cell may touch: into closures, tracebacks and autograd graphs.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

from gpucells.analysis.objects.inspector import LiveInspector
from gpucells.cuda.memory import graphs
from gpucells.model.devices import gpu_label
from gpucells.model.objects import Kind
from gpucells.model.snapshots import Through
from gpucells.patching.patches import loaded
from gpucells.tensors import buffers, proxies
from gpucells.tensors.gradients import gradient_of

_MOST_OBJECTS = 200_000
_KERNEL = ("IPython", "ipykernel", "gpucells")  # from their objects, everything can be reached
_INDIRECT = {
    FunctionType: Through.CLOSURE,
    TracebackType: Through.TRACEBACK,
    FrameType: Through.TRACEBACK,
    ModuleType: Through.GLOBALS,
}


class Block(NamedTuple):
    """Memory in a worker has no address here, and is given a negative one."""

    device: str
    start: int
    end: int
    through: Through | None


class Reach:
    def __init__(self, value: object, inspector: LiveInspector) -> None:
        self.blocks: list[Block] = []
        self.is_whole = True  # a backward pass hid no graph
        self._inspector = inspector
        self._seen: dict[int, object] = {}
        self._nodes: set[Any] = set()
        self._later: defaultdict[Through, list[Any]] = defaultdict(list)
        with buffers.without_overrides():
            self._walk([value], None)
            while self._later:
                through, roots = self._later.popitem()
                self._walk(self._behind(through, roots), through)
        self._seen.clear()
        self._nodes.clear()

    def _walk(self, level: list[Any], through: Through | None) -> None:
        while level and len(self._seen) < _MOST_OBJECTS:
            wanted = set(filter(self._may_hold, set(map(type, level))))
            new = {id(x): x for x in level if type(x) in wanted and id(x) not in self._seen} if wanted else {}
            self._seen |= new
            level = []
            for thing in new.values():
                if buffers.is_tensor(thing) or buffers.is_array(thing, "cupy"):
                    level += self._visit_buffer(thing, through)
                elif through or type(thing) not in _INDIRECT:
                    level += self._inside(thing)
                else:
                    self._later[_INDIRECT[type(thing)]].append(thing)

    def _may_hold(self, cls: type) -> bool:
        if cls in _INDIRECT or issubclass(cls, BaseException | dict | type):
            return True
        kind = self._inspector.sort(cls).kind
        return kind is Kind.BUFFER or not (kind in (Kind.INERT, Kind.SETTINGS) or _is_kernels(cls.__module__))

    def _inside(self, thing: Any) -> list[Any]:
        cls = type(thing)
        if cls is FunctionType:
            return [thing.__closure__, thing.__defaults__, thing.__kwdefaults__, vars(thing)]
        if cls is ModuleType:
            return list(vars(thing).values()) if self._inspector.is_own_module(vars(thing)) else []
        if cls is FrameType:
            if _is_kernels(thing.f_globals.get("__name__")):
                return []
            return [each for each in gc.get_referents(thing) if type(each) is not FrameType]
        is_foreign = issubclass(cls, type) and not self._inspector.is_own(thing)
        is_namespace = cls is dict and ("__builtins__" in thing or "__build_class__" in thing)
        return [] if is_foreign or is_namespace else gc.get_referents(thing)

    def _behind(self, through: Through, roots: list[Any]) -> list[Any]:
        if through is not Through.GRAPH:
            return [each for root in roots for each in self._inside(root)]
        try:
            return graphs.kept_by(roots, self._nodes)
        except graphs.BackwardPassRuns:
            self.is_whole = False
            return []

    def _visit_buffer(self, buffer: Any, through: Through | None) -> list[Any]:
        if remote := proxies.remote_of(buffer):
            if place := remote.source.place:
                start = -id(remote) << 48
                self.blocks.append(Block(place, start, start + remote.nbytes, through))
        elif (index := buffers.gpu_of(buffer)) is not None:
            _, start, size = buffers.memory_of(buffer) or (None, 0, 0)
            if start and size:
                self.blocks.append(Block(gpu_label(index), start, start + size, through))
        if not buffers.is_tensor(buffer):
            return []
        inside = list(vars(buffer).values())
        if buffer.layout is loaded("torch").sparse_coo:
            inside += [buffer._indices(), buffer._values()]
        if (node := buffer.grad_fn) is None:
            inside.append(gradient_of(buffer))
        elif through:
            inside += self._behind(Through.GRAPH, [node])
        else:
            self._later[Through.GRAPH].append(node)
        return inside


def _is_kernels(module: object) -> bool:
    return str(module).partition(".")[0] in _KERNEL
