"""A real ipykernel in a process of its own, driven as JupyterLab drives it."""

import ast
import shutil
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import zmq
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from gpucells.headless.kernels import next_message
from harness.gates import Gates
from harness.leftovers import remove_semaphores
from harness.machines import CPU, Machine
from harness.outputs import Cell, Page

PATIENCE = 60  # seconds; only a failing test waits this long
ENDED = ("done", "failed", "cancelled", "skipped")


class Kernel:
    def __init__(self, machine: Machine = CPU, **env: str) -> None:
        self.machine = machine
        self.folder = Path(tempfile.mkdtemp(prefix="gpucells-"))  # short, as a socket's path must be
        self.gates = Gates(self.folder)
        self.page = Page()
        argv = [*machine.launcher, sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self._manager = KernelManager(transport="ipc", ip=str(self.folder / "socket"))
        self._manager._kernel_spec = KernelSpec(argv=argv, language="python", display_name="test")
        with open(self.folder / "log", "w") as log:
            env = machine.environment(self.folder) | env
            self._manager.start_kernel(cwd=self.folder, env=env, stdout=log, stderr=log)
        self._client = self._manager.client()
        self._client.start_channels(hb=False)
        try:
            self._client.wait_for_ready(PATIENCE)
        except RuntimeError as error:
            error.add_note(self._story())
            self.close()
            raise
        # Not to stderr, which ipykernel relays on a thread that a crash ends.
        self.look(f"__import__('faulthandler').enable(open({str(self.folder / 'crash')!r}, 'w'))")

    # Requests

    def send(
        self, source: str, *, cell_id: str | None = None, allow_stdin: bool = True, store_history: bool = True
    ) -> Cell:
        """Queue a cell, less its common indent, and return at once. Later cells run even if it fails.

        An empty `cell_id` sends none, as a console does.
        """
        code = textwrap.dedent(source).strip("\n")
        content = _execution(code, allow_stdin=allow_stdin, store_history=store_history)
        metadata = {} if cell_id == "" else {"cellId": cell_id or str(uuid.uuid4())}
        return self._request("execute_request", content, metadata)

    def wait(self, cell: Cell, seconds: float = PATIENCE) -> Cell:
        """Wait for the cell's reply. A task may still be running afterwards."""
        self.until(lambda: cell.answered, f"a reply to {cell.source!r}", seconds)
        return cell

    def submit(self, source: str, **options) -> Cell:
        """Send a cell and wait for its reply, whatever that says."""
        return self.wait(self.send(source, **options))

    def run(self, source: str, **options) -> Cell:
        """Send a cell and wait for its reply, which must report success."""
        cell = self.submit(source, **options)
        assert cell.reply["status"] == "ok", f"{cell.source}\n{cell.error}\n{cell.traceback}"
        return cell

    def fail(self, source: str, **options) -> Cell:
        """Send a cell and wait for its reply, which must report an error."""
        cell = self.submit(source, **options)
        assert cell.reply["status"] == "error", f"no error from {cell.source!r}, which shows {cell.text!r}"
        return cell

    def look(self, expression: str) -> object:
        """The value of an expression right now. This is no cell: it waits for no task and sees no failure."""
        content = _execution("", silent=True, user_expressions={"it": f"repr(({expression}))"})
        answer = self.wait(self._request("execute_request", content)).reply["user_expressions"]["it"]
        assert answer["status"] == "ok", f"{expression} raised {answer['ename']}: {answer['evalue']}"
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

    def complete(self, code: str) -> list[str]:
        """What `code` becomes with each of the completions that Tab offers at its end."""
        reply = self.wait(self._request("complete_request", {"code": code, "cursor_pos": len(code)})).reply
        return [code[: reply["cursor_start"]] + match for match in reply["matches"]]

    def answer(self, text: str) -> None:
        """Wait for a prompt, and type this at it."""
        self.until(lambda: next_message(self._client.stdin_channel), "a prompt")
        self._client.input(text)

    def interrupt(self) -> None:
        self._manager.interrupt_kernel()

    def shut_down(self, seconds: float = 20) -> None:
        """Ask the kernel to exit, and wait until it has, without the kill that a server would resort to."""
        self._client.shutdown()
        self.until(lambda: not self._manager.is_alive(), "the kernel to exit", seconds)

    def close(self) -> None:
        self._client.stop_channels()
        if self._manager.is_alive():
            remove_semaphores(self._manager.provisioner.pid)
        self._manager.shutdown_kernel(now=True)
        shutil.rmtree(self.folder, ignore_errors=True)

    # Waiting

    def until(self, condition: Callable[[], object], what: str, seconds: float = PATIENCE) -> None:
        """Take in messages until the condition holds."""
        deadline = time.monotonic() + seconds
        self._receive(milliseconds=0)
        while not condition():
            if not self._manager.is_alive() and not condition():
                status = self._manager.provisioner.process.returncode
                stacks = "".join(path.read_text() for path in self.folder.glob("crash"))
                raise RuntimeError(f"the kernel died ({status}) before {what}\n{self._story()}\n{stacks}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {seconds:g} s for {what}\n{self._story()}")
            self._receive(milliseconds=10)

    def until_reached(self, gate: str = "gate") -> None:
        self.until(lambda: self.gates.reached(gate), f"a cell to reach gate {gate!r}")

    def state(self, task: str) -> str:
        return self.look(f"str(__import__('gpucells').task({task!r}).state)")

    def outcome(self, task: str) -> str:
        """The state in which a task ends. Unlike %gpuwait, this leaves its failure unseen."""
        self.until(lambda: self.state(task) in ENDED, f"task {task!r} to end")
        return self.state(task)

    def until_failed(self, cell: Cell) -> str:
        """The error that reaches a task's cell."""
        self.until(lambda: cell.error, f"an error in {cell.source!r}")
        return cell.error

    @property
    def is_free(self) -> bool:
        self._receive(milliseconds=0)
        return self._manager.is_alive() and all(cell.answered for cell in self.page.cells.values())

    def _request(self, kind: str, content: dict, metadata: dict | None = None) -> Cell:
        request = self._client.session.msg(kind, content, metadata=metadata)
        cell = self.page.cells[request["header"]["msg_id"]] = Cell(source=content["code"])
        self._client.shell_channel.send(request)
        return cell

    def _receive(self, milliseconds: int) -> None:
        channels = self._client.iopub_channel, self._client.shell_channel
        zmq.select([channel.socket for channel in channels], [], [], milliseconds / 1000)
        for channel in channels:
            while message := next_message(channel):
                self.page.absorb(message)

    def _story(self) -> str:
        cells = [cell for cell in self.page.cells.values() if cell.source]
        lines = [f"{'' if c.answered else '[*] '}{c.source[:70]!r} shows {c.text[:300]!r}" for c in cells]
        return "\n".join([*lines, (self.folder / "log").read_text(errors="replace")[-2000:]])


def _execution(code: str, **options) -> dict:
    defaults = {"silent": False, "store_history": False, "allow_stdin": True, "stop_on_error": False}
    return {"code": code, "user_expressions": {}, **defaults, **options}
