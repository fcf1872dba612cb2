"""Keep rich's live displays, such as its progress bars, each in its own cell.

A console stacks all of its displays into the first, and a display redirects every cell's prints to itself.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from gpucells.jupyter.output.routing import background_cell
from gpucells.jupyter.output.task_output import TaskOutput
from gpucells.model import forks
from gpucells.model.context import TaskContext, on_behalf_of
from gpucells.patching import table
from gpucells.patching.patches import Patches, subclass

Cell = TaskOutput | None  # None for all plain cells

# While a display's method runs: the cell that started it, which need not be the one that stops it.
_home: ContextVar[Cell] = ContextVar("gpucells_display_home")
_homes: weakref.WeakKeyDictionary[Any, Cell] = weakref.WeakKeyDictionary()
_lock = forks.rlock()


def separate_live_displays(patches: Patches) -> None:
    def separate(module: Any) -> None:
        patches.set(module.Console, "_live", _PerCell("_live", lambda: None))  # before rich 14
        patches.set(module.Console, "_live_stack", _PerCell("_live_stack", list))
        patches.set(module.Console, "_render_hooks", _PerCell("_render_hooks", list))
        patches.wrap(module.Live, "start", _start)
        patches.wrap(module.Live, "stop", _at_home)
        patches.wrap(module.Live, "refresh", _refresh)
        patches.set(module.Live, "_enable_redirect_io", lambda live: _redirect(live, module.FileProxy))
        patches.wrap(module.Live, "_disable_redirect_io", _restore)
        patches.on_undo(lambda: _remove_proxies(lambda live: True))

    patches.when_supported(table.RICH_DISPLAYS, separate)


class _PerCell:
    """An attribute of a console, of which each task has its own."""

    def __init__(self, name: str, new: Callable[[], object]) -> None:
        self._name = name
        self._new = new
        self._values: weakref.WeakKeyDictionary[TaskOutput, Any] = weakref.WeakKeyDictionary()

    def _of(self, cell: TaskOutput) -> Any:
        return self._values.setdefault(cell, weakref.WeakKeyDictionary())

    def __get__(self, console: Any, owner: type) -> Any:
        if console is None:
            return self
        if self._name not in vars(console):
            raise AttributeError(self._name)
        cell = _home.get(background_cell())
        return self._of(cell).setdefault(console, self._new()) if cell else vars(console)[self._name]

    def __set__(self, console: Any, value: object) -> None:
        if (cell := _home.get(background_cell())) and self._name in vars(console):
            self._of(cell)[console] = value
        else:
            vars(console)[self._name] = value


def _at_home(method: Callable[..., object], live: Any, *args: Any, **options: Any) -> object:
    token = _home.set(_homes.get(live))
    try:
        return method(live, *args, **options)
    finally:
        _home.reset(token)


def _start(start: Callable[..., object], live: Any, *args: Any, **options: Any) -> object:
    if not live.is_started:
        _homes[live] = background_cell()
    return _at_home(start, live, *args, **options)


def _refresh(refresh: Callable[..., object], live: Any) -> object:
    cell = background_cell()
    if cell and live.console.is_jupyter and live.ipy_widget is None and not getattr(live, "_nested", False):
        with live._lock:
            if live.ipy_widget is None and importlib.util.find_spec("ipywidgets"):
                live.ipy_widget = _new_widget(cell)
                importlib.import_module("IPython.display").display(live.ipy_widget)
    return _at_home(refresh, live)


def _new_widget(cell: TaskOutput) -> Any:
    """An Output that is told what to show.

    The usual one has the front end catch all of the cell's messages for a while. That would take in the
    status line and other items of a map, and its `with` block swallows a cancellation.
    """
    frames: list[Any] = []

    def begin(widget: Any) -> None:
        frame = cell.part()
        drawing = on_behalf_of(TaskContext(0, frame, foreground=False, ended=True))
        frames.append((frame, drawing))
        drawing.__enter__()

    def end(widget: Any, failure: type[BaseException] | None, *_: object) -> None:
        frame, drawing = frames.pop()
        drawing.__exit__(None, None, None)
        if failure is None:
            widget.outputs = tuple(
                {"output_type": kind} | {key: part for key, part in content.items() if key != "transient"}
                for kind, content in frame.kept()
            )

    members = {"__enter__": begin, "__exit__": end, "clear_output": lambda widget, **options: None}
    widget = importlib.import_module("ipywidgets").Output()
    widget.__class__ = subclass(type(widget), members)
    return widget


class _Redirected:
    """A standard stream that goes through rich only for the cells that have a live display."""

    def __init__(self, stream: Any) -> None:
        self.rich_proxied_file = stream  # where consoles write
        self.proxies: dict[Cell, tuple[Any, Any]] = {}  # with the display that each is for

    def _target(self) -> Any:
        return self.proxies.get(background_cell(), (self.rich_proxied_file,))[0]

    def write(self, text: str) -> Any:
        return self._target().write(text)

    def flush(self) -> None:
        self._target().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target(), name)

    def __eq__(self, other: object) -> bool:
        """tqdm compares a bar's stream with the standard ones."""
        return other is self or bool(other == self.rich_proxied_file)

    def __hash__(self) -> int:
        return hash(self.rich_proxied_file)


def _redirect(live: Any, new_proxy: Callable[[Any, Any], Any]) -> None:
    if not (live.console.is_terminal or live.console.is_jupyter):
        return
    sys.stdout.flush()  # or another cell's flush could send this cell's text while its widget is catching
    sys.stderr.flush()
    with _lock:
        for name, is_wanted in (("stdout", live._redirect_stdout), ("stderr", live._redirect_stderr)):
            stream = getattr(sys, name)
            if is_wanted:
                if not isinstance(stream, _Redirected):
                    setattr(sys, name, stream := _Redirected(stream))
                proxy = new_proxy(live.console, stream.rich_proxied_file)
                stream.proxies.setdefault(_homes.get(live), (proxy, live))


def _restore(restore: Callable[[Any], None], live: Any) -> None:
    _remove_proxies(lambda each: each is live)
    restore(live)  # if it began before gpucells was loaded


def _remove_proxies(is_over: Callable[[Any], bool]) -> None:
    for name in ("stdout", "stderr"):
        with _lock:
            if not isinstance(stream := getattr(sys, name), _Redirected):
                continue
            before = stream.proxies
            stream.proxies = {cell: pair for cell, pair in before.items() if not is_over(pair[1])}
            if not stream.proxies:
                setattr(sys, name, stream.rich_proxied_file)
        del before  # a proxy prints its unfinished line as it goes, which takes its console's lock
