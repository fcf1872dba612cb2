"""Replaying a CUDA graph with the random numbers of the cell that replays it."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpucells.cuda import native
from gpucells.cuda.side_streams import Lease
from gpucells.isolation.compiled import never_compiled
from gpucells.model import forks
from gpucells.model.context import TaskContext, current_task
from gpucells.patching import table
from gpucells.patching.patches import Patches, subclass


@dataclass(slots=True)
class _Captured:
    graph: weakref.ref[Any]
    index: int  # of the device
    generator: Any  # with the state that torch reads and advances at each replay; None if it draws nothing
    leases: set[Lease | None]  # of its streams, since the graph has their cuBLAS workspaces' addresses
    place: tuple[int, TaskContext | None] = (-1, None)  # the stream and task of its last replay
    latest: Any = None  # that stream, if there were tasks


_captured: dict[int, _Captured] = {}  # by the graph's id. Graphs outlive the extension, and so does this
_guards: set[Patches] = set()  # those in force
_subclasses: dict[type, type] = {}  # for graphs that are left at unload, by their own class


def note_capture(graph: Any, index: int, lease: Lease | None, may_draw: bool) -> None:
    """Before it begins."""
    generator = _own_state(index) if may_draw else None
    _captured[id(graph)] = _Captured(weakref.ref(graph), index, generator, {lease})
    weakref.finalize(graph, _forget, id(graph)).atexit = False


def keep_stream(graph: Any, lease: Lease | None) -> None:
    """One onto which its capture forks."""
    if captured := _captured.get(id(graph)):
        captured.leases.add(lease)


def guard(
    patches: Patches,
    tasks_run: Callable[[], bool],
    may_draw: Callable[[], bool],
    own_generator: Callable[[], Any],
) -> None:
    torch = sys.modules["torch"]
    cuda, launch, raw_stream = torch.cuda, torch.cuda.CUDAGraph.replay, torch._C._cuda_getCurrentRawStream

    @never_compiled
    def replay(graph: Any) -> None:
        if (captured := _captured.get(id(graph))) is None:
            if may_draw():
                _own_state(cuda.current_device())  # it has the notebook's, which this brings up to date
            launch(graph)
            return
        if (place := (raw_stream(captured.index), current_task())) != captured.place:
            captured.place = place
            captured.latest = cuda.current_stream(captured.index) if tasks_run() else None
        _replay(graph, captured, launch, own_generator)

    def once_idle(end: Callable[[Any], None], graph: Any) -> None:
        _forget(id(graph))
        end(graph)

    patches.set(cuda.CUDAGraph, "replay", replay)
    for owner, name in table.GRAPH_ENDS.places():
        patches.wrap(owner, name, once_idle)
    _guards.add(patches)
    patches.on_undo(lambda: _leave_graphs(patches))


def _replay(
    graph: Any, captured: _Captured, launch: Callable[[Any], None], own_generator: Callable[[], Any]
) -> None:
    if captured.generator is None:
        launch(graph)
        return
    theirs, own = captured.generator, _own_state(captured.index)
    if (before := _position(own)) != _position(theirs):  # under the generators' lock
        own_generator()(functools.partial(_draw_as, own, theirs, launch, graph))
    else:
        launch(graph)
        if (after := theirs.get_offset()) != own.get_offset():  # two states that were only equal
            theirs.set_offset(before[1])
            own.set_offset(after)
    if own.get_offset() == before[1]:
        captured.generator = None


def _leave_graphs(patches: Patches) -> None:
    """At unload. A graph is tied to its generator for good, so each must go on following the notebook's."""
    _guards.discard(patches)
    for captured in _captured.copy().values():
        if captured.generator is not None and (graph := captured.graph()) is not None:
            if (cls := type(graph)) not in _subclasses.values():
                graph.__class__ = _subclasses.setdefault(cls, _following(cls))


def _following(cls: Any) -> Any:
    @never_compiled
    def replay(graph: Any) -> None:
        if _guards or (captured := _captured.get(id(graph))) is None:
            cls.replay(graph)
        else:
            _replay(graph, captured, cls.replay, lambda: operator.call)

    def capture_begin(graph: Any, *args: Any, **options: Any) -> None:
        _forget(id(graph))
        cls.capture_begin(graph, *args, **options)

    return subclass(cls, {"replay": replay, "capture_begin": capture_begin})


def _forget(graph: int) -> None:
    """torch frees a graph's seed and pool at once, and another cell could get them under a replay."""
    captured = _captured.pop(graph, None)
    if captured and captured.latest is not None and not forks.in_child():
        stream, task = captured.latest, captured.place[1]
        if not (task and task.ended):
            with contextlib.suppress(RuntimeError), native.ignoring_captures():  # after a sticky error
                if not native.is_capturing(stream.cuda_stream):
                    stream.synchronize()


def _own_state(index: int) -> Any:
    """A generator that shares its state with this cell's. Setting it leaves cuDNN's dropout state alone."""
    return sys.modules["torch"].cuda.default_generators[index].graphsafe_get_state()


def _position(generator: Any) -> tuple[int, int]:
    return generator.initial_seed(), generator.get_offset()


def _move(generator: Any, position: tuple[int, int]) -> None:
    generator.manual_seed(position[0]).set_offset(position[1])


def _draw_as(own: Any, theirs: Any, launch: Callable[[Any], None], graph: Any) -> None:
    saved = _position(theirs)
    try:
        _move(theirs, _position(own))
        launch(graph)
        own.set_offset(theirs.get_offset())
    finally:
        _move(theirs, saved)
