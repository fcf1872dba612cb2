"""Copy what a task's programs write to its own cell. ipykernel would show it in the latest one."""

from __future__ import annotations

import codecs
import contextlib
import os
import selectors
import sys
from typing import IO, NamedTuple

from gpucells.model import forks
from gpucells.model.context import TaskContext, on_behalf_of
from gpucells.model.faults import start_thread

_PIPE_SIZE = 1 << 20  # the most that one can hold


class Captured(NamedTuple):
    descriptor: int
    stream: IO[str]
    pipe: os.stat_result  # ipykernel's

    def is_in_place(self) -> bool:
        """Not while code has pointed the descriptor elsewhere, as to silence a library."""
        return os.path.samestat(os.fstat(self.descriptor), self.pipe)


def captured_streams() -> dict[int, Captured]:
    """By descriptor, those that ipykernel shows in cells."""
    streams = {1: sys.stdout, 2: sys.stderr}.items()
    return {fd: Captured(fd, each, os.fstat(fd)) for fd, each in streams if hasattr(each, "watch_fd_thread")}


class ChildOutput:
    """One task's pipes. They are read for as long as any of its programs lives."""

    def __init__(self, task: TaskContext, streams: dict[int, Captured]) -> None:
        self.ends: dict[int, int] = {}  # for programs, by the descriptor that each stands for
        self._task = task
        self._sources: dict[int, tuple[codecs.IncrementalDecoder, IO[str]]] = {}
        self._lock = forks.lock()
        for descriptor, captured in streams.items():
            source, self.ends[descriptor] = os.pipe()
            os.set_blocking(source, False)
            self._sources[source] = codecs.getincrementaldecoder("utf-8")("replace"), captured.stream
        start_thread("gpucells programs", self._follow)

    def copy(self) -> None:
        """All that has been written so far."""
        for source in list(self._sources):
            self._copy(source)

    def close(self) -> None:
        self.copy()
        for end in self.ends.values():
            os.close(end)
        self._task.output.flush()

    def _copy(self, source: int) -> bool:
        """Return False at its end."""
        with self._lock, on_behalf_of(self._task), contextlib.suppress(BlockingIOError):
            if source not in self._sources or not (data := os.read(source, _PIPE_SIZE)):
                return False
            decoder, stream = self._sources[source]
            stream.write(decoder.decode(data))
        return True

    def _follow(self) -> None:
        with selectors.DefaultSelector() as selector:
            for source in self._sources:
                selector.register(source, selectors.EVENT_READ)
            while self._sources:
                for key, _ in selector.select():
                    if not self._copy(key.fd):
                        selector.unregister(key.fd)
                        with self._lock:
                            del self._sources[key.fd]
                            os.close(key.fd)
