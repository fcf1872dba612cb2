"""A worker's IPython, whose prints, displays and figures go to the kernel."""

from __future__ import annotations

import builtins
import contextlib
import functools
import getpass
import io
import linecache
import logging.handlers
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gpucells.model import forks, tracebacks
from gpucells.model.errors import describe, prompt_refusal
from gpucells.workers.messages import Failed, Logged, Output
from gpucells.workers.worker_side.notebook import Notebook

_FLUSH_AFTER = 0.2  # seconds, for an unfinished line


class _Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name: str, descriptor: int, tell: Callable[[Output], None]) -> None:
        self.name = name
        self._descriptor = descriptor
        self._tell = tell
        self._pid = os.getpid()
        self._pending: list[str] = []
        self._flush_is_due = False
        self._lock = forks.rlock()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        self._pending.append(text)
        if "\n" in text:
            self.flush()
        elif not self._flush_is_due:
            self._flush_is_due = True
            threading.Timer(_FLUSH_AFTER, self._flush_late).start()
        return len(text)

    def _flush_late(self) -> None:
        self._flush_is_due = False
        self.flush()

    def flush(self) -> None:
        if os.getpid() != self._pid:
            os.write(self._descriptor, self._take().encode(errors="replace"))
            return
        with self._lock:
            if text := self._take():
                self._tell(Output("stream", {"name": self.name, "text": text}))

    def _take(self) -> str:
        count = len(self._pending)  # other threads may be appending
        text = "".join(self._pending[:count])
        del self._pending[:count]
        return text


class _Publisher(DisplayPublisher):
    send: Any

    def publish(self, data: Any, metadata: Any = None, *args: Any, **options: Any) -> None:
        kind = "update_display_data" if options.get("update") else "display_data"
        self.send(
            kind, {"data": data, "metadata": metadata or {}, "transient": options.get("transient") or {}}
        )

    def clear_output(self, wait: bool = False) -> None:
        self.send("clear_output", {"wait": wait})


class _ToTheKernel(logging.handlers.QueueHandler):
    """The notebook's own handlers deal with the records."""

    def __init__(self, tell: Callable[[object], None]) -> None:
        logging.Handler.__init__(self)
        self._tell = tell

    def enqueue(self, record: logging.LogRecord) -> None:
        plain = {k: v for k, v in vars(record).items() if isinstance(v, str | int | float | None)}
        self._tell(Logged(plain, handled=self._has_several(logging.getLogger(record.name))))

    def _has_several(self, logger: logging.Logger | None) -> bool:
        if logger is None:
            return False
        return any(handler is not self for handler in logger.handlers) or self._has_several(logger.parent)


class _Shell(InteractiveShell):
    def enable_gui(self, gui: object = None) -> None:
        """The inline backend asks for one, and needs none."""


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise prompt_refusal(name)

    return refuse


class Console:
    def __init__(self, tell: Callable[[object], None]) -> None:
        self._muted: set[int] = set()  # threads
        self._notebook: Notebook | None = None
        self._tell = tell = functools.partial(self._unless_muted, tell)
        self._log_handler = _ToTheKernel(tell)
        logging.root.addHandler(self._log_handler)
        self._streams = _Stream("stdout", 1, tell), _Stream("stderr", 2, tell)
        config = Config({"HistoryManager": {"enabled": False}})
        self._shell: Any = _Shell.instance(config=config, display_pub_class=_Publisher)
        vars(self._shell.display_pub)["send"] = self._send
        self.namespace: dict[str, Any] = self._shell.user_ns
        self.pristine = {name: value for name, value in self.namespace.items() if name.startswith("__")}
        self.pristine["get_ipython"] = self._shell.get_ipython
        builtins.input, getpass.getpass = _refusing("input()"), _refusing("getpass()")
        sys.breakpointhook = _refusing("breakpoint()")

    def _unless_muted(self, tell: Callable[[object], None], message: object) -> None:
        if threading.get_ident() not in self._muted:
            if not (isinstance(message, Output) and self._notebook and self._notebook.catches(message)):
                tell(message)

    def pass_for_notebook(self) -> None:
        """Before libraries are imported, which is when many of them look."""
        self._notebook = self._notebook or Notebook(self._shell, self._tell)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self.flush()
        self._muted.add(threading.get_ident())
        try:
            yield
        finally:
            self.flush()
            self._muted.discard(threading.get_ident())

    @contextlib.contextmanager
    def logging_as(self, has_handlers: bool) -> Iterator[None]:
        """On import, Lightning sets up its logging by whether the root logger has handlers."""
        if not has_handlers:
            logging.root.removeHandler(self._log_handler)
        try:
            yield
        finally:
            logging.root.addHandler(self._log_handler)

    def reset(self) -> None:
        self.namespace.clear()
        self.namespace.update(self.pristine)
        if self._notebook:
            self._notebook.reset()
        sys.stdout, sys.stderr = self._streams

    def learn(self, source: dict[str, tuple[list[str], int | None]]) -> None:
        """So that tracebacks show the cells' lines, under the cells' numbers."""
        for filename, (lines, count) in source.items():
            linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
            if count is not None:  # never under IPython 7, which shows filenames
                self._shell.compile._filename_map[filename] = count

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        self.flush()
        self._tell(Output(kind, content))

    def show_result(self, value: object) -> None:
        data, metadata = self._shell.display_formatter.format(value)
        self._send("execute_result", {"data": data, "metadata": metadata})

    def show_figures(self) -> None:
        inline = sys.modules.get("matplotlib_inline.backend_inline")
        if inline and "inline" in sys.modules["matplotlib"].get_backend():
            inline.show(close=True)

    def failure(self, error: BaseException, filename: str) -> Failed:
        frames = traceback.walk_tb(error.__traceback__)
        line = next((number for frame, number in frames if frame.f_code.co_filename == filename), None)
        tracebacks.trim(error, filename)
        lines = tracebacks.render(self._shell, error)
        tracebacks.release(error)
        text = describe(error).partition(": ")[2]
        with contextlib.suppress(Exception):  # the user's own __str__
            text = str(error)
        bases = (cls for cls in type(error).__mro__ if cls.__module__ == "builtins")
        base = next(cls for cls in bases if issubclass(cls, BaseException) and "Group" not in cls.__name__)
        return Failed(type(error).__name__, base, text, lines, line)
