"""Hold another thread where it is. To that thread, it is only a long wait for the GIL.

It stops on entering a function, or on going round a loop. That is often the start of some clean-up, which a
cancellation or Stop must not skip. So one that arrives meanwhile is sent again once the thread is under way.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import opcode
import signal
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from types import CodeType

from gpucells.model import forks
from gpucells.model.errors import Interruption
from gpucells.model.other_threads import python_api
from gpucells.patching import table

_LONGEST = 2.0  # seconds, after which it goes on even if nobody releases it


class Suspender:
    """Made on the thread that it holds. The caller sees to it that this lives as long as it is applied."""

    def __init__(self, on_stop: Callable[[], object] = bool) -> None:
        self.may_stop: Callable[[], bool] = bool  # asked on that thread
        self.cancel_again: Callable[[], object] | None = None
        self.thread = threading.get_ident()
        self.applied = self.stopped = False
        self.thread_state = python_api("PyThreadState_Get", ctypes.c_void_p)()
        self._on_stop = on_stop
        self._wake: SimpleQueue[None] = SimpleQueue()

    def apply(self) -> None:
        """Call it again until the thread has stopped: it may have been at a place where it could not."""
        self.applied = True
        if not self.stopped:
            _arm(self)

    def release(self) -> None:
        self.applied = False
        _disarm(self)
        if self.stopped:
            self._wake.put(None)

    def stop_here(self) -> None:
        if self.applied and not forks.in_child() and self.may_stop():
            try:
                self.stopped = True
                self._on_stop()
                with contextlib.suppress(Empty):
                    while self.applied:
                        self._wake.get(timeout=_LONGEST)
            except Interruption:
                if self.cancel_again is None:
                    raise
                _thread.start_new_thread(self.cancel_again, ())  # `Thread.start` would wait for it
            except KeyboardInterrupt:
                if threading.current_thread() is not threading.main_thread():
                    raise
                _thread.start_new_thread(signal.pthread_kill, (self.thread, signal.SIGINT))
            finally:
                self.stopped = False


@functools.cache
def can_suspend() -> bool:
    """Tried on the calling thread."""
    if not table.SUSPENDING.holds():
        return False
    asked = []
    try:
        suspender = Suspender()
        suspender.may_stop = lambda: bool(asked.append(True))  # type: ignore[func-returns-value]
        suspender.apply()
        for _ in range(3):
            pass
        suspender.release()
    except ValueError:  # other tools have both ids
        return False
    return bool(asked)


if sys.version_info >= (3, 12):
    _EVENTS = sys.monitoring.events
    _armed: dict[int, Suspender] = {}  # by thread
    _watched: dict[int, CodeType] = {}

    @functools.cache
    def _tool() -> int:
        tool = 3 if sys.monitoring.get_tool(3) is None else 4  # the two that are reserved for nobody
        sys.monitoring.use_tool_id(tool, "gpucells")
        sys.monitoring.register_callback(tool, _EVENTS.PY_START, _on_event)
        sys.monitoring.register_callback(tool, _EVENTS.JUMP, _on_event)
        return tool

    def _arm(suspender: Suspender) -> None:
        """Only the code on its stack is watched: watching all code would undo its specialisation."""
        _armed[suspender.thread] = suspender
        frame = sys._current_frames().get(suspender.thread)
        while frame:
            if frame.f_code.co_filename != __file__ or frame.f_code.co_name == "can_suspend":
                sys.monitoring.set_local_events(_tool(), frame.f_code, _EVENTS.PY_START | _EVENTS.JUMP)
                _watched[id(frame.f_code)] = frame.f_code
            frame = frame.f_back

    def _disarm(suspender: Suspender) -> None:
        _armed.pop(suspender.thread, None)
        with contextlib.suppress(KeyError):
            while not _armed:
                sys.monitoring.set_local_events(_tool(), _watched.popitem()[1], 0)

    def _on_event(code: CodeType, source: int, target: int = -1) -> None:
        if target < source and (suspender := _armed.get(threading.get_ident())):
            _disarm(suspender)
            suspender.stop_here()

else:
    _STARTS = opcode.opmap["RESUME"], opcode.opmap["FOR_ITER"]

    class _ThreadState(ctypes.Structure):
        """The start of Python 3.11's, whose layout is final."""

        _fields_ = (
            ("links", ctypes.c_void_p * 3),
            ("counters", ctypes.c_int * 7),
            ("frame_and_profiler", ctypes.c_void_p * 2),
            ("tracer", ctypes.c_void_p),
        )

    class _Tracer:
        """Its C function is `PyObject_IsTrue`. A ctypes callback would swallow Stop and cancellations."""

        def __init__(self, suspender: Suspender) -> None:
            self._suspender = suspender
            self._last = 0, 0

        def __bool__(self) -> bool:
            frame = sys._getframe(1)
            (before, offset), self._last = self._last, (id(frame), frame.f_lasti)
            went_round = before == id(frame) and frame.f_lasti < offset
            is_at_start = went_round or frame.f_code.co_code[frame.f_lasti] in _STARTS
            if (is_at_start or not self._suspender.applied) and _try_to_set(sys.settrace, None):
                self._suspender.stop_here()
            return False

        def __call__(self, *event: object) -> None:
            """In case the thread takes it from `sys.gettrace`, and puts it back later."""
            _try_to_set(sys.settrace, None)

    def _try_to_set(setter: Callable[..., object], *arguments: object) -> bool:
        """Python refuses while another thread is at it, which an audit hook makes possible."""
        try:
            setter(*arguments)
        except RuntimeError:
            return False
        return True

    def _arm(suspender: Suspender) -> None:
        if not _ThreadState.from_address(suspender.thread_state).tracer:  # a debugger's must stay
            pointer = ctypes.c_void_p
            set_trace = python_api("_PyEval_SetTrace", ctypes.c_int, pointer, pointer, ctypes.py_object)
            is_true = ctypes.cast(python_api("PyObject_IsTrue", ctypes.c_int), pointer)
            _try_to_set(set_trace, suspender.thread_state, is_true, _Tracer(suspender))

    def _disarm(suspender: Suspender) -> None:
        """The tracer removes itself."""
