"""Holding a thread. Python 3.11 and later releases differ, so run this on each: it needs no torch."""

import contextlib
import ctypes
import sys
import threading
import time
from types import SimpleNamespace

from gpucells.gil.suspend import Brake, brakes_work
from gpucells.model.errors import Interruption


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@contextlib.contextmanager
def counting(may_stop=lambda: True, tracer=None):
    state = SimpleNamespace(count=0, brake=None, over=False, error=None)

    def count():
        sys.settrace(tracer)
        brake = Brake()
        brake.may_stop, state.brake = may_stop, brake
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
        state.brake.release()
        thread.join()


def hold(brake):
    until(lambda: brake.apply() or brake.stopped)


def test_brakes_work_on_this_python():
    assert brakes_work()


def test_only_the_braked_thread_stops_and_it_goes_on_when_released():
    with counting() as held, counting() as free:
        for _ in range(5):
            hold(held.brake)
            stopped_at, goal = held.count, free.count + 100_000
            until(lambda goal=goal: free.count > goal)
            assert held.count == stopped_at

            held.brake.release()

            until(lambda stopped_at=stopped_at: held.count > stopped_at)


def test_it_goes_on_where_it_may_not_stop():
    asked = []
    with counting(lambda: asked.append(True)) as state:
        until(lambda: state.brake.apply() or asked)
        goal = state.count + 100_000

        until(lambda: state.count > goal)


def test_a_cancellation_does_not_skip_the_clean_up_in_which_a_thread_is_held():
    state = SimpleNamespace(brake=None, released=False, cleaned=False, cancelled=False)

    def cancel():
        send = ctypes.pythonapi.PyThreadState_SetAsyncExc
        send(ctypes.c_ulong(state.brake.thread), ctypes.py_object(Interruption))

    def work():
        brake = Brake()
        brake.may_stop = lambda: True
        brake.cancel_again = lambda: until(lambda: state.cleaned) or cancel()
        try:
            state.brake = brake
            while not state.released:
                time.sleep(0)
            state.cleaned = True
            until(lambda: False)
        except Interruption:
            state.cancelled = True

    thread = threading.Thread(target=work)
    thread.start()
    until(lambda: state.brake)
    hold(state.brake)

    cancel()
    state.released = True
    state.brake.release()

    thread.join()
    assert state.cleaned and state.cancelled


def test_a_loop_on_one_line_is_held():
    brakes, running = [], [True]

    def work():
        brakes.append(Brake())
        brakes[0].may_stop = lambda: True
        return {-each for each in iter(running.__len__, 0)}

    threading.Thread(target=work).start()
    until(lambda: brakes)
    try:
        for _ in range(3):
            hold(brakes[0])
            brakes[0].release()
            until(lambda: not brakes[0].stopped)
    finally:
        running.clear()
        brakes[0].release()


def test_a_debuggers_tracer_stays():
    def tracer(*event):
        return None

    with counting(lambda: False, tracer) as state:
        state.brake.apply()
        goal = state.count + 1000
        until(lambda: state.count > goal)

    assert state.tracer is tracer


def test_an_audit_hook_that_gives_up_the_gil_harms_no_thread():
    slow_events = {"sys.settrace"}
    sys.addaudithook(lambda event, _: event in slow_events and time.sleep(0.002))
    try:
        with counting() as first, counting() as second:
            for _ in range(20):
                until(lambda: sum(each.brake.apply() or each.brake.stopped for each in (first, second)) == 2)
                first.brake.release()
                second.brake.release()
                until(lambda: not (first.brake.stopped or second.brake.stopped))
    finally:
        slow_events.clear()

    assert (first.error, second.error) == (None, None)
