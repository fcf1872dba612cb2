"""OpenMP's helpers spin only while one cell runs. That goes by their number, so these tests count them."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP is torch's only on Linux")
HELPERS = 4


@pytest.fixture
def kernel(fresh_kernel):
    fresh_kernel.run(f"""
        import os, threading, time, torch
        torch.set_num_threads({1 + HELPERS})

        def unnamed():
            known = [each.native_id for each in threading.enumerate()]
            return set(map(int, os.listdir("/proc/self/task"))).difference(known)

        def compute():
            return torch.linspace(0, 1, 1_000_003).exp().sum().item()
    """)
    fresh_kernel.run("%%gputask --wait\npass")
    fresh_kernel.run("before = unnamed()")
    return fresh_kernel


def until_helpers(kernel, count):
    kernel.until(lambda: kernel.look("len(unnamed() - before)") == count, f"{count} helpers")


def test_only_the_thread_that_runs_has_a_team_and_sums_are_the_same(kernel):
    kernel.run("plain = compute()")
    until_helpers(kernel, HELPERS)

    kernel.run("%%gputask\nin_task = compute()\nstuck()")
    kernel.until_reached()
    until_helpers(kernel, HELPERS)
    kernel.run("beside = compute()")
    until_helpers(kernel, HELPERS)

    kernel.gates.open()
    until_helpers(kernel, 0)
    assert kernel.run("plain == in_task == beside == compute()").result == "True"


def test_a_task_that_waits_for_another_gives_up_its_team(kernel):
    kernel.run("%%gputask\nstuck()\nfirst = 1")
    kernel.run("%%gputask\nsecond = compute()\ngate('computed')\nsecond += first")
    kernel.until_reached("computed")
    until_helpers(kernel, HELPERS)

    kernel.gates.open("computed")

    until_helpers(kernel, 0)


@pytest.mark.slow
def test_a_worker_stops_spinning_only_while_another_runs(kernel):
    kernel.run("""
        def until(condition):
            deadline = time.monotonic() + 30
            while not condition():
                assert time.monotonic() < deadline
                time.sleep(0.01)
    """)
    kernel.run("""
        %%gputask watcher --backend process
        compute()
        alone = unnamed()
        gate("alone")
        until(lambda: unnamed() - alone)
        gate("in company")
        until(lambda: not unnamed() - alone)
    """)
    kernel.until_reached("alone")
    kernel.run("%%gputask --backend process\ngate('other')")
    kernel.gates.open("alone")

    kernel.until_reached("in company")
    kernel.gates.open("in company")
    kernel.gates.open("other")

    assert kernel.outcome("watcher") == "done"
