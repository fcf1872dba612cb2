"""The kernel's side of the JupyterLab extension. docs/dashboard.md describes the messages.

The kernel speaks on one comm, the marker, which every page hears. A page asks by opening a comm of
its own for each request: ipykernel sends a used comm's messages to the subshell that last wrote to
it, where they would queue behind a waiting cell, and runs the hooks of a cell around each of them.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from gpucells.ipython import lab_schema as schema
from gpucells.ipython.client import Request
from gpucells.ipython.lab_leases import Leases
from gpucells.ipython.output import TaskOutput
from gpucells.ipython.replay import MOST_CELLS, Recorder
from gpucells.ipython.session import Session
from gpucells.model.context import current_task
from gpucells.model.overview import Overview
from gpucells.model.patches import Patches
from gpucells.runtime.task import Task

LEASE = 30.0  # seconds of sampling that a page's request buys
NUDGE = 3.0  # seconds of sampling after a submit, from which pages learn that there is something to see
GRACE = 10.0  # seconds for a page to answer the marker. Run All does not wait for that
_RECORDED = frozenset(
    {"stream", "display_data", "update_display_data", "execute_result", "error", "clear_output", "comm_msg"}
)


def _request_id(parent: Any) -> str:
    """Of a message or a header."""
    return str((parent or {}).get("header", parent or {}).get("msg_id", ""))


class LabLink:
    def __init__(self, session: Session) -> None:
        self._shell = shell = session.shell
        self._kernel = shell.kernel
        self._runtime = session.runtime
        self._leases = Leases(session.sampler, self._publish, self._can_hear)
        self._lock = threading.RLock()  # keeps a replay in order with the output around it
        self._marker: Any = None
        self._connected = False
        self._grace_ends = 0.0
        self._recorder: Recorder | None = None
        self._tap = Patches()
        self._current: dict[str, int] = {}  # the run whose output each cell shows
        self._sent: dict[int, dict[str, Any]] | None = None
        self._in_cell = self._on_subshell = False
        session.board.on_add = self._on_submit
        session.patches.on_undo(self._close)
        session.patches.listen(shell.events, "pre_run_cell", self._before_cell)
        session.patches.listen(shell.events, "post_run_cell", self._after_cell)
        self._keep_parent(session.patches)
        self._open_marker(Request.current(shell))

    # The marker

    def _open_marker(self, request: Request) -> None:
        """Only for a notebook in a browser: runners warn about comms that they do not know."""
        if self._marker or not (request.cell_id and request.keeps_late_output):
            return
        import comm

        manager = self._kernel.comm_manager
        manager.register_target(schema.TARGET, self._on_request)
        self._grace_ends = time.monotonic() + GRACE
        self._marker = marker = comm.create_comm(target_name=schema.TARGET, data={"version": schema.VERSION})
        # A front end without the extension closes it, and a later one with it must still find it.
        marker.on_close(lambda _: manager.register_comm(marker))
        self._start_recording()

    def _close(self) -> None:
        self._leases.end_all()
        self._connected = False
        self._stop_recording()
        if self._marker:
            manager = self._kernel.comm_manager
            manager.unregister_target(schema.TARGET, self._on_request)
            self._marker.close()
            manager.comms.pop(self._marker.comm_id, None)

    def _send(self, kind: str, **fields: Any) -> None:
        """With no parent, since it belongs to no cell."""
        data = {"version": schema.VERSION, "type": kind, **fields}
        content = {"comm_id": self._marker.comm_id, "data": data}
        self._kernel.session.send(self._kernel.iopub_socket, "comm_msg", content, ident=self._marker.topic)

    # Cells

    def _before_cell(self, _: object) -> None:
        if current_task():
            return
        self._in_cell = True
        request = Request.current(self._shell)
        self._open_marker(request)
        if request.cell_id and self._current.pop(request.cell_id, None) is not None:
            with self._lock:
                if self._recorder:
                    self._recorder.forget(request.cell_id)
            self._nudge()

    def _after_cell(self, _: object) -> None:
        if not current_task():
            self._in_cell = False

    def _on_submit(self, task: Task, output: TaskOutput) -> None:
        if cell_id := output.request.cell_id:
            self._current[cell_id] = task.number
            if len(self._current) > MOST_CELLS:
                del self._current[next(iter(self._current))]
            with self._lock:
                if self._recorder:
                    self._recorder.begin(_request_id(output.header), cell_id, task)
        self._nudge()

    def _nudge(self) -> None:
        if self._connected:
            self._leases.grant("", NUDGE)

    def _can_hear(self) -> bool:
        """Without a subshell, a page's renewals queue behind the running cell."""
        return self._on_subshell or not self._in_cell

    # Requests

    def _keep_parent(self, patches: Patches) -> None:
        """Or what a plain cell's threads and child processes print would go to the latest request."""
        set_parent = self._shell.set_parent

        def set_unless_ours(parent: Any) -> None:
            if not _request_id(parent).startswith(schema.REQUEST_PREFIX):
                set_parent(parent)

        patches.set(self._shell, "set_parent", set_unless_ours)

    def _on_request(self, comm: Any, message: dict[str, Any]) -> None:
        comm._closed = True  # quietly: pages log an error at the closing of a comm that they do not know
        self._kernel.comm_manager.unregister_comm(comm)
        self._on_subshell = bool(message["header"].get("subshell_id"))
        data = message["content"].get("data")
        match data:
            case {"version": schema.VERSION, "type": "hello", "page": str(page)}:
                self._greet(page)
            case {"version": schema.VERSION, "type": "watch", "page": str(page)}:
                self._leases.grant(page, LEASE)
            case {"version": schema.VERSION, "type": "leave", "page": str(page)}:
                self._leases.end(page)
            case {"version": schema.VERSION, "type": "cancel", "run": int(number)}:
                self._runtime.cancel_run(number)
            case {"version": schema.VERSION, "type": "cancelAll"}:
                self._runtime.cancel(self._runtime.unfinished())
            case _:
                self._refuse(data if isinstance(data, dict) else {})

    def _refuse(self, data: dict[str, Any]) -> None:
        problem = f"gpucells does not understand the request {repr(data)[:200]}."
        if data.get("version") != schema.VERSION:
            problem = (
                f"The gpucells extension speaks version {repr(data.get('version'))[:20]} and this kernel "
                f"version {schema.VERSION}. Install the same gpucells for JupyterLab and for the kernel, "
                "then restart the kernel and reload the page."
            )
        self._send("refused", page=data.get("page"), message=problem)

    def _greet(self, page: str) -> None:
        with self._lock:
            self._connected, self._sent = True, None
            for request_id, recording in list(self._start_recording().recordings.items()):
                self._send("replay", page=page, **schema.replay(request_id, recording))
        self._leases.grant(page, LEASE)

    def _publish(self, overview: Overview) -> None:
        current = self._current
        runs = {
            run.number: schema.run(run, current.get(run.cell_id or "") == run.number) for run in overview.runs
        }
        with self._lock:
            before, self._sent = self._sent, runs
            self._send(
                "state",
                at=overview.at,
                full=before is None,
                runs=[run for number, run in runs.items() if not before or before.get(number) != run],
                gone=[number for number in before or () if number not in runs],
                omitted=overview.omitted,
                devices=list(map(schema.device, overview.devices)),
            )

    # Recording

    def _start_recording(self) -> Recorder:
        """Output is copied as it leaves, when ipykernel has already gathered small writes."""
        if self._recorder:
            return self._recorder
        self._recorder = recorder = Recorder()
        send, pid = self._kernel.session.send, os.getpid()

        def send_and_record(
            stream: Any, msg_or_type: Any, content: Any = None, parent: Any = None, *args: Any, **options: Any
        ) -> Any:
            whole = msg_or_type if isinstance(msg_or_type, dict) else {}
            kind = whole.get("header", {}).get("msg_type") if whole else msg_or_type
            request_id = _request_id(whole.get("parent_header", parent))
            if kind == "status" and request_id.startswith(schema.REQUEST_PREFIX):
                return None  # pages would take a subshell's "idle" to mean that the running cell has ended
            if kind not in _RECORDED or os.getpid() != pid:  # a fork may have copied the lock while held
                return send(stream, msg_or_type, content, parent, *args, **options)
            with self._lock:
                sent = send(stream, msg_or_type, content, parent, *args, **options)
                if not self._connected and time.monotonic() > self._grace_ends:
                    self._stop_recording()
                elif sent and self._recorder is recorder and isinstance(sent["content"], dict):
                    recorder.note(request_id, kind, sent["content"])
                return sent

        self._tap.set(self._kernel.session, "send", send_and_record)
        return recorder

    def _stop_recording(self) -> None:
        with self._lock:
            self._recorder = None
            self._tap.undo()


def link(session: Session) -> None:
    if hasattr(getattr(session.shell, "kernel", None), "comm_manager"):
        LabLink(session)
