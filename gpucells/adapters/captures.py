"""CUDA graphs: which exist, and guarding a capture that could not be foreseen from the cells beside it."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any

from gpucells.model import forks
from gpucells.model.patches import Patches

_DEVICE_WIDE = ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice")


class Captures:
    def __init__(self) -> None:
        self._lock: Any = forks.rlock()  # held throughout a capture, of which a process may have one
        self._streams: list[Any] = []  # that are being captured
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
        return stream in self._streams

    def let_go(self) -> None:
        """This thread's capture, if it began one, has ended or never will."""
        if self._streams and self._lock._is_owned():
            self._streams.pop()
            self._lock.release()

    def guard(self, patches: Patches, tasks_run: Callable[[], bool], drawing: Callable[[Any], Any]) -> None:
        """Every way to capture goes through these methods. `drawing` calls with the cell's own generator."""
        torch = sys.modules["torch"]
        begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

        @functools.wraps(begin)
        def capture_begin(
            graph: Any, pool: Any = None, capture_error_mode: str = "global", **more: Any
        ) -> None:
            if capture_error_mode == "global" and tasks_run():
                capture_error_mode = "thread_local"  # or other cells' calls would fail, and spoil it
            stream = torch.cuda.current_stream()
            self._lock.acquire()
            self._streams.append(stream)
            try:
                self._graphs.add(graph)
                for under_way in list(self._device_waits):
                    with under_way:
                        pass
                drawing(lambda: begin(graph, pool=pool, capture_error_mode=capture_error_mode, **more))
            except BaseException:
                self.let_go()
                raise

        @functools.wraps(end)
        def capture_end(graph: Any) -> None:
            try:
                end(graph)
            finally:
                self.let_go()

        patches.set(torch.cuda.CUDAGraph, "capture_begin", capture_begin)
        patches.set(torch.cuda.CUDAGraph, "capture_end", capture_end)
        for name in _DEVICE_WIDE:
            if call := getattr(torch._C, name, None):
                patches.set(torch._C, name, self._between_captures(call))

    def _between_captures(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """Waiting for a whole device spoils a capture in any mode."""

        @functools.wraps(call)
        def wait_and_call(*args: Any) -> Any:
            under_way = forks.lock()
            with under_way:
                with self._lock:
                    self._device_waits.add(under_way)
                return call(*args)

        return wait_and_call
