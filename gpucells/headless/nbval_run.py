"""Run All in nbval's kernel: every cell is queued at once, and each is then awaited in turn.

A cell has ended when the kernel has gone idle after it and its tasks have finished. Its timeout starts
once the cells before it have ended, as under plain nbval, so waiting for them never counts against it.
"""

from __future__ import annotations

import inspect
import queue
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpucells.headless import nbval_watcher
from gpucells.headless.nbval_outputs import Message, Outputs

_POLL = 0.25  # seconds between looks at whether the kernel lives
_INTERRUPT_GRACE = 5.0  # seconds for an interrupted cell to give its traceback, as in nbval


@dataclass(frozen=True, slots=True)
class Halt:
    """Why the kernel was stopped early, and the cell that takes the blame."""

    cell: int
    reason: str


class NotebookRun:
    def __init__(self, kernel: Any, sources: Mapping[int, str], timeout: float) -> None:
        """`kernel` is nbval's RunningKernel, and `sources` are the cells to run, by number."""
        self.halt: Halt | None = None
        self._kernel = kernel
        self._timeout = timeout
        self._outputs = Outputs()
        self._idle: set[str] = set()
        self._tasks: dict[str, list[str]] = {}  # the unfinished ones, by request id
        self._start_watcher()
        self._requests = {number: self._send(number, sources[number]) for number in sorted(sources)}

    def finish(self, cell: int) -> list[Message]:
        """Wait until this cell's outputs are final, or the run halts, and return them."""
        request = self._requests[cell]
        self._await_through(cell)
        if self._outputs.may_be_updated(request):
            self._await_through(max(self._requests))
        return self._outputs.of(request)

    def has_ended(self, cell: int) -> bool:
        request = self._requests[cell]
        return request in self._idle and request not in self._tasks

    def close(self) -> None:
        """A kernel with nothing left to do is left to nbval, which collects its coverage."""
        if self.halt is None and not all(map(self.has_ended, self._requests)):
            self._kernel.stop()

    def _start_watcher(self) -> None:
        source = inspect.getsource(nbval_watcher) + "Watcher(shell)"
        code = f"exec({source!r}, {{'__name__': 'gpucells_nbval', 'shell': get_ipython()}})"
        reply = self._kernel.kc.execute(code, silent=True, reply=True, timeout=60)["content"]
        if reply["status"] != "ok":
            raise RuntimeError(f"--gpucells cannot follow tasks in this kernel: {reply.get('evalue')}")

    def _send(self, number: int, source: str) -> str:
        client = self._kernel.kc
        content = {
            "code": source,
            "silent": False,
            "store_history": True,  # unlike nbval: unnamed tasks and `Out` need the count to advance
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        # Without an id, a task with the same source as an earlier one would count as its rerun.
        metadata = {"gpucells": True, "cellId": f"cell-{number}"}
        message = client.session.msg("execute_request", content, metadata=metadata)
        client.shell_channel.send(message)
        return str(message["header"]["msg_id"])

    def _await_through(self, last: int) -> None:
        for cell in self._requests:
            if cell <= last and self.halt is None:
                self._await(cell)

    def _await(self, cell: int) -> None:
        if self._read_until(lambda: self.has_ended(cell), self._timeout):
            return
        request, alive = self._requests[cell], self._kernel.is_alive()
        self.halt = Halt(cell, self._explain_timeout(cell) if alive else self._explain_death())
        try:
            if alive and request not in self._idle:
                self._kernel.interrupt()
                self._read_until(lambda: request in self._idle, _INTERRUPT_GRACE)
        finally:
            self._kernel.stop()

    def _explain_timeout(self, cell: int) -> str:
        tasks = ", ".join(f"'{name}'" for name in sorted(self._tasks.get(self._requests[cell], ())))
        what = f"waiting for task {tasks}" if tasks else "executing cell"
        return f"Timeout of {self._timeout:g} seconds exceeded {what}"

    def _explain_death(self) -> str:
        with_tasks = [cell for cell, request in self._requests.items() if request in self._tasks]
        running = [cell for cell, request in self._requests.items() if request not in self._idle][:1]
        cells = ", ".join(f"Cell {cell}" for cell in sorted({*with_tasks, *running}))
        return f"The kernel died. These were under way: {cells}"

    def _read_until(self, done: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            try:
                self._absorb(self._kernel.kc.get_iopub_msg(timeout=min(left, _POLL)))
            except queue.Empty:
                if not self._kernel.is_alive():
                    break
        return done()

    def _absorb(self, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        if kind == nbval_watcher.MESSAGE:
            self._tasks = content
        elif kind == "status" and content["execution_state"] == "idle":
            self._idle.add(message["parent_header"].get("msg_id"))
        else:
            self._outputs.absorb(message)
