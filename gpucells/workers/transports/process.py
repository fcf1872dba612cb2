"""The link to a worker that is a child process of the kernel. The two talk over a socket pair."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from queue import SimpleQueue

from gpucells.model import forks
from gpucells.model.context import on_behalf_of
from gpucells.model.errors import describe
from gpucells.tensors.blocks import Block
from gpucells.workers.messages import Call, Died, Receiver, Reply
from gpucells.workers.transports import payloads

_START = "import sys; sys.path[:] = sys.argv[3:]; from gpucells.workers.worker_side.child import main; main()"
_keepalives: weakref.WeakSet[socket.socket] = weakref.WeakSet()  # a worker dies when its own is closed


def _close_keepalives() -> None:
    """A child that the kernel forks must not keep the workers alive."""
    for keepalive in _keepalives:
        keepalive.close()


os.register_at_fork(after_in_child=_close_keepalives)


class ProcessLink:
    local = True

    def __init__(self, visible_devices: str | None, receive: Receiver) -> None:
        self._receive = receive
        self._outbox: SimpleQueue[Call | Reply | None] = SimpleQueue()
        self._lock = forks.lock()
        self._pid: int | None = None  # while it has not been reaped, and so cannot be another's
        self._ended = False
        environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        if visible_devices is not None:
            environment["CUDA_VISIBLE_DEVICES"] = visible_devices
        with on_behalf_of(None):
            threading.Thread(
                target=self._live, args=(environment,), name="gpucells link", daemon=True
            ).start()

    def send(self, message: Call | Reply) -> None:
        self._outbox.put(message)

    def pack(self, block: Block) -> tuple[payloads.Payload, object]:
        return payloads.through_shared_memory(block)

    def end(self) -> None:
        with self._lock:
            self._ended = True
            if self._pid is not None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._pid, signal.SIGKILL)

    def _live(self, environment: dict[str, str]) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                how = self._supervise(environment, cleanup)
        except (OSError, RuntimeError) as error:  # the latter when no thread can start
            how = f"could not be started ({describe(error)})"
        self._receive(Died(how))

    def _supervise(self, environment: dict[str, str], cleanup: contextlib.ExitStack) -> str:
        ours, theirs = socket.socketpair()
        keepalive, held = socket.socketpair()
        for end in (ours, theirs, keepalive, held):
            cleanup.enter_context(end)
        _keepalives.add(held)
        descriptors = theirs.fileno(), keepalive.fileno()
        without_gil = ["-X", "gil=0"] * (getattr(sys.flags, "gil", None) == 0)
        process = subprocess.Popen(
            [sys.executable, *without_gil, "-c", _START, *map(str, descriptors), *map(str, sys.path)],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # so that Stop, meant for a plain cell, does not reach it
        )
        theirs.close()
        keepalive.close()
        with self._lock:
            self._pid = process.pid
        if self._ended:
            self.end()
        connection = cleanup.enter_context(Connection(os.dup(ours.fileno())))
        threads = [
            threading.Thread(target=work, args=(connection,), daemon=True)
            for work in (self._read, self._write)
        ]
        for thread in threads:
            thread.start()
        with contextlib.suppress(AttributeError, ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            self.end()  # and with it, the processes that it started
            with self._lock:
                self._pid = None
        code, self._pid = process.wait(), None
        with contextlib.suppress(OSError):
            ours.shutdown(socket.SHUT_RDWR)
        self._outbox.put(None)
        for thread in threads:
            thread.join()
        return _how_it_ended(code)

    def _read(self, connection: Connection) -> None:
        try:
            while True:
                self._receive(connection.recv())
        except (EOFError, OSError):
            pass
        except BaseException:
            self.end()
            raise

    def _write(self, connection: Connection) -> None:
        try:
            while (message := self._outbox.get()) is not None:
                connection.send(message)
                del message
        except OSError:
            pass
        except BaseException:
            self.end()
            raise


def _how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    with contextlib.suppress(ValueError):
        number = signal.Signals(-code)
        cause = ", as happens when the machine runs out of memory" if number is signal.SIGKILL else ""
        return f"was killed by {number.name} ({signal.strsignal(number)}){cause}"
    return f"was killed by signal {-code}"
