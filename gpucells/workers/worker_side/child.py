"""The start of a worker that is a child process of the kernel."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from gpucells.model import forks
from gpucells.workers.messages import Call, Reply
from gpucells.workers.transports.payloads import through_shared_memory


def main() -> None:
    channel, keepalive = map(int, sys.argv[1:3])
    del sys.argv[1:]
    for descriptor in (channel, keepalive):
        os.set_inheritable(descriptor, False)
    _die_with_the_kernel(keepalive)
    connection, sending, this_thread = Connection(channel), forks.lock(), threading.get_ident()

    def send(message: Call | Reply) -> None:
        with sending, contextlib.suppress(OSError):
            connection.send(message)

    from gpucells.workers.worker_side.server import Server

    # A signal gets the task out of a sleep, so that it sees a cancellation.
    signal.signal(signal.SIGUSR2, lambda number, frame: None)
    server = Server(send, through_shared_memory, lambda: signal.pthread_kill(this_thread, signal.SIGUSR2))

    def listen() -> None:
        try:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    server.receive(connection.recv())
        except BaseException:
            sys.__excepthook__(*sys.exc_info())
            os._exit(1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen, name="gpucells link", daemon=True).start()
    server.serve()


def _die_with_the_kernel(keepalive: int) -> None:
    """Without running any code, since a task may never give up the GIL."""
    if sys.platform == "linux":
        # The closing of the other end kills this whole process group.
        fcntl.fcntl(keepalive, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(keepalive, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(keepalive, fcntl.F_SETFL, os.O_ASYNC)
