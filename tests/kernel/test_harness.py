"""The harness itself, so that other tests can trust what it reports."""

import pytest


@pytest.fixture
def plain(kernels):
    with kernels.lend(plain=True) as kernel:
        yield kernel


def test_updates_and_clears_are_applied(plain):
    first = plain.run("""
        from IPython.display import clear_output
        print("gone")
        clear_output(wait=True)
        kept, emptied = display(1, display_id=True), display(2, display_id=True)
        clear_output(wait=True)
    """)
    plain.run("kept.update(3); emptied.update({}, raw=True)")

    assert (first.stdout, first.texts) == ("", ["3"])


def test_an_output_widget_catches_its_part(plain):
    cell = plain.run("""
        import ipywidgets
        with ipywidgets.Output():
            print("inside")
        print("outside")
    """)

    assert (cell.in_widget.stdout, cell.stdout) == ("inside\n", "outside\n")


@pytest.mark.parametrize("probe", ["gate", "stuck"])
def test_a_gate_holds_a_cell_until_it_is_opened(plain, probe):
    cell = plain.send(f"{probe}(); 1 + 1")
    plain.until_reached()
    assert not cell.answered

    plain.gates.open()

    assert plain.wait(cell).result == "2"


def test_interrupt_stops_a_cell(plain):
    cell = plain.send("gate()")
    plain.until_reached()

    plain.interrupt()

    assert "KeyboardInterrupt" in plain.wait(cell).error


def test_a_prompt_is_answered(plain):
    cell = plain.send("input()")

    plain.answer("typed")

    assert plain.wait(cell).result == "'typed'"


def test_a_kernel_is_emptied_and_reused(kernels):
    with kernels.lend(plain=True) as first:
        first.run("leftover = 1")
    with kernels.lend(plain=True) as second:
        assert second is first
        assert second.look("'leftover' in globals()") is False
        assert "import gc" in second.complete("import g")


def test_a_reused_kernel_keeps_its_libraries_out_of_collections_but_not_their_thread_locals(kernels):
    with kernels.lend(plain=True) as kernel:
        kernel.run("import sys, threading, types\nsys.modules['toy'] = toy = types.ModuleType('toy')")
        kernel.run("toy.table, toy.local = [], threading.local()")
    with kernels.lend(plain=True) as kernel:
        kernel.run("import gc, sys, threading\ntoy = sys.modules.pop('toy')")
        assert not kernel.look("any(each is toy.table for each in gc.get_objects())")
        assert kernel.look("any(each is toy.local for each in gc.get_referrers(threading.local))")


def test_a_task_that_lags_is_overtaken_by_all_that_may(kernel):
    cells = [
        "from time import monotonic",
        "%%gputask\nmeet()\nlag(60)\nfirst = monotonic()",
        "%%gputask\nsum(range(5_000_000))\nsecond = monotonic()",
        "meet()\nsum(range(5_000_000))\nthird = monotonic()",
        "max(second, third) < first",
    ]

    assert kernel.wait([kernel.send(cell) for cell in cells][-1], 50).result == "True"


def test_a_kernel_is_reused_after_failures_that_the_test_left_unseen(kernels):
    with kernels.lend() as first:
        for name in "ab":
            first.run(f"%%gputask {name}\n{name} = 1 / 0")
            assert first.outcome(name) == "failed"
    with kernels.lend() as second:
        assert second is first


def test_a_kernel_left_busy_is_replaced(kernels):
    with kernels.lend(plain=True) as first:
        first.send("stuck()")
    with kernels.lend(plain=True) as second:
        assert second is not first
