"""Give each task its own pyplot figures, so that no other cell shows or closes them half drawn."""

from __future__ import annotations

import os
import sys
from collections import OrderedDict
from typing import Any

from gpucells.model.context import current_task
from gpucells.model.patches import Patches

_WINDOWLESS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")


def _backend() -> str:
    settings = getattr(sys.modules.get("matplotlib"), "rcParams", None)
    # Not `get_backend()`, which would choose and start one.
    chosen = dict.get(settings, "backend") if isinstance(settings, dict) else os.environ.get("MPLBACKEND")
    return chosen.lower() if isinstance(chosen, str) else ""


class _PerTask:
    def __init__(self, shared: OrderedDict[int, Any]) -> None:
        self._shared = shared

    def __get__(self, instance: object, owner: type) -> OrderedDict[int, Any]:
        task = current_task()
        return task.figures if task and not task.foreground and "inline" in _backend() else self._shared


class Figures:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._separable = True
        patches.when_imported("matplotlib._pylab_helpers", self._separate)

    def _separate(self, helpers: Any) -> None:
        shared = getattr(getattr(helpers, "Gcf", None), "figs", None)
        self._separable = isinstance(shared, OrderedDict)
        if isinstance(shared, OrderedDict):
            self._patches.set(helpers.Gcf, "figs", _PerTask(shared))

    def are_private(self) -> bool:
        """Under other backends a figure stays current from one cell to the next."""
        return self._separable and "inline" in _backend()

    def need_main_thread(self) -> bool:
        return not self.are_private() and _backend() not in _WINDOWLESS

    def show(self) -> None:
        """What the inline backend does when a cell ends."""
        task, inline = current_task(), sys.modules.get("matplotlib_inline.backend_inline")
        if task and task.figures and inline:
            inline.show(close=True)
