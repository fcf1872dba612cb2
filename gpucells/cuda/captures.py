"""CUDA graphs: which exist, and guarding a capture that could not be foreseen from the cells beside it."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from gpucells.isolation.compiled import never_compiled
from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches

_PATIENCE = 120  # seconds. The capturing cell may be waiting for this one, and an error beats a hang


class Captures:
    def __init__(self) -> None:
        self._lock: Any = forks.rlock()  # held throughout a capture, of which a process may have one
        self._open: list[tuple[Any, Any]] = []  # the stream that is being captured, and its graph
        self._device_waits: weakref.WeakSet[Any] = weakref.WeakSet()  # a lock for each that is under way
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searched = False

    def any_graph_lives(self) -> bool:
        if not self._searched:  # for those from before `guard`; only once, as it goes through the whole heap
            self._searched, graph = True, sys.modules["torch"].cuda.CUDAGraph
            classes = graph, *graph.__subclasses__()
            self._graphs.update(each for each in gc.get_referrers(*classes) if type(each) in classes)
        return bool(self._graphs)

    def is_capturing(self, stream: Any) -> bool:
        return any(stream.stream_id == each.stream_id for each, _ in self._open.copy())

    def is_open_here(self) -> bool:
        return bool(self._open and self._lock._is_owned())

    def end_abandoned(self) -> None:
        """A capture that this thread began and did not end, as after an error."""
        if self.is_open_here():
            stream, graph = self._open[-1]
            with contextlib.suppress(RuntimeError), sys.modules["torch"].cuda.stream(stream):
                graph.capture_end()

    def _let_go(self) -> None:
        if self.is_open_here():
            self._open.pop()
            self._lock.release()

    def guard(
        self, patches: Patches, tasks_run: Callable[[], bool], own_generator: Callable[[], Any]
    ) -> None:
        """Every way to capture goes through these methods.

        `own_generator` may wait for an earlier task, and gives a way to call with the cell's own generator.
        """
        torch = sys.modules["torch"]
        begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

        @never_compiled
        def capture_begin(
            graph: Any, pool: Any = None, capture_error_mode: str = "global", **more: Any
        ) -> None:
            if capture_error_mode == "global" and tasks_run():
                capture_error_mode = "thread_local"  # or other cells' calls would fail, and spoil it
            stream, drawing = torch.cuda.current_stream(), own_generator()
            self._lock.acquire()
            self._open.append((stream, graph))
            try:
                self._graphs.add(graph)
                for under_way in list(self._device_waits):
                    with under_way:
                        pass
                drawing(lambda: begin(graph, pool=pool, capture_error_mode=capture_error_mode, **more))
            except BaseException:
                self._let_go()
                raise

        @never_compiled
        def capture_end(graph: Any) -> None:
            try:
                end(graph)
            finally:
                self._let_go()

        patches.set(torch.cuda.CUDAGraph, "capture_begin", capture_begin)
        patches.set(torch.cuda.CUDAGraph, "capture_end", capture_end)
        for owner, name in table.DEVICE_WAITS.places():
            patches.set(owner, name, self._between_captures(getattr(owner, name)))

    def _between_captures(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Waiting for a whole device spoils a capture in any mode."""

        @never_compiled
        def wait_and_call(*args: Any) -> Any:
            under_way = forks.lock()
            with under_way:
                if self._lock.acquire(timeout=_PATIENCE):
                    try:
                        self._device_waits.add(under_way)
                    finally:
                        self._lock.release()
                return call(*args)

        return wait_and_call
