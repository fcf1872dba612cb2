"""Signal handlers that a task sets are its own until it ends, and are then the notebook's.

Only the main thread can install a handler. It is asked, by a signal that is otherwise ignored, to install
one that passes the signal on to the tasks that want it.
"""

from __future__ import annotations

import _thread
import errno
import importlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from gpucells.model import forks
from gpucells.model.context import TaskContext, background_task, originating_task
from gpucells.patching import table
from gpucells.patching.patches import Patches

# What `signal.signal` calls, under whichever name it was imported. Its constants are plain integers.
_signal: Any = importlib.import_module("_signal")
_ASK_AGAIN = 0.002  # seconds


class Signals:
    def __init__(self, raise_in: Callable[[int, BaseException], object]) -> None:
        """`raise_in` raises an error in the code of the task with that number."""
        self._raise_in = raise_in
        self._install, self._installed = _signal.signal, _signal.getsignal
        self._own: dict[TaskContext, dict[int, Any]] = {}
        self._found: dict[TaskContext, dict[int, Any]] = {}  # what each task's first replaced
        self._notebooks: dict[int, Any] = {}  # the notebook's handlers, where `_dispatch` stands in for them
        self._alarmed: TaskContext | None = None  # who last set the process's one timer
        self._before: Any = None  # the notebook's handler of the signal that we use
        self._dispatcher, self._listener = self._dispatch, self._on_request  # each is compared by identity

    def guard(self, patches: Patches) -> None:
        if not (table.SIGNALS.holds() and _is_main_thread()):
            return
        self._before = self._install(signal.SIGURG, self._listener)
        patches.on_undo(self._close)
        patches.set(_signal, "signal", self._set)
        patches.set(_signal, "getsignal", self._get)
        around = {"raise_signal": self._raise_here, "alarm": self._set_timer, "setitimer": self._set_timer}
        for name, wrapper in around.items():
            patches.wrap(signal, name, wrapper)

    def release(self, task: TaskContext) -> None:
        """Its code has ended."""
        found = self._found.pop(task, {})
        if own := self._own.get(task):
            # One that it has put back must not undo what another cell has set meanwhile.
            self._notebooks.update({n: own[n] for n in own.keys() - _reserved() if own[n] != found.get(n)})
            del self._own[task]
            self._ask_main_thread()

    def _close(self) -> None:
        if _is_main_thread():
            self._apply()
            if self._installed(signal.SIGURG) is self._listener:
                self._install(signal.SIGURG, self._before or _signal.SIG_DFL)

    # In place of the module's functions

    def _get(self, number: int) -> Any:
        installed = self._installed(number)
        if task := background_task():
            if number in (own := self._own.get(task, {})):
                return own[number]
            if number == signal.SIGINT:
                return signal.default_int_handler
        if installed is self._listener:
            return self._before
        return self._notebooks.get(number, installed)

    def _set(self, number: int, handler: Any) -> Any:
        before, task = self._get(number), background_task()
        if task is None and not _is_main_thread():
            return self._install(number, handler)  # which refuses
        _check(number, handler)
        if task:
            self._found.setdefault(task, {}).setdefault(number, before)
            self._own.setdefault(task, {})[number] = handler
            self._await_dispatcher(number)
        elif number == signal.SIGURG:
            self._before = handler
        elif number in self._notebooks and not forks.in_child():
            self._notebooks[number] = handler
            self._apply()
        else:
            self._install(number, handler)
            self._notebooks.pop(number, None)
        return before

    def _raise_here(self, original: Callable[[int], None], number: int) -> None:
        task = background_task()
        if task and callable(handler := self._own.get(task, {}).get(number)):
            handler(number, None)
        else:
            original(number)

    def _set_timer(self, original: Callable[..., Any], *args: Any) -> Any:
        self._alarmed = background_task()
        return original(*args)

    def _wanted(self) -> set[int]:
        tables = [own.copy() for own in list(self._own.values())]
        numbers = {number for own in tables for number in own if own[number] != _signal.SIG_DFL}
        return numbers - _reserved()

    def _await_dispatcher(self, number: int) -> None:
        while number in self._wanted() and self._installed(number) is not self._dispatcher:
            self._ask_main_thread()
            time.sleep(_ASK_AGAIN)

    def _ask_main_thread(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    # On the main thread

    def _on_request(self, number: int, frame: object) -> None:
        self._apply()
        if callable(self._before):
            self._before(number, frame)

    def _apply(self) -> None:
        wanted = self._wanted()
        for number in wanted:
            if (installed := self._installed(number)) is not self._dispatcher:
                self._notebooks.setdefault(number, installed or _signal.SIG_DFL)
                self._install(number, self._dispatcher)
        for number in self._notebooks.keys() - wanted:
            if (handler := self._notebooks.pop(number, None)) is not None:
                self._install(number, handler)

    def _dispatch(self, number: int, frame: object) -> None:
        handlers = {task: own[number] for task, own in list(self._own.items()) if number in own}
        if forks.in_child():  # it has the handlers of the cell that forked it
            return self._handle(number, frame, handlers.get(originating_task()))  # type: ignore[arg-type]
        if number == signal.SIGALRM:
            handlers = {task: each for task, each in handlers.items() if task is self._alarmed} or handlers
        handlers = {task: each for task, each in handlers.items() if each != _signal.SIG_DFL}
        is_for_notebook = number == signal.SIGALRM and not self._alarmed and callable(self._get(number))
        if is_for_notebook or not handlers:
            return self._handle(number, frame)
        for task, handler in handlers.items():
            if callable(handler):  # on another thread, since this one may have been holding any lock
                _thread.start_new_thread(self._handle_for, (task, handler, number))
        return None

    def _handle(self, number: int, frame: object, handler: Any = None) -> None:
        handler = self._notebooks.get(number, _signal.SIG_DFL) if handler is None else handler
        if callable(handler):
            handler(number, frame)
        elif handler == _signal.SIG_DFL:
            self._install(number, handler)
            _signal.raise_signal(number)
            self._install(number, self._dispatcher)

    def _handle_for(self, task: TaskContext, handler: Any, number: int) -> None:
        with task.entered():
            try:
                handler(number, None)
            except BaseException as error:
                self._raise_in(task.number, error)


def _reserved() -> set[int]:
    """Stop is not for tasks, and Jupyter puts its handler back after each cell."""
    return {signal.SIGINT, signal.SIGURG}


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _check(number: int, handler: Any) -> None:
    """As Python does."""
    if not (callable(handler) or handler in (_signal.SIG_DFL, _signal.SIG_IGN)):
        raise TypeError("signal handler must be signal.SIG_IGN, signal.SIG_DFL, or a callable object")
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
