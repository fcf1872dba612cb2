"""Whether anyone can still see a widget.

ipywidgets counts a widget's views, but a page that is closed or reloaded never takes its own off the
count. So a hidden widget is put in or taken out now and then: a live page answers with a new count.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from gpucells.jupyter.client import Request
from gpucells.patching.patches import Patches

ASK_EVERY = 30.0  # seconds
PATIENCE = 15.0  # seconds that an idle kernel waits for the answer


class Viewers:
    def __init__(self, shell: Any, root: Any, patches: Patches, on_change: Callable[[bool], None]) -> None:
        """`on_change(present)` is called on the thread that handles the front end's messages."""
        self._shell = shell
        self._root = root
        self._on_change = on_change
        self._probe = ipywidgets.Box(layout=root.layout, _view_count=0)
        self.holder = ipywidgets.Box(layout=root.layout)  # for the caller to put inside `root`
        self._heard_at = time.monotonic()
        self._asked_at: float | None = None
        self._idle_since: float | None = None
        self._latest_cell = Request.current(shell)
        root._view_count = 0
        for widget in (root, self._probe):
            widget.observe(self._on_count, "_view_count")
        patches.listen(shell.events, "pre_run_cell", self._on_busy)
        patches.listen(shell.events, "post_run_cell", self._on_idle)
        patches.on_undo(self._probe.close)
        patches.on_undo(self.holder.close)

    def has_left(self) -> bool:
        """To be called about once a second."""
        now, asked_at, idle_since = time.monotonic(), self._asked_at, self._idle_since
        if asked_at is None:
            if now - self._heard_at > ASK_EVERY:
                self._asked_at = now
                self.holder.children = () if self.holder.children else (self._probe,)
            return False
        # While a cell runs, the answer waits behind it.
        return idle_since is not None and now - max(asked_at, idle_since) > PATIENCE

    def _on_count(self, change: Any) -> None:
        self._heard_at, self._asked_at = time.monotonic(), None
        self._on_change(self._root._view_count > 0)
        if self._idle_since is not None:
            # Each message makes itself the parent of stray output, as from C code, which would be lost.
            self._shell.set_parent(self._latest_cell.message)

    def _on_busy(self, info: object) -> None:
        self._idle_since, self._latest_cell = None, Request.current(self._shell)

    def _on_idle(self, result: object) -> None:
        self._idle_since = time.monotonic()
