"""How long a thread runs and waits for a core, and how often it goes to sleep. Only Linux tells."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time

_SLEEPS = re.compile(rb"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)
_NANOSECONDS_QUEUED = re.compile(rb"^\d+ (\d+)")
AVAILABLE = sys.platform == "linux"


class ThreadClock:
    """Made on the thread. Once that has ended, it reads 0."""

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._folder = f"/proc/self/task/{threading.get_native_id()}"

    def seconds(self) -> float:
        try:
            return time.clock_gettime(self._clock)
        except OSError:
            return 0.0

    def seconds_queued(self) -> float:
        """Always 0 if Linux was built without scheduler statistics."""
        return self._read("schedstat", _NANOSECONDS_QUEUED) / 1e9

    def sleeps(self) -> int:
        return self._read("status", _SLEEPS)

    def _read(self, file: str, figure: re.Pattern[bytes]) -> int:
        with contextlib.suppress(OSError):
            path = f"{self._folder}/{file}"
            descriptor = os.open(path, os.O_RDONLY)  # `open` would give up the GIL more often
            try:
                return int(found[1]) if (found := figure.search(os.read(descriptor, 1 << 16))) else 0
            finally:
                os.close(descriptor)
        return 0


def sleeps_of_all_threads() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def cores() -> int:
    return len(os.sched_getaffinity(0))
