"""A worker inside a Ray actor."""

from __future__ import annotations

import os
import sys
import threading
from queue import SimpleQueue

from gpucells.workers.messages import Call, Reply
from gpucells.workers.transports.ray.store import through_object_store
from gpucells.workers.worker_side.server import Server


class Service:
    """The kernel cannot be called, so it keeps a call to `collect` open. It has one `deliver` at a time."""

    def __init__(self) -> None:
        self._outbox: SimpleQueue[Call | Reply] = SimpleQueue()
        self._server = Server(self._outbox.put, through_object_store)
        threading.Thread(target=self._serve, name="gpucells worker", daemon=True).start()

    def deliver(self, messages: list[Call | Reply]) -> None:
        for message in messages:
            self._server.receive(message)

    def collect(self) -> list[Call | Reply]:
        first = self._outbox.get()
        return [first, *(self._outbox.get() for _ in range(self._outbox.qsize()))]

    def _serve(self) -> None:
        try:
            self._server.serve()
        except BaseException:
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)  # or the kernel would wait for ever
