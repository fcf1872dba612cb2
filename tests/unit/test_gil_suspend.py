"""Holding a thread. Python 3.11 and later releases differ, so run this on each: it needs no torch."""

import contextlib
import ctypes
import sys
import threading
import time
from types import SimpleNamespace

from gpucells.gil.suspend import Suspender, can_suspend
from gpucells.model.errors import Interruption


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextlib.contextmanager
def counting(may_stop=lambda: True, tracer=None):
    state = SimpleNamespace(count=0, suspender=None, over=False, error=None)

    def count():
        sys.settrace(tracer)
        suspender = Suspender()
        suspender.may_stop, state.suspender = may_stop, suspender
        try:
            while not state.over:
                state.count = sum((state.count, 1))
        except BaseException as error:
            state.error = error
        state.tracer = sys.gettrace()

    thread = threading.Thread(target=count)
    thread.start()
    until(lambda: state.count)
    try:
        yield state
    finally:
        state.over = True
        state.suspender.release()
        thread.join()


def hold(suspender):
    until(lambda: suspender.apply() or suspender.stopped)


def test_threads_can_be_suspended_on_this_python():
    assert can_suspend()


def test_only_the_suspended_thread_stops_and_it_goes_on_when_released():
    with counting() as held, counting() as free:
        for _ in range(5):
            hold(held.suspender)
            stopped_at, goal = held.count, free.count + 100_000
            until(lambda goal=goal: free.count > goal)
            assert held.count == stopped_at

            held.suspender.release()

            until(lambda stopped_at=stopped_at: held.count > stopped_at)


def test_it_goes_on_where_it_may_not_stop():
    asked = []
    with counting(lambda: asked.append(True)) as state:
        until(lambda: state.suspender.apply() or asked)
        goal = state.count + 100_000

        until(lambda: state.count > goal)


def test_a_cancellation_does_not_skip_the_clean_up_in_which_a_thread_is_held():
    state = SimpleNamespace(suspender=None, released=False, cleaned=False, cancelled=False)

    def cancel():
        send = ctypes.pythonapi.PyThreadState_SetAsyncExc
        send(ctypes.c_ulong(state.suspender.thread), ctypes.py_object(Interruption))

    def work():
        suspender = Suspender()
        suspender.may_stop = lambda: True
        suspender.cancel_again = lambda: until(lambda: state.cleaned) or cancel()
        try:
            state.suspender = suspender
            while not state.released:
                time.sleep(0)
            state.cleaned = True
            until(lambda: False)
        except Interruption:
            state.cancelled = True

    thread = threading.Thread(target=work)
    thread.start()
    until(lambda: state.suspender)
    hold(state.suspender)

    cancel()
    state.released = True
    state.suspender.release()

    thread.join()
    assert state.cleaned and state.cancelled


def test_a_loop_on_one_line_is_held():
    suspenders, running = [], [True]

    def work():
        suspenders.append(Suspender())
        suspenders[0].may_stop = lambda: True
        return {-each for each in iter(running.__len__, 0)}

    threading.Thread(target=work).start()
    until(lambda: suspenders)
    try:
        for _ in range(3):
            hold(suspenders[0])
            suspenders[0].release()
            until(lambda: not suspenders[0].stopped)
    finally:
        running.clear()
        suspenders[0].release()


def test_a_debuggers_tracer_stays():
    def tracer(*event):
        return None

    with counting(lambda: False, tracer) as state:
        state.suspender.apply()
        goal = state.count + 1000
        until(lambda: state.count > goal)

    assert state.tracer is tracer


def test_an_audit_hook_that_gives_up_the_gil_harms_no_thread():
    slow_events = {"sys.settrace"}
    sys.addaudithook(lambda event, _: event in slow_events and time.sleep(0.002))
    try:
        with counting() as first, counting() as second:
            for _ in range(20):
                until(
                    lambda: (
                        sum(each.suspender.apply() or each.suspender.stopped for each in (first, second)) == 2
                    )
                )
                first.suspender.release()
                second.suspender.release()
                until(lambda: not (first.suspender.stopped or second.suspender.stopped))
    finally:
        slow_events.clear()

    assert (first.error, second.error) == (None, None)
