"""Each thread's current streams, in torch and in CuPy.

Work on stream 0 waits for all of ours, and holds them all up. So while there are tasks, each thread that runs
a cell is kept off it on every device, and only code that insists on stream 0 pays for that.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpucells.cuda import replays, side_streams
from gpucells.cuda.captures import Captures
from gpucells.cuda.streams import Stream, StreamPool
from gpucells.isolation.compiled import never_compiled
from gpucells.model import forks
from gpucells.model.context import CellStreams, current_task
from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

CupyHook = Callable[[Any], contextlib.AbstractContextManager[object]]


def devices_in_use() -> list[int]:
    torch = sys.modules["torch"]
    current = torch.cuda.current_device()
    has_context = torch._C._cuda_hasPrimaryContext if table.CONTEXTS.holds() else lambda index: True
    return [index for index in range(torch.cuda.device_count()) if index == current or has_context(index)]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.own: dict[int, Stream] | None = None  # by device; None while it belongs on stream 0
        self.torch: dict[int, Stream] = {}  # where each library has been put
        self.cupy: dict[int, Stream] = {}
        self.enter_hook: Callable[[Any], object] | None = None  # until CuPy is there
        self.streams = CellStreams()  # of the cells that run in the foreground


class CurrentStreams:
    def __init__(self, streams: StreamPool, captures: Captures, patches: Patches) -> None:
        self._captures = captures
        self._streams = streams
        self._patches = patches
        self._thread = _Thread()
        patches.when_imported("cupy", lambda _: self.catch_up())
        patches.when_imported("torch", self._watch_side_streams)
        patches.on_undo(self.use_default)

    @contextlib.contextmanager
    def inside(self, streams: Sequence[Stream], hook: CupyHook) -> Iterator[None]:
        """Work on these streams. The first one's device becomes the current one."""
        with contextlib.ExitStack() as cleanup:
            if not forks.in_child():  # where CUDA cannot be used
                torch, thread = sys.modules["torch"], self._thread
                # First, or a new thread would make a context on device 0.
                torch.cuda.set_device(streams[0].index)
                # On autograd's shared thread, tasks' backward passes would queue behind each other.
                cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
                cleanup.callback(vars(thread).update, vars(thread).copy())
                cleanup.callback(self.use_default)
                thread.own, thread.torch, thread.cupy = {stream.index: stream for stream in streams}, {}, {}
                thread.enter_hook = lambda cupy: cleanup.enter_context(hook(cupy))
                for stream in streams:
                    stream.users.add(threading.get_ident())
                    cleanup.callback(stream.users.discard, threading.get_ident())
                self.catch_up(has_worked=False)
            yield

    def use_common(self) -> None:
        """On a thread that runs plain cells. A stream that the user has chosen stays."""
        thread = self._thread
        was_on_default, thread.own = thread.own is None, {}
        self.catch_up()
        with contextlib.suppress(RuntimeError):  # after a sticky error
            for index, stream in thread.torch.items() if was_on_default else ():
                stream.torch_stream.wait_stream(sys.modules["torch"].cuda.default_stream(index))

    def use_default(self) -> None:
        """Whatever this thread has queued, stream 0 waits for it by itself."""
        thread = self._thread
        in_torch, in_cupy = thread.torch, thread.cupy
        thread.own, thread.torch, thread.cupy = None, {}, {}
        if forks.in_child():
            return
        with contextlib.suppress(RuntimeError):  # after a sticky error
            for index, stream in in_torch.items():
                cuda = sys.modules["torch"].cuda
                if cuda.current_stream(index) == stream.torch_stream:
                    _set_torch_stream(cuda.default_stream(index))
            for index, stream in in_cupy.items():
                cupy = sys.modules["cupy"]
                with cupy.cuda.Device(index):
                    if cupy.cuda.get_current_stream() == stream.cupy_stream:
                        cupy.cuda.Stream.null.use()

    @contextlib.contextmanager
    def on_default(self) -> Iterator[None]:
        self.use_default()
        yield

    def catch_up(self, has_worked: bool = True) -> None:
        """With devices that have come into use, and with CuPy if it has been imported."""
        thread = self._thread
        if thread.own is None or forks.in_child():
            return
        with contextlib.suppress(RuntimeError):  # a CuPy that cannot reach the GPU says so itself
            for index in {*thread.own, *devices_in_use()} - thread.torch.keys():
                stream = thread.torch[index] = thread.own.get(index) or self._streams.common(index)
                if index in thread.own or not sys.modules["torch"].cuda.current_stream(index).cuda_stream:
                    _set_torch_stream(stream.torch_stream)
            if hasattr(cupy := sys.modules.get("cupy"), "ndarray") and hasattr(cupy, "cuda"):
                self._move_cupy(cupy, has_worked)

    def _move_cupy(self, cupy: Any, has_worked: bool) -> None:
        thread = self._thread
        if thread.enter_hook:
            cupy.cuda.Device(sys.modules["torch"].cuda.current_device()).use()
        for index in thread.torch.keys() - thread.cupy.keys():
            stream = thread.torch[index]
            with cupy.cuda.Device(index):
                stream.cupy_stream = stream.cupy_stream or _wrap_for_cupy(cupy, stream)
                if stream.number or not cupy.cuda.get_current_stream().ptr:
                    stream.cupy_stream.use()
            thread.cupy[index] = stream
            if stream.groups and has_worked:  # a confined stream does not wait for stream 0 by itself
                stream.torch_stream.wait_stream(sys.modules["torch"].cuda.default_stream(index))
        if enter_hook := thread.enter_hook:
            thread.enter_hook = None
            enter_hook(cupy)

    # Streams that the user's code switches to

    def _watch_side_streams(self, torch: Any) -> None:
        def note(stream: Any) -> None:
            # Only ours, and those of torch's pool, whose ids are odd: others may be destroyed by the end.
            if stream.device.type == "cuda" and (stream.stream_id & 1 or side_streams.lease_of(stream)):
                cell, ids = self.of_this_cell(), (stream.stream_id, stream.device_index, stream.device_type)
                cell.side.add(ids)
                for graph in self._captures.open_in_this_cell():
                    replays.keep_stream(graph, side_streams.lease_of(stream))
                # Top to bottom, a `synchronize()` in between would have put it behind the earlier cells.
                if cell.ahead and not (self._captures.is_open_here() or self._captures.is_capturing(stream)):
                    side = _from_id(torch, *ids)
                    for event in (event for fence in cell.ahead for event in fence.events):
                        side.wait_event(event)

        for owner, name in table.SIDE_STREAMS.places():
            stream_in = functools.partial(_from_id, torch) if name == "_set_stream_by_id" else lambda it: it
            self._patches.set(owner, name, _noting(getattr(owner, name), stream_in, note))

    def of_this_cell(self) -> CellStreams:
        task = current_task()
        return task.streams if task and not task.foreground else self._thread.streams

    def await_own_streams(self) -> bool:
        """All that this cell has worked on. Return False, at once, if it works on stream 0."""
        if self._thread.own is None:
            return False
        torch = sys.modules["torch"]
        sides = [_from_id(torch, *ids) for ids in self.of_this_cell().side.copy()]
        own = [each.torch_stream for each in self._thread.torch.values()]
        for stream in (torch.cuda.current_stream(), *own, *sides):
            stream.synchronize()
        return True

    def take_side_streams(self) -> list[Any]:
        """Those that this cell has switched to since it was last asked."""
        ids = self.of_this_cell().side
        streams = [_from_id(sys.modules["torch"], *ids.pop()) for _ in range(len(ids))]
        return [stream for stream in streams if not self._captures.is_capturing(stream)]


def _from_id(torch: Any, stream_id: int, device_index: int, device_type: int) -> Any:
    return torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


def _noting(switch: Any, stream_in: Callable[..., Any], note: Callable[[Any], None]) -> Callable[..., Any]:
    @never_compiled
    def note_and_switch(*args: Any, **kwargs: Any) -> Any:
        note(stream_in(*args, **kwargs))
        return switch(*args, **kwargs)

    return note_and_switch


def _set_torch_stream(stream: Any) -> None:
    cuda = loaded("torch").cuda
    with cuda.device(stream.device_index):  # or the stream's device would stay the current one
        cuda.set_stream(stream)


def _wrap_for_cupy(cupy: Any, stream: Stream) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external") and hasattr(stream.torch_stream, "__cuda_stream__"):
        return cupy.cuda.Stream.from_external(stream.torch_stream)
    return cupy.cuda.ExternalStream(stream.torch_stream.cuda_stream, stream.index)
