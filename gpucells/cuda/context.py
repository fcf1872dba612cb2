"""Starting CUDA, ordering work by events, and telling a sticky error from a passing one."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from gpucells.cuda import native
from gpucells.cuda.captures import Captures
from gpucells.cuda.current import CurrentStreams, devices_in_use
from gpucells.cuda.graph_trees import GraphTrees
from gpucells.cuda.streams import StreamPool
from gpucells.model import forks
from gpucells.model.errors import DeviceLost, describe
from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

T = TypeVar("T")
_MOST_AHEAD = 8  # fences that are kept without asking whether they have passed
_PAUSES = (0.001, 0.01, 0.1, 1, 3)  # seconds between tries


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def with_context() -> set[int]:
    """The devices that torch knows to have a context. Asking makes none."""
    torch = loaded("torch")
    if torch and torch.cuda.is_initialized() and table.CONTEXTS.holds():
        with contextlib.suppress(RuntimeError):
            return set(filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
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
        self.streams = StreamPool()
        self.captures = Captures()
        self.graph_trees = GraphTrees(patches)
        self._copy_streams: dict[int, Any] = {}
        self.current = CurrentStreams(self.streams, self.captures, patches)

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
        return self.started

    @property
    def started(self) -> bool:
        return self._torch is not None and not forks.in_child()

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

    def checked(self, work: Callable[[], T]) -> T:
        """For our own calls to CUDA, which must be safe to repeat. Raises DeviceLost after a sticky error."""
        pauses = iter(_PAUSES)
        while self.lost is None:
            try:
                with native.ignoring_captures():
                    return work()
            except RuntimeError as error:
                if "out of memory" in str(error):
                    raise
                if self._still_fails():
                    self.lost = describe(error).partition(": ")[2]
                elif pause := next(pauses, None):  # as until another thread's capture has ended
                    time.sleep(pause)
                else:
                    raise
        raise DeviceLost(
            f"{self.lost}. After this error CUDA cannot be used again in this process, and any recent "
            "GPU work may have caused it. Restart the kernel. To find the line, set "
            "CUDA_LAUNCH_BLOCKING=1 before the first use of the GPU."
        ) from None

    def _still_fails(self) -> bool:
        """A sticky error comes back from every call, however harmless."""
        try:
            with native.ignoring_captures():
                for index in devices_in_use():
                    self._torch.cuda.mem_get_info(index)
        except RuntimeError as error:
            return "captur" not in str(error)
        return False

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
            self._copy_streams[source] = cuda.Stream(source, -2)
        # torch makes it wait for this thread's stream on the target, and that one for it.
        return cuda.stream(self._copy_streams[source])

    def fence(self) -> Fence | None:
        """It covers the streams that the cell has switched to, as a later `synchronize()` would have."""
        if not self.started:
            return None
        cuda = self._torch.cuda
        self.current.catch_up()
        others = self.current.take_side_streams()

        def record() -> Fence:
            for other in others:
                cuda.current_stream(other.device_index).wait_stream(other)
            streams = map(cuda.current_stream, devices_in_use())
            return Fence(tuple(stream.record_event(cuda.Event(blocking=True)) for stream in streams))

        return self.checked(record)

    def queue_behind(self, fence: Fence) -> None:
        """Make this thread's later device work wait for a fence. It does not block the thread."""

        def queue() -> None:
            for stream in map(self._torch.cuda.current_stream, devices_in_use()):
                for event in fence.events:
                    stream.wait_event(event)

        self.current.catch_up()
        self.checked(queue)
        ahead = self.current.of_this_cell().ahead
        ahead[:] = [*(self.pending() if len(ahead) > _MOST_AHEAD else ahead), fence]

    def pending(self) -> list[Fence]:
        """The fences that this cell has queued behind, and that the GPU has yet to reach."""
        ahead = self.current.of_this_cell().ahead
        ahead[:] = [fence for fence in ahead if not self.has_passed(fence)]
        return list(ahead)

    def has_passed(self, fence: Fence) -> bool:
        return self.checked(lambda: all(event.query() for event in fence.events))

    def wait_for(self, fence: Fence) -> bool:
        """Return whether the device still had work to do."""
        if self.has_passed(fence):
            return False
        self.checked(lambda: [event.synchronize() for event in fence.events])
        return True
