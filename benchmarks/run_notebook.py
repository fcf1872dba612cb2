"""Run a notebook with its tasks overlapping, then print each cell's text output and the task table.

Stock runners such as nbclient drop output that arrives after a cell has returned, so under them
%%gputask blocks. This one behaves like JupyterLab: it sets `allow_stdin` and files late output under
the cell that caused it. It exits with 1 if any cell or task fails. The notebook file is not changed.
"""

import argparse
import contextlib
import os
import queue
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client import BlockingKernelClient, KernelManager
from jupyter_client.kernelspec import KernelSpecManager

COLOUR = re.compile(r"\x1b\[[0-9;]*m")
END_OF_INPUT = "\x04"
POLL_SECONDS = 0.2
START_SECONDS = 120


class KernelDiedError(Exception):
    """The kernel's process ended while a cell was running."""


@dataclass
class Output:
    text: str
    display_id: str | None = None


@dataclass
class Cell:
    source: str
    outputs: list[Output] = field(default_factory=list)
    clear_before_next_output: bool = False

    def add(self, output: Output) -> None:
        if self.clear_before_next_output:
            self.clear(wait=False)
        self.outputs.append(output)

    def clear(self, *, wait: bool) -> None:
        self.clear_before_next_output = wait
        if not wait:
            self.outputs.clear()

    def __str__(self) -> str:
        first, *rest = self.source.strip().splitlines()
        text = COLOUR.sub("", "".join(output.text for output in self.outputs))
        return f"{first}{' ...' if rest else ''}\n{textwrap.indent(text, '    ')}".rstrip()


def plain_text(content: dict[str, Any]) -> str:
    text = content["data"].get("text/plain")
    return f"{text}\n" if text else ""


class Run:
    """The cells sent to one kernel so far, with what each has shown."""

    def __init__(self, client: BlockingKernelClient) -> None:
        self._client = client
        self.cells: dict[str, Cell] = {}
        self.failed = False

    def execute(self, source: str) -> None:
        """Return when the kernel is free again. A task that the cell started may still be running."""
        request = self._client.execute(source, allow_stdin=True, stop_on_error=False)
        self.cells[request] = Cell(source)
        while True:
            message = self._next_message()
            parent = message["parent_header"].get("msg_id")
            # Output that belongs to no cell goes to the current one, so that no error is lost.
            self._file(self.cells.get(parent, self.cells[request]), message["msg_type"], message["content"])
            if parent == request and message["content"].get("execution_state") == "idle":
                break
        # A UsageError is only printed, so the reply is the one sign of it.
        while (reply := self._client.get_shell_msg())["parent_header"]["msg_id"] != request:
            pass
        self.failed |= reply["content"]["status"] != "ok"

    def _next_message(self) -> dict[str, Any]:
        while True:
            if self._client.stdin_channel.msg_ready():
                # Nobody is here to type: input() raises EOFError instead of waiting for ever.
                self._client.get_stdin_msg()
                self._client.input(END_OF_INPUT)
            with contextlib.suppress(queue.Empty):
                return self._client.get_iopub_msg(timeout=POLL_SECONDS)
            if not self._client.is_alive():
                raise KernelDiedError

    def _file(self, cell: Cell, kind: str, content: dict[str, Any]) -> None:
        display_id = content.get("transient", {}).get("display_id")
        match kind:
            case "stream":
                cell.add(Output(content["text"]))
            case "display_data" | "execute_result":
                cell.add(Output(plain_text(content), display_id))
            case "update_display_data":
                for output in (output for each in self.cells.values() for output in each.outputs):
                    if output.display_id == display_id:
                        output.text = plain_text(content)
            case "clear_output":
                cell.clear(wait=content["wait"])
            case "error":
                self.failed = True
                lines = content["traceback"] or [f"{content['ename']}: {content['evalue']}"]
                cell.add(Output("\n".join(lines) + "\n"))


@contextlib.contextmanager
def kernel(folder: Path) -> Iterator[BlockingKernelClient]:
    """Start a kernel of this very Python in `folder`, whatever kernels the user has installed."""
    with tempfile.TemporaryDirectory() as scratch:
        address = {"transport": "ipc", "ip": f"{scratch}/kernel"} if os.name == "posix" else {}
        manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **address)
        manager.start_kernel(cwd=folder)
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(timeout=START_SECONDS)
            yield client
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebook", type=Path)
    path = parser.parse_args().notebook
    try:
        notebook = nbformat.read(path, as_version=4)
    except (OSError, ValueError, nbformat.ValidationError) as error:
        parser.error(f"cannot read {path}: {error}")
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]

    print(f"Running {path} ...", flush=True)
    with kernel(path.parent) as client:
        run = Run(client)
        try:
            for source in sources:
                run.execute(source)
                if run.failed:
                    break
            run.execute("%gpuwait")
            run.execute("%gputasks")
        except KernelDiedError:
            sys.exit("The kernel died during the last cell shown.")
        finally:
            for number, cell in enumerate(run.cells.values(), start=1):
                print(f"\n[{number}] {cell}", flush=True)
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main())
