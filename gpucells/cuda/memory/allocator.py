"""Reading torch's caching allocator. Only a snapshot takes longer as the number of live tensors grows."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import operator
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from gpucells.cuda.context import with_context
from gpucells.cuda.memory.accounts import Blocks, Event
from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

LOG_LENGTH = 512  # entries for each device; reading more would cost a busy task too much
# A snapshot of a pool that cannot exist has the log and no segments. Up to 2.14, torch drops a reference to
# each argument, which small integers survive.
_NO_POOL = 1, 1
_ACTIONS = ("alloc", "free_requested", "segment_alloc", "segment_free")

StreamKey = tuple[int, int]  # a device, and the stream's handle


class Totals(NamedTuple):
    """Of one device."""

    requested: int  # bytes in use
    cache: int
    idle: int  # the part of the cache that could be given back
    blocks: int
    operations: int  # allocations and frees so far


def backend() -> str:
    return str(sys.modules["torch"].cuda.get_allocator_backend())


def totals() -> dict[int, Totals]:
    """Of the devices in use. It makes no call to CUDA under the native allocator."""
    with contextlib.suppress(RuntimeError):  # an allocator that the user has plugged in
        return {index: _totals(index) for index in with_context()}
    return {}


def _totals(index: int) -> Totals:
    ask = sys.modules["torch"]._C._cuda_memoryStats
    stats = getattr(ask, "__wrapped__", ask)(index)  # the device's, even on a task's thread
    reserved, allocated, active, split, requested = (
        stats[f"{name}_bytes"]["all"]["current"]
        for name in ("reserved", "allocated", "active", "inactive_split", "requested")
    )
    # Free blocks beside used ones are "split", except in expandable segments, which can unmap them.
    idle, count = reserved - max(active, allocated) - split, stats["allocation"]["all"]
    return Totals(
        requested, reserved - allocated, idle, count["current"], count["allocated"] + count["freed"]
    )


class Log:
    """It has one switch for the whole process, so a user who wants it gets it, before or later."""

    def __init__(self, patches: Patches, lock: Any) -> None:
        from unittest import mock  # too slow to import while the extension loads

        self._empty: Callable[[], None] | None = None  # set while it is ours
        self._seen: list[int] = []  # how many entries of each device have been read
        torch = loaded("torch")
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            if not table.ALLOCATOR_LOG.holds() or torch._C._cuda_isHistoryEnabled():
                return
            torch._C._cuda_memorySnapshot(_NO_POOL)
            switch = torch.cuda.memory._record_memory_history
            # Python's wrapper knows this version's arguments, and `read` needs the call without it.
            record = torch._C._cuda_record_memory_history
            with mock.patch.object(torch._C, "_cuda_record_memory_history", wraps=record) as spy:
                switch(enabled="all", context=None, max_entries=LOG_LENGTH, clear_history=True)
            self._empty = functools.partial(record, *spy.call_args.args, **spy.call_args.kwargs)

            def give_up() -> None:
                with lock:
                    if self._empty is not None:
                        self._empty = None
                        switch(enabled=None)

            def hand_over(*args: Any, **kwargs: Any) -> Any:
                give_up()
                return switch(*args, **kwargs)

            patches.set(torch.cuda.memory, "_record_memory_history", hand_over)
            patches.on_undo(give_up)

    def may_hold(self, operations: int) -> bool:
        """Whether this many are likely to be all there. A free takes two entries."""
        return self._empty is not None and max(self._seen, default=0) + operations * 2 < LOG_LENGTH

    def read(self, operations: int, with_snapshot: bool) -> Reading:
        """The entries since the last reading, after about so many operations."""
        torch = sys.modules["torch"]
        if self._empty is None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(False))  # which is mortal in Python 3.11
            segments = torch.cuda.memory_snapshot(include_traces=False) if with_snapshot else None
            return Reading(defaultdict(list), False, _by_stream(segments))
        steps: list[Any] = [
            functools.partial(torch._C._cuda_memorySnapshot, None if with_snapshot else _NO_POOL)
        ]
        if emptied := not self.may_hold(operations + LOG_LENGTH // 3):
            steps.append(self._empty)
        # With no Python instruction between the two, the GIL lets other threads only finish their operator.
        found, *_ = map(operator.call, steps)
        logs, events = found["device_traces"], defaultdict(list)
        for device, (log, seen) in enumerate(zip(logs, self._seen or [0] * len(logs), strict=True)):
            # If it has wrapped round, this skips some new entries, and still repeats no old one.
            for event in log[seen:]:
                if event["action"] in _ACTIONS:
                    events[device, event["stream"]].append(event)
        whole = all(len(log) < LOG_LENGTH for log in logs)
        self._seen = [] if emptied else list(map(len, logs))
        return Reading(events, whole, _by_stream(found["segments"] if with_snapshot else None), emptied)


class Reading(NamedTuple):
    events: defaultdict[StreamKey, list[Event]]
    whole: bool  # the log did not overflow
    snapshot: defaultdict[StreamKey, Blocks] | None
    emptied: bool = False


def _by_stream(segments: list[Any] | None) -> defaultdict[StreamKey, Blocks] | None:
    if segments is None:
        return None
    streams: defaultdict[StreamKey, Blocks] = defaultdict(Blocks)
    for segment in segments:
        blocks = streams[segment["device"], segment["stream"]]
        if not segment.get("is_expandable"):
            blocks.segments[segment["address"]] = segment["total_size"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                blocks.allocated[block["address"]] = block["requested_size"]
    return streams
