"""CUDA graphs: which exist, and capturing them one at a time while other cells run on."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from gpucells.isolation.autocast import SharedCache
from gpucells.isolation.compiled import never_compiled
from gpucells.model import forks
from gpucells.model.context import TaskContext, current_task
from gpucells.patching import table
from gpucells.patching.patches import Patches

_PATIENCE = 120  # seconds. The capturing cell may be waiting for this one, and an error beats a hang
_BRIEF = 0.5  # seconds. Most captures are over sooner, and too many to list
_ROOM = 4
_TREES = "torch._inductor.cudagraph_trees"
_CAPTURERS = ("torch.cuda.graphs", _TREES)


@dataclass(frozen=True, slots=True)
class Cells:
    """What a capture needs to know and do, for the cell that this thread works for."""

    tasks_run: Callable[[], bool]
    # It may wait for an earlier task, and gives a way to call with the cell's own generator.
    await_generators: Callable[[], Callable[[Callable[[], Any]], Any]]
    await_capture: Callable[[threading.Event, TaskContext | None], None]
    await_own_streams: Callable[[], bool]  # False if the cell has none
    note_capture: Callable[[Any, Any], None]  # of a graph, on a stream


class Captures:
    def __init__(self) -> None:
        self._lock: Any = forks.rlock()  # held throughout a capture, of which a process may have one
        self._open: list[tuple[Any, Any]] = []  # the stream that is being captured, and its graph
        self._device_waits: weakref.WeakSet[Any] = weakref.WeakSet()  # a lock for each that is under way
        self._graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self._searched = False
        self._latest: tuple[threading.Event, TaskContext | None] = (
            threading.Event(),
            None,
        )  # its end, and whose
        self._latest[0].set()
        self._thread = 0  # of the latest
        self._autocast = SharedCache()  # until `guard`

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

    def open_in_this_cell(self) -> list[Any]:
        """The graphs that one of its threads is capturing."""
        graphs = [graph for _, graph in self._open.copy()]
        return graphs if self._latest[1] is current_task() else []

    def end_abandoned(self) -> None:
        """A capture that this thread began and did not end, as after an error."""
        if self.is_open_here():
            stream, graph = self._open[-1]
            with contextlib.suppress(RuntimeError), sys.modules["torch"].cuda.stream(stream):
                graph.capture_end()

    def _let_go(self) -> None:
        if self.is_open_here():
            self._open.pop()
            if not self._open:
                self._latest[0].set()
                self._autocast.release()
            self._lock.release()

    def _take_turn(self, cells: Cells, may_autocast: bool) -> None:
        """Autocast's turn comes first, since a cell in `autocast` may be waiting for the capture's end."""
        while True:
            try:
                if may_autocast and not self.is_open_here():
                    self._autocast.reserve()
                if self._lock.acquire(timeout=_BRIEF):
                    return
            except BaseException:
                self._autocast.release()
                raise
            self._autocast.release()
            cells.await_capture(*self._latest)

    def guard(self, patches: Patches, cells: Cells, autocast: SharedCache) -> None:
        """Every way to capture goes through these methods."""
        torch, self._autocast = sys.modules["torch"], autocast
        begin, end = torch.cuda.CUDAGraph.capture_begin, torch.cuda.CUDAGraph.capture_end

        @never_compiled
        def capture_begin(
            graph: Any, pool: Any = None, capture_error_mode: str = "global", *args: Any, **more: Any
        ) -> None:
            if capture_error_mode == "global" and cells.tasks_run():
                capture_error_mode = "thread_local"  # or other cells' calls would fail, and spoil it
            stream, drawing = torch.cuda.current_stream(), cells.await_generators()
            cells.note_capture(graph, stream)
            # Compiled code has its casts built in, and captures under a lock that the others may need.
            self._take_turn(cells, may_autocast=not _comes_from(sys._getframe(1), _TREES))
            self._open.append((stream, graph))
            try:
                if len(self._open) == 1:
                    self._latest, self._thread = (threading.Event(), current_task()), threading.get_ident()
                self._graphs.add(graph)
                for under_way in list(self._device_waits):
                    with under_way:
                        pass
                drawing(lambda: begin(graph, pool, capture_error_mode, *args, **more))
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
            patches.set(owner, name, self._between_captures(getattr(owner, name), cells, "Cache" in name))

    def _between_captures(self, call: Callable[..., Any], cells: Cells, frees: bool) -> Callable[..., Any]:
        """Waiting for a whole device spoils a capture in any mode.

        torch itself waits so around each capture, which would put that behind every task's queued replays.
        """

        @never_compiled
        def wait_and_call(*args: Any) -> Any:
            if cells.tasks_run() and _comes_from(sys._getframe(1), *_CAPTURERS):
                if _has_room() if frees else cells.await_own_streams():
                    return None
            under_way = forks.lock()
            with under_way:
                deadline = time.monotonic() + _PATIENCE
                while not self._begin_wait(under_way, _BRIEF) and time.monotonic() < deadline:
                    if self._autocast.holds_up(self._thread):  # the capture has entered it unforeseen
                        with self._autocast.paused():
                            self._begin_wait(under_way, _PATIENCE)
                        break
                return call(*args)

        return wait_and_call

    def _begin_wait(self, under_way: Any, seconds: float) -> bool:
        """Once no capture is open. Return False if one still is."""
        if not self._lock.acquire(timeout=seconds):
            return False
        try:
            self._device_waits.add(under_way)
        finally:
            self._lock.release()
        return True


def _comes_from(caller: FrameType, *modules: str) -> bool:
    """It may have come through a public function, such as `torch.cuda.synchronize`."""
    return any(frame and frame.f_globals.get("__name__") in modules for frame in (caller, caller.f_back))


def _has_room() -> bool:
    """A capture cannot use torch's cache, or free it. That matters little if far more than that is free."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.mem_get_info()[0] > _ROOM * (cuda.memory_reserved() - cuda.memory_allocated()))
