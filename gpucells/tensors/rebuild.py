"""Copy an object with other tensors in the place of its own."""

from __future__ import annotations

import copy
import gc
from collections import defaultdict
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gpucells.model.objects import Inspector, Kind
from gpucells.tensors import buffers

_CODE = (type, FunctionType, BuiltinFunctionType, ModuleType)


class Graph:
    """The objects that can be reached from some roots, without entering code or buffers."""

    def __init__(self, roots: list[object], inspector: Inspector) -> None:
        self.buffers: list[Any] = []  # tensors and CuPy arrays
        self._objects = {id(root): root for root in roots}
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        pending = list(self._objects.values())
        while pending:
            thing = pending.pop()
            if buffers.is_tensor(thing) or buffers.is_array(thing, "cupy"):
                self.buffers.append(thing)
            elif not isinstance(thing, _CODE) and inspector.kind(thing) not in (Kind.INERT, Kind.BUFFER):
                children = gc.get_referents(thing)
                wanted = {cls for cls in set(map(type, children)) if cls not in (int, float, str, bytes)}
                for child in (child for child in children if type(child) in wanted) if wanted else ():
                    self._holders[id(child)].append(id(thing))
                    if id(child) not in self._objects:
                        self._objects[id(child)] = child
                        pending.append(child)

    def rebuilder(self, replacements: dict[int, Any], share_the_rest: bool) -> Callable[[Any], Any]:
        """Copies from one rebuilder keep their aliases of each other.

        With `share_the_rest`, only the objects that lead to a replaced buffer are copied.
        """
        memo = dict(replacements)
        if share_the_rest:
            leading, pending = set(replacements), list(replacements)
            while pending:
                new = set(self._holders[pending.pop()]) - leading
                leading |= new
                pending += new
            memo |= {key: thing for key, thing in self._objects.items() if key not in leading}
        return lambda root: copy.deepcopy(root, memo)
