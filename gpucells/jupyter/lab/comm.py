"""The kernel's side of the JupyterLab extension. docs/dashboard.md describes the messages.

The kernel speaks on one comm, the marker, which every page hears. A page asks by opening a comm of
its own for each request: ipykernel sends a used comm's messages to the subshell that last wrote to
it, where they would queue behind a waiting cell, and runs the hooks of a cell around each of them.
"""

from __future__ import annotations

import math
import threading
import time
from datetime import datetime
from typing import Any

from gpucells.core.task import Task
from gpucells.jupyter import compat
from gpucells.jupyter.client import Request
from gpucells.jupyter.lab import schema
from gpucells.jupyter.lab.leases import Leases
from gpucells.jupyter.lab.recorder import Recorder, request_id
from gpucells.jupyter.lab.replay import MOST_CELLS, Replay
from gpucells.jupyter.lab.widget_states import widget_states
from gpucells.jupyter.output.task_output import TaskOutput
from gpucells.jupyter.session import Session
from gpucells.model import forks
from gpucells.model.context import current_task
from gpucells.model.faults import survive
from gpucells.model.overview import Overview
from gpucells.patching.patches import Patches

LEASE = 30.0  # seconds of sampling that a page's request buys
NUDGE = 3.0  # seconds of sampling after a submit, from which pages learn that there is something to see
GRACE = 10.0  # seconds for a page to answer the marker. Run All does not wait for that
QUEUED = 0.5  # seconds after one cell within which the next is taken to have been queued behind it


class LabLink:
    def __init__(self, session: Session) -> None:
        self._shell = shell = session.shell
        self._kernel = shell.kernel
        self._runtime = session.runtime
        self._gate = session.gate
        self._leases = Leases(session.sampler, self._publish, self._can_hear)
        self._lock = forks.lock()
        self._marker: Any = None
        self._connected = False
        self._recorder = Recorder(shell.kernel.session)
        self._current: dict[str, int] = {}  # the first of the runs whose output each cell shows
        self._sent: dict[int, dict[str, Any]] | None = None
        self._running: dict[str, str] = {}  # the source, by request. Magics run other cells inside it
        self._beside_tasks: str | None = None  # the latest request that ran, or was queued, while tasks did
        self._queue_lasts_until = 0.0
        self._latest_page: tuple[str, datetime] | None = None  # and when it said hello, by its own clock
        self._on_subshell = False
        session.status_lines.on_add = self._on_submit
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
        manager = self._kernel.comm_manager
        manager.register_target(schema.TARGET, self._on_request)
        self._marker = marker = compat.open_comm(schema.TARGET, {"version": schema.VERSION})
        # A front end without the extension closes it, and a later one with it must still find it.
        marker.on_close(lambda _: manager.register_comm(marker))
        self._recorder.start(GRACE)

    def _close(self) -> None:
        self._leases.end_all()
        self._connected = False
        self._recorder.stop()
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

    def _before_cell(self, info: Any) -> None:
        request = Request.current(self._shell)
        key = request_id(request.header)
        if current_task() or key in self._running:
            return
        self._running[key] = info.raw_cell
        self._open_marker(request)
        if not (cell_id := request.cell_id):
            return
        self._recorder.forget(cell_id)
        if self._current.pop(cell_id, None) is not None:
            self._nudge()
        heir = self._heir_of(request)
        if heir or self._runtime.tasks_run or time.monotonic() < self._queue_lasts_until:
            self._beside_tasks = key
            self._recorder.begin(key, Replay(cell_id, self._shell.displayhook.prompt_count, info.raw_cell))
        if heir:
            self._replay(heir, cell_id)

    def _after_cell(self, result: Any) -> None:
        key = request_id(Request.current(self._shell).header)
        if not current_task() and (result is None or self._running.get(key) in (None, result.info.raw_cell)):
            self._running.pop(key, None)
            self._recorder.answer(key)
            if key == self._beside_tasks:
                self._queue_lasts_until = time.monotonic() + QUEUED

    def _heir_of(self, request: Request) -> str | None:
        """The page that was loaded after this request was sent, as by a reload during Run All."""
        latest, sent = self._latest_page, request.header.get("date")
        return latest[0] if latest and isinstance(sent, datetime) and sent < latest[1] else None

    def _on_submit(self, task: Task, output: TaskOutput) -> None:
        if cell_id := output.request.cell_id:
            self._current.setdefault(cell_id, task.number)
            if len(self._current) > MOST_CELLS:
                del self._current[next(iter(self._current))]
            self._recorder.begin(request_id(output.header), Replay(cell_id, task.spec.count, ""), task)
        self._nudge()

    def _nudge(self) -> None:
        if self._connected:
            self._leases.grant("", NUDGE)

    def _can_hear(self) -> bool:
        """Without a subshell, a page's renewals queue behind the running cell."""
        return self._on_subshell or not self._running

    # Requests

    def _keep_parent(self, patches: Patches) -> None:
        """Or what a plain cell's threads and child processes print would go to the latest request."""
        set_parent = self._shell.set_parent

        def set_unless_ours(parent: Any) -> None:
            if not request_id(parent).startswith(schema.REQUEST_PREFIX):
                set_parent(parent)

        patches.set(self._shell, "set_parent", set_unless_ours)

    def _on_request(self, comm: Any, message: dict[str, Any]) -> None:
        comm._closed = True  # quietly: pages log an error at the closing of a comm that they do not know
        self._kernel.comm_manager.unregister_comm(comm)
        subshell = threading.current_thread() if message["header"].get("subshell_id") else None
        self._on_subshell = subshell is not None
        data = message["content"].get("data")
        match data:
            case {"version": schema.VERSION, "type": "hello", "page": str(page), "cell": str(cell_id)}:
                self._replay(page, cell_id)
            case {"version": schema.VERSION, "type": "hello", "page": str(page)}:
                if isinstance(sent := message["header"].get("date"), datetime):
                    self._latest_page = page, sent
                self._greet(page)
                self._leases.grant(page, LEASE, subshell)
            case {"version": schema.VERSION, "type": "watch", "page": str(page)}:
                self._leases.grant(page, LEASE, subshell)
            case {"version": schema.VERSION, "type": "leave", "page": str(page)}:
                self._leases.end(page)
            case {"version": schema.VERSION, "type": "cancel", "run": int(number)}:
                self._runtime.cancel_run(number)
            case {"version": schema.VERSION, "type": "cancelAll"}:
                self._runtime.cancel(self._runtime.unfinished())
            case {"version": schema.VERSION, "type": "runNow", "number": int(number)}:
                for plain in list(self._gate.plain_cells):
                    if plain.cell.number == number:
                        plain.run_now()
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
        self._recorder.start()
        if self._running or self._runtime.tasks_run:
            with self._recorder.paused():
                survive("send widgets to a page", lambda: self._send_widgets(page))
        self._replay(page)
        with self._lock:
            self._connected, self._sent = True, None

    def _send_widgets(self, page: str) -> None:
        if states := widget_states():
            self._send("widgets", page=page, states=states)

    def _replay(self, page: str, cell_id: str | None = None) -> None:
        with self._recorder.paused() as replays:
            for request, area in list(replays.areas.items()):
                if cell_id in (None, area.cell_id):
                    self._send("replay", page=page, **schema.replay(replays, request))

    def _waiting(self) -> list[dict[str, Any]]:
        """Without a subshell, a click on Run now would queue behind the cell that it is meant for."""
        cells = self._gate.plain_cells.copy().items() if self._on_subshell else ()
        return [
            schema.waiting(plain.cell.number, cell_id, risks)
            for plain, cell_id in cells
            if cell_id and (risks := plain.risks())
        ]

    def _publish(self, overview: Overview) -> None:
        current, waiting = self._current, self._waiting()
        runs = {
            run.number: schema.run(run, run.number >= current.get(run.cell_id or "", math.inf))
            for run in overview.runs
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
                waiting=waiting,
                devices=[schema.device(device) for device in overview.devices],
            )


def link(session: Session) -> None:
    if hasattr(getattr(session.shell, "kernel", None), "comm_manager"):
        LabLink(session)
