"""Cells that fight over the GIL take turns, and nothing else about them changes."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="turns are taken only on Linux")

SETUP = """
    import sys, threading, time, torch

    def fight(name="gate", each=lambda: None):
        '''Launch-bound work, until the gate opens.'''
        x = torch.zeros(8)
        while True:
            for _ in range(200):
                x.add_(1)
                each()
            try:
                return gate(name, seconds=0)
            except TimeoutError:
                pass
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


def test_gpuwhy_says_that_they_took_turns_and_what_would_help(kernel):
    kernel.run("%%gputask a\nfight()")
    kernel.run("%%gputask b\nfight()")
    until_in_turns(kernel, "a", "b")
    kernel.gates.open()

    text = kernel.run("%gpuwait\n%gpuwhy a").stdout

    assert "bound by Python" in text and "--backend process" in text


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
        "flags.append(1)\n    while len(flags) < 2 * step + 2: pass",
    ],
    ids=["polling", "blocking", "spinning"],
)
def test_tasks_that_take_turns_still_meet(kernel, meeting):
    kernel.run("barrier, flags = threading.Barrier(2), []")
    for name in "ab":
        kernel.run(
            f"%%gputask {name} --readonly barrier,flags\nfight()\nfor step in range(5):\n    {meeting}"
        )
    until_in_turns(kernel, "a", "b")

    kernel.gates.open()

    assert [kernel.outcome(name) for name in "ab"] == ["done", "done"]


def test_a_held_task_can_be_cancelled_and_leaves_its_with_block(kernel):
    for name in "abc":
        kernel.run(f"lock_{name} = threading.Lock()")
    for name in "abc":
        kernel.run(f"%%gputask {name}\nwhile True:\n    with lock_{name}:\n        fight()")
    until_in_turns(kernel, *"abc")

    kernel.run("%gpucancel a b")

    assert [kernel.outcome(name) for name in "ab"] == ["cancelled", "cancelled"]
    assert kernel.look("lock_a.locked(), lock_b.locked(), lock_c.locked()") == (False, False, True)


def test_stop_reaches_a_plain_cell_that_takes_turns(kernel):
    kernel.run("%%gputask a\nfight()")
    cell = kernel.send("""
        import gpucells
        while "took turns" not in gpucells.task("a").why:
            sum(i for i in range(100_000))
        fight("plain")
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
    kernel.run("%%gputask b\nfight()")
    kernel.run("%%gputask a\nfight('first')\nfor _ in range(20):\n    fight('first'); fork_and_wait()")
    until_in_turns(kernel, "a", "b")

    kernel.gates.open("first")

    assert kernel.outcome("a") == "done"


def test_seeded_draws_are_the_same_in_turns(kernel):
    kernel.run("""
        def noisy(seed, name):
            torch.manual_seed(seed)
            drawn = []
            fight(name, lambda: drawn.append(torch.rand(1).item()))
            return drawn
    """)
    kernel.run("%%gputask a\nfirst = noisy(1, 'gate')")
    kernel.run("%%gputask b\nsecond = noisy(2, 'gate')")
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
    kernel.run("%%gputask a\nfight('first')\nfirst = compiled(2)")
    kernel.run("%%gputask b\nfight('first')\nsecond = compiled(3)")
    kernel.run("%%gputask c\nfight()")
    until_in_turns(kernel, *"abc")

    kernel.gates.open("first")

    assert kernel.run("first.tolist(), second.tolist()").result == str(
        ([0.0, 2.0, 6.0, 12.0], [0.0, 3.0, 9.0, 18.0])
    )
