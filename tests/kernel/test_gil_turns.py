"""Cells that fight over the GIL take turns, and nothing else about them changes."""

import os
import sys

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="turns need Linux and two cores"
)

SETUP = """
    import os, sys, threading, time, torch

    CORES = tuple(sorted(os.sched_getaffinity(0)))

    def fight(core, name="gate", each=lambda: None):
        '''Launch-bound work, until the gate opens.

        A busy machine may put two threads on one core, where they need not fight.
        '''
        x = torch.zeros(8)
        os.sched_setaffinity(0, {CORES[core % len(CORES)]})
        try:
            while True:
                for _ in range(200):
                    x.add_(1)
                    each()
                try:
                    return gate(name, seconds=0)
                except TimeoutError:
                    pass
        finally:
            os.sched_setaffinity(0, CORES)
"""


@pytest.fixture
def kernel(kernel):
    kernel.run(SETUP)
    return kernel


def why(kernel, name):
    return kernel.look(f"__import__('gpucells').task({name!r}).why")


def until_in_turns(kernel, *names):
    for name in names:
        kernel.until(lambda name=name: "took turns" in why(kernel, name), f"{name} to take turns")


def until_gpuwhy_says(kernel, name, words):
    said = [""]
    kernel.until(lambda: said.append(kernel.run(f"%gpuwhy {name}").stdout) or words in said[-1], repr(words))
    return said[-1]


def test_gpuwhy_says_that_they_took_turns_and_what_would_help(kernel):
    kernel.run("%%gputask a\nfight(0)")
    kernel.run("%%gputask b\nfight(1)")

    text = until_gpuwhy_says(kernel, "a", "took turns")

    assert "bound by Python" in text and "--backend process" in text
    assert "On free-threaded Python they would run in parallel" in text


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs scheduler statistics")
def test_gpuwhy_says_when_tasks_are_left_with_one_core(kernel):
    kernel.run("import hashlib\ndef without_the_gil(): hashlib.pbkdf2_hmac('sha256', b'', b'', 10_000)")
    kernel.run("%%gputask a\nfight(0, each=without_the_gil)")
    kernel.run("%%gputask b\nfight(0, each=without_the_gil)")

    assert "max_parallel" in until_gpuwhy_says(kernel, "a", "got less than one")


def test_a_task_alone_or_beside_a_sleeper_takes_no_turns(kernel):
    kernel.run("%%gputask sleeper\nstuck()")
    kernel.until_reached()

    kernel.run("%%gputask --wait alone\nx = torch.zeros(8)\nfor _ in range(200_000):\n    x.add_(1)")

    assert "took turns" not in why(kernel, "alone")


@pytest.mark.parametrize(
    "meeting",
    [
        "meet()",
        "barrier.wait(30)",
        "flags.release()\n    while flags._value < 2 * step + 2: pass",
    ],
    ids=["polling", "blocking", "spinning"],
)
def test_tasks_that_take_turns_still_meet(kernel, meeting):
    kernel.run("barrier, flags = threading.Barrier(2), threading.Semaphore(0)")
    for core, name in enumerate("ab"):
        kernel.run(
            f"%%gputask {name} --readonly barrier,flags\nfight({core})\nfor step in range(5):\n    {meeting}"
        )
    until_in_turns(kernel, "a", "b")

    kernel.gates.open()

    assert [kernel.outcome(name) for name in "ab"] == ["done", "done"]


def test_a_held_task_can_be_cancelled_and_leaves_its_with_block(kernel):
    for name in "abc":
        kernel.run(f"lock_{name} = threading.Lock()")
    for core, name in enumerate("abc"):
        kernel.run(f"%%gputask {name}\nwhile True:\n    with lock_{name}:\n        fight({core})")
    until_in_turns(kernel, *"abc")

    kernel.run("%gpucancel a b")

    assert [kernel.outcome(name) for name in "ab"] == ["cancelled", "cancelled"]
    assert kernel.look("lock_a.locked(), lock_b.locked(), lock_c.locked()") == (False, False, True)
    kernel.run("%gpucancel c")


def test_stop_reaches_a_plain_cell_that_takes_turns(kernel):
    kernel.run("%%gputask a\nfight(0)")
    cell = kernel.send("""
        import gpucells
        os.sched_setaffinity(0, {CORES[1]})
        while "took turns" not in gpucells.task("a").why:
            sum(i for i in range(100_000))
        fight(1, "plain")
    """)
    kernel.until_reached("plain")

    kernel.interrupt()

    assert "KeyboardInterrupt" in kernel.wait(cell).error
    assert kernel.state("a") == "running"
    assert kernel.look("sys.gettrace()") is None


def test_a_fork_is_never_held(kernel):
    kernel.run("""
        import os
        def fork_and_wait():
            if not (child := os.fork()):
                sum(i for i in range(1000))
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """)
    kernel.run("%%gputask b\nfight(0)")
    kernel.run("%%gputask a\nfight(1, 'first')\nfor _ in range(20):\n    fight(1, 'first'); fork_and_wait()")
    until_in_turns(kernel, "a", "b")

    kernel.gates.open("first")

    assert kernel.outcome("a") == "done"


def test_seeded_draws_are_the_same_in_turns(kernel):
    kernel.run("""
        def noisy(seed, core):
            torch.manual_seed(seed)
            drawn = []
            fight(core, each=lambda: drawn.append(torch.rand(1).item()))
            return drawn
    """)
    kernel.run("%%gputask a\nfirst = noisy(1, core=0)")
    kernel.run("%%gputask b\nsecond = noisy(2, core=1)")
    until_in_turns(kernel, "a", "b")
    kernel.gates.open()

    kernel.run("""
        for seed, drawn in (1, first), (2, second):
            generator = torch.Generator().manual_seed(seed)
            assert drawn == [torch.rand(1, generator=generator).item() for _ in drawn]
    """)


def test_the_switch_interval_is_lower_only_while_tasks_run(kernel):
    before = kernel.look("sys.getswitchinterval()")
    kernel.run("%%gputask a\ngate()")
    kernel.until_reached()
    assert kernel.look("sys.getswitchinterval()") < before

    kernel.gates.open()

    assert kernel.outcome("a") == "done"
    assert kernel.look("sys.getswitchinterval()") == before


def test_a_switch_interval_that_the_user_sets_stays(fresh_kernel):
    fresh_kernel.run("%%gputask --wait\nimport sys; sys.setswitchinterval(0.02)")

    assert fresh_kernel.run("sys.getswitchinterval()").result == "0.02"


@pytest.mark.slow
def test_compiling_in_turns_gives_the_plain_result(kernel):
    kernel.run("""
        def compiled(scale):
            x = torch.arange(4.0)
            return torch.compile(lambda x: (x * scale).cumsum(0), backend="aot_eager", fullgraph=True)(x)
    """)
    kernel.run("%%gputask a\nfight(0, 'first')\nfirst = compiled(2)")
    kernel.run("%%gputask b\nfight(1, 'first')\nsecond = compiled(3)")
    kernel.run("%%gputask c\nfight(2)")
    until_in_turns(kernel, *"abc")

    kernel.gates.open("first")

    assert kernel.run("first.tolist(), second.tolist()").result == str(
        ([0.0, 2.0, 6.0, 12.0], [0.0, 3.0, 9.0, 18.0])
    )
