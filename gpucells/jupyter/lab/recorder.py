"""Copies output as it leaves the kernel, when ipykernel has already gathered small writes into few."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from gpucells.core.task import Task
from gpucells.jupyter.lab.replay import Replay, Replays
from gpucells.jupyter.lab.schema import REQUEST_PREFIX
from gpucells.model import forks, outputs
from gpucells.patching.patches import Patches

_RECORDED = outputs.KINDS | {"comm_msg"}
_PATIENCE = 1.0  # seconds that a replay waits for a pause in the output


def request_id(parent: Any) -> str:
    """Of a message or a header."""
    return str((parent or {}).get("header", parent or {}).get("msg_id", ""))


class Recorder:
    def __init__(self, session: Any) -> None:
        """`session` is the kernel's, through which every message is sent."""
        self._session = session
        self._send = session.send
        self._patches = Patches()
        self._replays: Replays | None = None
        self._ends = 0.0
        # Not held while output is sent: that can wait for ipykernel's I/O thread, which sends output too.
        self._quiet = threading.Condition(forks.rlock())
        self._under_way = 0

    def start(self, seconds: float = math.inf) -> None:
        with self._quiet:
            self._ends = time.monotonic() + seconds
            if self._replays is None:
                self._replays = Replays()
                self._patches.set(self._session, "send", self._send_and_record)

    def stop(self) -> None:
        with self._quiet:
            self._replays = None
            self._patches.undo()

    def begin(self, request: str, replay: Replay, task: Task | None = None) -> None:
        with self._quiet:
            if self._replays:
                self._replays.begin(request, replay, task)

    def answer(self, request: str) -> None:
        with self._quiet:
            if self._replays:
                self._replays.answer(request)

    def forget(self, cell_id: str) -> None:
        with self._quiet:
            if self._replays:
                self._replays.forget(cell_id)

    @contextlib.contextmanager
    def paused(self) -> Iterator[Replays]:
        """The replays hold all that has been sent, and no more is sent meanwhile."""
        with self._quiet:
            self._quiet.wait_for(lambda: not self._under_way, _PATIENCE)
            yield self._replays or Replays()

    def _send_and_record(
        self,
        stream: Any,
        msg_or_type: Any,
        content: Any = None,
        parent: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        whole = msg_or_type if isinstance(msg_or_type, dict) else {}
        kind = whole.get("header", {}).get("msg_type") if whole else msg_or_type
        request = request_id(whole.get("parent_header", parent))
        if kind == "status" and request.startswith(REQUEST_PREFIX):
            return None  # pages would take a subshell's "idle" to mean that the running cell has ended
        if kind not in _RECORDED or forks.in_child():
            return self._send(stream, msg_or_type, content, parent, *args, **options)
        sent = None
        with self._quiet:
            self._under_way += 1
        try:
            sent = self._send(stream, msg_or_type, content, parent, *args, **options)
        finally:
            with self._quiet:
                self._under_way -= 1
                self._quiet.notify_all()
                if time.monotonic() > self._ends:
                    self.stop()
                elif self._replays and sent and isinstance(sent["content"], dict):
                    self._replays.file(request, kind, sent["content"])
        return sent
