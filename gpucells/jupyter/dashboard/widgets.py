"""The widgets of `%gpudash`. Importing this imports ipywidgets, so the magic does it on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets
from IPython.display import display

from gpucells.jupyter.client import Request
from gpucells.jupyter.dashboard import heartbeat
from gpucells.jupyter.dashboard.clicks import without_double_clicks
from gpucells.jupyter.dashboard.viewers import Viewers
from gpucells.jupyter.session import Session
from gpucells.model import forks
from gpucells.model.overview import Overview, RunView
from gpucells.patching.patches import Patches
from gpucells.status import graph, history, memory, tasks, timeline, wording
from gpucells.status.style import STYLESHEET

MOST_OPEN = 4


class _Root(ipywidgets.VBox):  # type: ignore[misc]
    def __repr__(self) -> str:
        """It is saved with the notebook and compared by nbval, so it never varies."""
        return "The gpucells dashboard needs a running kernel and ipywidgets. %gpudash --text prints it."


class _Row:
    """An unfinished run. Rows are never reused, so a click that arrives late cannot hit another task."""

    def __init__(self, run: RunView, cancel: Callable[[int], None], layout: Any) -> None:
        number = run.number
        self._cells = ipywidgets.HTML(layout=layout)
        self._button = ipywidgets.Button(
            description="Cancel", tooltip=f"Cancel {run.task.name}", layout=layout
        )
        self._button.on_click(lambda _: cancel(number))
        self.box = ipywidgets.HBox([self._cells, self._button], layout=layout, _dom_classes=["gc-row"])

    def show(self, run: RunView, now: float) -> None:
        self._cells.value = tasks.row(run, now)

    def close(self) -> None:
        _close(self.box, self._cells, self._button)


def _close(*widgets: Any) -> None:
    for widget in widgets:
        widget.close()
        if style := getattr(widget, "style", None):
            style.close()


class Dashboard:
    """Each panel is a widget of its own, and ipywidgets sends only the values that have changed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = forks.rlock()  # between the sampler's thread and the shell's
        self._patches = Patches()
        self._unsubscribe: Callable[[], None] | None = None
        self._history: history.History = {}
        self._rows: dict[int, _Row] = {}
        self._retired: list[_Row] = []
        self._cancel = without_double_clicks(session.shell, session.runtime.cancel_run)
        self._layout = layout = ipywidgets.Layout()
        panels = [ipywidgets.HTML(layout=layout) for _ in range(7)]
        style, self._devices, self._header, self._finished, self._timeline, self._graph, self._variables = (
            panels
        )
        style.value = f"<style>{STYLESHEET}{heartbeat.STYLESHEET}</style>"
        self._heartbeat = heartbeat.Heartbeat(layout)
        self._unfinished = ipywidgets.VBox(layout=layout)
        pair = ipywidgets.HBox([self._graph, self._variables], layout=layout, _dom_classes=["gc-pair"])
        self.root = _Root(layout=layout, _dom_classes=["gc-dash"])
        self._viewers = Viewers(session.shell, self.root, self._patches, self.set_live)
        table = self._header, self._unfinished, self._finished
        shown = self._devices, *table, self._timeline, pair, self._heartbeat.widget
        self.root.children = (style, self._viewers.holder, *shown)
        self._patches.on_undo(
            lambda: _close(self.root, pair, self._unfinished, self._heartbeat.widget, *panels)
        )
        self._draw(session.runtime.overview())

    def set_live(self, live: bool) -> None:
        with self._lock:
            if live and self._unsubscribe is None and self.root.comm is not None:
                self._history = {}  # a line across the gap would be made up
                self._unsubscribe = self._session.sampler.subscribe(self._on_overview)
            elif not live and self._unsubscribe is not None:
                self._unsubscribe()
                self._unsubscribe = None

    def close(self) -> None:
        with self._lock:
            self.set_live(False)
            self._patches.undo()
            for row in (*self._rows.values(), *self._retired):
                row.close()
            self._layout.close()

    def _on_overview(self, overview: Overview) -> None:
        with self._lock:
            if self._unsubscribe is None:
                return
            if self.root.comm is None or self._viewers.has_left():  # as after `Widget.close_all()`
                self.set_live(False)
            else:
                self._draw(overview)

    def _draw(self, overview: Overview) -> None:
        self._heartbeat.beat()
        listing = wording.listing(overview)
        self._history = history.extended(self._history, overview)
        self._devices.value = memory.devices(overview, self._history)
        self._header.value = tasks.header(overview)
        self._draw_rows(listing.unfinished, overview.at)
        self._finished.value = tasks.finished(listing, overview.at)
        self._timeline.value = timeline.timeline(overview)
        self._graph.value = graph.graph(overview) if overview.runs else ""
        self._variables.value = memory.variables(overview) if overview.devices else ""

    def _draw_rows(self, runs: list[RunView], now: float) -> None:
        # Closed one update late: the front end reports an error if a row goes while it is being built.
        for row in self._retired:
            row.close()
        earlier, self._rows = self._rows, {}
        for run in runs:
            known = earlier.pop(run.number, None)
            row = known or _Row(run, self._cancel, self._layout)
            row.show(run, now)
            self._rows[run.number] = row
        self._unfinished.children = tuple(row.box for row in self._rows.values())
        self._retired = list(earlier.values())


class Dashboards:
    """One for each cell that has asked, until the extension is unloaded."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._open: dict[str | None, Dashboard] = {}
        session.patches.on_undo(self.close)

    def show(self, request: Request) -> None:
        if earlier := self._open.pop(request.cell_id, None):
            earlier.close()
        if len(self._open) == MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        dashboard = self._open[request.cell_id] = Dashboard(self._session)
        display(dashboard.root)
        # Without waiting to hear of the view: under Run All, that news queues behind every other cell.
        dashboard.set_live(request.keeps_late_output)

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
