"""Streams and events. Work is ordered by events alone: nothing here waits for a whole device."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpucells.adapters.lanes import Lane, Lanes
from gpucells.model.context import current_task
from gpucells.model.errors import DeviceLost, describe
from gpucells.model.patches import Patches, loaded


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def with_context() -> set[int]:
    """The devices that torch knows to have a context. Asking makes none."""
    torch = loaded("torch")
    has_context = torch and torch.cuda.is_initialized() and getattr(torch._C, "_cuda_hasPrimaryContext", None)
    with contextlib.suppress(RuntimeError):
        return set(filter(has_context, range(torch.cuda.device_count()))) if has_context else set()
    return set()


@dataclass(frozen=True, slots=True)
class Fence:
    """The point that one thread's work had reached, on every device in use."""

    events: tuple[Any, ...]


class Cuda:
    def __init__(self, patches: Patches) -> None:
        self.lost: str | None = None  # the sticky error, once there has been one
        self._torch: Any = None
        self._checked = False
        self.lanes = Lanes()
        self._copy_streams: dict[int, Any] = {}
        self._thread = threading.local()
        patches.when_imported("cupy", lambda _: self.catch_up())

    def start(self) -> bool:
        """Return whether there is a GPU. A task's stream must exist before the task first needs it."""
        if not self._checked:
            hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
            if "torch" in sys.modules or (not hidden and _has_driver()):
                torch = importlib.import_module("torch")
                if torch.cuda.is_available():
                    torch.cuda.init()
                    self._torch = torch
            self._checked = True
        return self._torch is not None

    @property
    def started(self) -> bool:
        return self._torch is not None

    @property
    def in_use(self) -> bool:
        """Whether anyone has started CUDA, after which starting it changes nothing."""
        torch = loaded("torch")
        return bool(torch and torch.cuda.is_initialized())

    def current_index(self) -> int:
        return int(self._torch.cuda.current_device())

    @property
    def count(self) -> int:
        return int(self._torch.cuda.device_count()) if self._torch else 0

    def total_memory(self, index: int) -> int:
        return int(self._torch.cuda.get_device_properties(index).total_memory)

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Events and streams fail only after a sticky error, which no later call can clear."""
        if self.lost is None:
            try:
                yield
                return
            except RuntimeError as error:
                if "out of memory" in str(error):
                    raise
                self.lost = describe(error).partition(": ")[2]
        raise DeviceLost(
            f"{self.lost}. After this error CUDA cannot be used again in this process, and any recent "
            "GPU work may have caused it. Restart the kernel. To find the line, set "
            "CUDA_LAUNCH_BLOCKING=1 before the first use of the GPU."
        ) from None

    @contextlib.contextmanager
    def inside(self, lanes: Sequence[Lane], cupy_hook: Callable[[Any], Any] | None) -> Iterator[None]:
        """Work on these streams, one for each device. The first one's device becomes the current one."""
        torch = self._torch
        with contextlib.ExitStack() as cleanup:
            for lane in reversed(lanes):
                # The device comes first: otherwise a new thread makes a context on device 0.
                torch.cuda.set_device(lane.index)
                cleanup.callback(torch.cuda.set_stream, torch.cuda.current_stream())
                torch.cuda.set_stream(lane.stream)
            # On autograd's shared thread, tasks' backward passes would queue behind each other.
            cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
            self._thread.cupy_pending = lanes, cupy_hook, cleanup
            cleanup.callback(setattr, self._thread, "cupy_pending", None)
            self._enter_cupy(loaded("cupy"))
            yield

    def on_device(self, index: int) -> Any:
        return self._torch.cuda.device(index)

    def current_stream(self, index: int) -> Any:
        return self._torch.cuda.current_stream(index)

    def copying_from(self, source: int | None, target: int | None) -> Any:
        """torch copies on the source's current stream, which must not be the one that plain cells use."""
        if source is None or target in (None, source):
            return contextlib.nullcontext()
        cuda = self._torch.cuda
        if source not in self._copy_streams:
            self._copy_streams[source] = cuda.Stream(source, -2)  # from a pool that no lane is from
        # torch makes it wait for this thread's stream on the target, and that one for it.
        return cuda.stream(self._copy_streams[source])

    def catch_up(self) -> None:
        """Put CuPy on the current task's stream, if it was imported after the task began."""
        task, cupy = current_task(), sys.modules.get("cupy")
        if task and task.lane and hasattr(cupy, "cuda") and self._enter_cupy(cupy):
            with self.checked():  # until now, CuPy worked on the default stream
                task.lane.stream.wait_stream(self._torch.cuda.default_stream(task.lane.index))

    def _enter_cupy(self, cupy: Any) -> bool:
        pending = getattr(self._thread, "cupy_pending", None)
        if cupy is None or pending is None:
            return False
        self._thread.cupy_pending = None
        lanes, hook, cleanup = pending
        try:
            for lane in reversed(lanes):
                cupy.cuda.Device(lane.index).use()
                if lane.cupy_stream is None:
                    lane.cupy_stream = _wrap_for_cupy(cupy, lane)
                lane.cupy_stream.use()
                cleanup.callback(_leave_cupy, cupy, lane.index)
        except cupy.cuda.runtime.CUDARuntimeError:
            return False  # a CuPy that cannot reach the GPU says so itself, to the tasks that use it
        if hook:
            cleanup.enter_context(hook(cupy))
        return True

    def _devices_in_use(self) -> list[int]:
        torch = self._torch
        current = self.current_index()
        has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda index: True)
        return [i for i in range(torch.cuda.device_count()) if i == current or has_context(i)]

    def fence(self) -> Fence | None:
        if self._torch is None:
            return None
        cuda = self._torch.cuda
        with self.checked():
            streams = map(cuda.current_stream, self._devices_in_use())
            return Fence(tuple(stream.record_event(cuda.Event(blocking=True)) for stream in streams))

    def queue_behind(self, fence: Fence) -> None:
        """Make this thread's later device work wait for a fence. It does not block the thread."""
        with self.checked():
            for index in self._devices_in_use():
                stream = self._torch.cuda.current_stream(index)
                for event in fence.events:
                    stream.wait_event(event)

    def wait_for(self, fence: Fence) -> bool:
        """Return whether the device still had work to do."""
        with self.checked():
            pending = [event for event in fence.events if not event.query()]
            for event in pending:
                event.synchronize()
            return bool(pending)


def _wrap_for_cupy(cupy: Any, lane: Lane) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external") and hasattr(lane.stream, "__cuda_stream__"):
        return cupy.cuda.Stream.from_external(lane.stream)
    return cupy.cuda.ExternalStream(lane.stream.cuda_stream, lane.index)


def _leave_cupy(cupy: Any, index: int) -> None:
    with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # after a sticky error
        cupy.cuda.Device(index).use()
        cupy.cuda.Stream.null.use()
