"""How much of a core a thread uses, and how often it goes to sleep. Only Linux tells."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
import time

_SLEEPS = re.compile(rb"^voluntary_ctxt_switches:\s*(\d+)", re.MULTILINE)
AVAILABLE = sys.platform == "linux"


class ThreadClock:
    """Made on the thread. Once that has ended, it reads 0."""

    def __init__(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        self._status = f"/proc/self/task/{threading.get_native_id()}/status"

    def seconds(self) -> float:
        try:
            return time.clock_gettime(self._clock)
        except OSError:
            return 0.0

    def sleeps(self) -> int:
        with contextlib.suppress(OSError):
            descriptor = os.open(self._status, os.O_RDONLY)  # `open` would give up the GIL more often
            try:
                return int(found[1]) if (found := _SLEEPS.search(os.read(descriptor, 1 << 16))) else 0
            finally:
                os.close(descriptor)
        return 0


def sleeps_of_all_threads() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def cores() -> int:
    return len(os.sched_getaffinity(0))
