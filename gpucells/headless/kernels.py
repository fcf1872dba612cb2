"""The kernel of a run: choosing it, starting it, talking to it and stopping it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager
from jupyter_client.manager import KernelManager

from gpucells.model.errors import BadRequest

_POLL = 0.1  # seconds
_LONGEST_FOLDER = 60  # bytes; a socket's whole path may have about 100


@dataclass(frozen=True, slots=True)
class Launch:
    name: str | None  # of an installed kernel; None for this very Python
    folder: Path
    notebook: str | None  # where it came from, by which checkpoints are keyed
    start_seconds: float = 120
    resume: bool = False  # as if every task had --resume


class Kernel:
    def __init__(self, manager: KernelManager, client: BlockingKernelClient) -> None:
        self.client = client
        self.replies: dict[str, dict[str, Any]] = {}  # by request
        self.is_alive = manager.is_alive
        self.interrupt = manager.interrupt_kernel
        self._idle_after: set[str] = set()

    def execute(self, code: str, silent: bool = False, **metadata: object) -> str:
        """Return the id of the request."""
        self.client.session.metadata = metadata | {"gpucells_reports": True}
        return str(self.client.execute(code, silent, not silent, allow_stdin=False, stop_on_error=False))

    def has_answered(self, request: str) -> bool:
        return request in self.replies and request in self._idle_after

    def receive(self, handle: Callable[[dict[str, Any]], None]) -> bool:
        """Wait briefly for a message. Return False once the kernel is dead and all that it sent is read."""
        shell, iopub = self.client.shell_channel, self.client.iopub_channel
        ready, _, _ = zmq.select([shell.socket, iopub.socket], [], [], _POLL)
        if reply := next_message(shell):
            self.replies[reply["parent_header"]["msg_id"]] = reply["content"]
        if (message := next_message(iopub)) is None:
            return bool(ready) or self.is_alive()
        if message["msg_type"] != "status":
            handle(message)
        elif message["content"]["execution_state"] == "idle":
            self._idle_after.add(message["parent_header"].get("msg_id"))
        return True


def next_message(channel: Any) -> dict[str, Any] | None:
    """If one has arrived. From the socket, because jupyter-client 7's channels are all asynchronous."""
    message: dict[str, Any] | None = channel.session.recv(zmq.Socket.shadow(channel.socket.underlying))[1]
    return message


def choose(name: str | None, warn: Callable[[str], None]) -> str | None:
    """`python3` is in nearly every notebook, and so does not stand for any one environment."""
    if not name or name == NATIVE_KERNEL_NAME:
        return None
    if str(name).lower() in KernelSpecManager().find_kernel_specs():
        return name
    warn(f"The kernel '{name}' is not installed here, so the current environment is used.")
    return None


@contextlib.contextmanager
def started(launch: Launch) -> Iterator[Kernel]:
    with contextlib.ExitStack() as stack:
        manager = _manager(launch.name, stack.enter_context(_scratch()))
        environment = {key: value for key, value in os.environ.items() if key != "GPUCELLS_NOTEBOOK"}
        if launch.notebook:
            environment["GPUCELLS_NOTEBOOK"] = launch.notebook
        if launch.resume:
            environment["GPUCELLS_RESUME"] = "1"
        try:
            arguments = ["--HistoryManager.hist_file=:memory:"] if manager.ipykernel else []
            manager.start_kernel(cwd=str(launch.folder), env=environment, extra_arguments=arguments)
        except (OSError, ValueError) as error:
            raise BadRequest(f"cannot start the kernel '{manager.kernel_name}': {error}") from None
        stack.callback(lambda: manager.shutdown_kernel(now=not manager.is_alive()))
        client = manager.client()
        # By default the kernel's messages are dropped once a thousand are unread.
        client.context.setsockopt(zmq.RCVHWM, 0)
        client.start_channels(stdin=False, hb=False)
        stack.callback(client.stop_channels)
        yield Kernel(manager, client)


def _scratch() -> tempfile.TemporaryDirectory[str]:
    too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_FOLDER
    return tempfile.TemporaryDirectory(prefix="gpucells-", dir="/tmp" if too_long else None)


def _manager(name: str | None, scratch: str) -> KernelManager:
    manager = KernelManager(
        kernel_name=name or NATIVE_KERNEL_NAME,
        kernel_spec_manager=KernelSpecManager() if name else KernelSpecManager(kernel_dirs=[]),
        connection_file=os.path.join(scratch, "kernel.json"),
    )
    if os.name == "posix":  # sockets in a private folder, which other users cannot reach
        manager.transport, manager.ip = "ipc", os.path.join(scratch, "kernel")
    return manager
