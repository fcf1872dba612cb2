"""Process groups that Stop does not reach, and that still end with the kernel.

Jupyter sends both Stop and its final kill to the kernel's group, so any other group needs a watchdog: a shell
that waits for the kernel's end of a pipe to close. It also keeps the group's id from being reused.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal

_WATCHDOG = "trap '' INT TERM HUP; echo; exec >/dev/null; read line; kill -TERM 0; sleep 1; kill -KILL 0"


@functools.cache
def _keepalive() -> int:
    """The end that watchdogs read. The other stays open for as long as this process lives."""
    theirs, ours = os.pipe()
    end = open(ours, "wb", buffering=0)  # noqa: SIM115
    os.register_at_fork(after_in_child=end.close)  # or a child would keep the groups alive
    return theirs


def _start_watchdog(group: int) -> int:
    """Return once it is deaf to signals, which it shows by writing a line."""
    ready, output = os.pipe()
    with open(ready, "rb") as pipe:
        try:
            actions = [
                (os.POSIX_SPAWN_DUP2, _keepalive(), 0),
                (os.POSIX_SPAWN_DUP2, output, 1),
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
            ]
            command = ["gpucells-watchdog", "-c", _WATCHDOG]
            pid = os.posix_spawn(
                "/bin/sh", command, {"PATH": os.defpath}, file_actions=actions, setpgroup=group
            )
        finally:
            os.close(output)
        pipe.read(1)
    return pid


class Group:
    def __init__(self) -> None:
        self.id = self._watchdog = _start_watchdog(0)

    @property
    def exists(self) -> bool:
        """Not if the user's code has ended all of the kernel's children."""
        try:
            return os.waitpid(self._watchdog, os.WNOHANG)[0] == 0
        except ChildProcessError:
            return False

    def interrupt(self) -> None:
        if self.exists:
            os.killpg(self.id, signal.SIGINT)
            os.killpg(self.id, signal.SIGCONT)  # one that read from the terminal has been suspended

    def disown(self) -> None:
        """Its processes may now outlive the kernel."""
        if self.exists:
            os.kill(self._watchdog, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._watchdog, 0)

    def close(self) -> bool:
        """Return False, and go on watching, if it still has processes."""
        self.disown()
        try:
            self._watchdog = _start_watchdog(self.id) if _has_processes(self.id) else 0
        except OSError:  # the last has just ended
            return True
        return not self._watchdog


def _has_processes(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True
