"""Let cells plot at once: each task has its own pyplot figures, and what drawing shares is locked."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections import OrderedDict
from contextlib import AbstractContextManager
from typing import Any

from gpucells.model import forks
from gpucells.model.context import current_task
from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

_WINDOWLESS = ("agg", "cairo", "pdf", "pgf", "ps", "svg", "template")


def _backend() -> str:
    settings = getattr(sys.modules.get("matplotlib"), "rcParams", None)
    # Not `get_backend()`, which would choose and start one.
    chosen = dict.get(settings, "backend") if isinstance(settings, dict) else os.environ.get("MPLBACKEND")
    return chosen.lower() if isinstance(chosen, str) else ""


def _closes_with_each_cell() -> bool:
    """The inline backend does, except after `ioff()` or with `close_figures` off."""
    if inline := loaded("matplotlib_inline.backend_inline"):
        return bool(inline.matplotlib.is_interactive() and inline.InlineBackend.instance().close_figures)
    return True


def _locked(function: Any, lock: AbstractContextManager[object]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return function(*args, **kwargs)

    return call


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
        # One lock for all of drawing, whose parts call each other in any order.
        self._drawing = forks.rlock()
        patches.when_imported("matplotlib.figure", self._lock_drawing)
        patches.when_imported("matplotlib.mathtext", self._lock_mathtext)
        patches.when_supported(table.BACKEND_START, self._lock_start)

    def _separate(self, helpers: Any) -> None:
        self._separable = table.FIGURES.holds()
        if self._separable:
            self._patches.set(helpers.Gcf, "figs", _PerTask(helpers.Gcf.figs))

    def _lock_drawing(self, figure: Any) -> None:
        if table.DRAWING.holds():
            self._patches.set(figure.Figure, "_render_lock", self._drawing)
        # Saving a JPEG changes `rcParams` for a while, then puts back all that it found there.
        canvas = sys.modules["matplotlib.backend_bases"].FigureCanvasBase
        self._patches.set(canvas, "print_figure", _locked(canvas.print_figure, self._drawing))

    def _lock_mathtext(self, mathtext: Any) -> None:
        """The process has one parser, and a cached result holds the fonts of the thread that made it."""
        parser = mathtext.MathTextParser
        if not table.MATHTEXT_CACHE.holds():
            self._patches.set(parser, "parse", _locked(parser.parse, self._drawing))
            return
        uncached = parser._parse_cached.__wrapped__

        @functools.lru_cache(128)
        def parse(thread: int, *args: Any) -> Any:
            with self._drawing:
                return uncached(*args)

        self._patches.set(parser, "_parse_cached", lambda *args: parse(threading.get_ident(), *args))

    def _lock_start(self, pyplot: Any) -> None:
        """The first figure starts the backend, which changes the settings that figures are made with."""
        self._patches.set(pyplot, "_get_backend_mod", _locked(pyplot._get_backend_mod, forks.rlock()))

    def are_private(self) -> bool:
        """Otherwise a figure stays current from one cell to the next."""
        return self._separable and "inline" in _backend() and _closes_with_each_cell()

    def need_main_thread(self) -> bool:
        return not self.are_private() and _backend() not in _WINDOWLESS

    def show(self) -> None:
        """What the inline backend does when a cell ends."""
        task, inline = current_task(), sys.modules.get("matplotlib_inline.backend_inline")
        if task and task.figures and inline:
            inline.show(close=True)
