"""An error in gpucells' own work leaves nobody waiting, and ends no limit."""

import pytest

BREAK = """
from unittest import mock
from gpucells.jupyter import extension
session = extension.session
def break_(target, error=ValueError("injected")):
    patch = mock.patch(target, side_effect=error)
    patch.start()
    session.patches.on_undo(patch.stop)
    return patch
"""
NO_THREAD = """patch = break_("threading.Thread.start", RuntimeError("can't start new thread"))"""


def quietly(kernel, source):
    """Not as a cell, which would wait for the tasks."""
    kernel.look(f"exec({source!r}, globals())")


def inject(kernel, target):
    quietly(kernel, BREAK + f"patch = break_('gpucells.{target}')")


def until_injected(kernel):
    kernel.until(lambda: kernel.look("getattr(patch.target, patch.attribute).called"), "the fault")


@pytest.mark.parametrize("options", ["", "--map i=range(2) --collect x"])
@pytest.mark.parametrize(
    "target", ["core.dependencies.Dependencies.commit", "core.waits.TaskWaiter.variables"]
)
def test_an_error_in_commit_fails_the_task_and_wakes_its_waiters(kernel, target, options):
    kernel.run("x = 'old'")
    maker = kernel.run(f"%%gputask maker {options}\ngate()\nx = 1")
    kernel.run("%%gputask reader\ny = x")
    inject(kernel, target)
    plain = kernel.send("x")

    kernel.gates.open()

    assert "injected" in kernel.wait(plain).error
    assert "injected" in kernel.until_failed(maker)
    assert (kernel.outcome("maker"), kernel.outcome("reader")) == ("failed", "skipped")


@pytest.mark.parametrize(
    "target",
    [
        "core.lineage.Lineage.connect",
        "core.lineage.Lineage.record",
        "core.dependencies.Dependencies.sweep",
        "core.reasons.queued_for",
        "jupyter.status_lines.StatusLines._update",
    ],
)
def test_an_error_in_what_is_only_shown_changes_no_result(kernel, target):
    inject(kernel, target)
    kernel.run("%%gputask a --gpus 1\ngate()\nx = 1")
    kernel.run("%%gputask b --gpus 1\ny = 2")

    kernel.gates.open()

    assert (kernel.outcome("a"), kernel.outcome("b"), kernel.look("x, y")) == ("done", "done", (1, 2))


def test_an_error_while_submitting_fails_that_task(kernel):
    inject(kernel, "core.lifecycle._admission")

    cell = kernel.run("%%gputask job\nx = 1")

    assert "injected" in kernel.until_failed(cell)
    assert "injected" in kernel.fail("%gpuwait").error


def test_cancelling_ends_a_queued_task_whose_error_cannot_be_shown(kernel):
    kernel.run("%%gputask a\ngate()")
    kernel.run("%%gputask b --after a\npass")
    inject(kernel, "jupyter.output.task_output.TaskOutput.show_error")

    kernel.run("%gpucancel b")

    assert kernel.outcome("b") == "cancelled"


def test_a_timeout_outlasts_errors_in_the_monitor(kernel):
    inject(kernel, "core.monitor.Monitor._look")

    cell = kernel.run("%%gputask job --timeout 300ms\ngate()")

    assert "TaskTimeout" in kernel.until_failed(cell)
    until_injected(kernel)


def test_a_task_whose_limits_cannot_be_checked_is_stopped(kernel):
    inject(kernel, "core.monitor._timed_out")

    cell = kernel.run("%%gputask job --timeout 1h\ngate()")

    assert "limits" in kernel.until_failed(cell)


def test_taking_turns_starts_again_after_an_error(kernel):
    inject(kernel, "gil.turns.look")
    for _ in range(2):
        kernel.run("%%gputask --map i=range(2) --collect y\nmeet()\ny = i")
        assert kernel.run("y").result == "[0, 1]"

        kernel.until(lambda: not kernel.look("session.runtime.turns._watching"), "its thread to end")


def test_no_cell_stays_held_after_an_error_in_taking_turns(kernel):
    quietly(
        kernel,
        BREAK + "for name, fake in [('look', lambda threads, _: (dict.fromkeys(threads, 1), 1e9)),"
        "                   ('find_contenders', lambda threads: (threads, 0))]:\n"
        "    break_('gpucells.gil.turns.' + name, fake)\n"
        "patch = break_('gpucells.gil.turns.TurnTaking._judge')",
    )
    kernel.run("%%gputask --map i=range(2) --collect y\ngate()\nmeet()\ny = i")
    until_injected(kernel)

    kernel.gates.open()

    assert kernel.run("y").result == "[0, 1]"


class TestWithoutThreads:
    def test_a_task_fails_and_says_why_and_later_ones_work(self, kernel):
        quietly(kernel, BREAK + NO_THREAD)

        cell = kernel.run("%%gputask job --timeout 1h\nx = 1")

        assert "no new thread" in kernel.until_failed(cell)
        assert "no new thread" in kernel.fail("x").error
        quietly(kernel, "patch.stop()")
        assert "TaskTimeout" in kernel.fail("%%gputask --timeout 100ms --wait\ngate()").error

    def test_a_map_fails(self, kernel):
        kernel.run("%%gputask job --map i=[0,*iter(gate,None),1]\nmeet()")
        kernel.until_reached()
        quietly(kernel, BREAK + NO_THREAD)

        kernel.gates.open()

        assert "no new thread" in kernel.fail("%gpuwait").error

    def test_a_long_queue_ends(self, kernel):
        kernel.run("%%gputask first\ngate()")
        kernel.run(
            "for n in range(300): get_ipython().run_cell_magic('gputask', '--after first --gpus 1', 'pass')"
        )
        inject(kernel, "execute.thread_pool.ThreadPool.run")

        kernel.gates.open()

        assert kernel.fail("%gpuwait").error.count("injected") == 300

    def test_stop_still_cancels(self, kernel):
        kernel.run("%%gputask job\ngate()")
        kernel.until_reached()
        quietly(kernel, BREAK + NO_THREAD)
        cell = kernel.send("%%gputask waiting --after job --wait\npass")
        kernel.until(lambda: cell.displays, "the status line")

        kernel.interrupt()

        assert "cancelled" in kernel.wait(cell).error
