"""Under %autoreload, each cell runs the code that it would have run top to bottom."""

import itertools
import os
import time

import pytest

TRAINER = """
from probe import gate
def step(log): return {}
def train(name):
    first = step([])
    gate(name)
    return first, step([])
"""
_later = itertools.count(10, 10)


def edit(kernel, module, source):
    file = kernel.folder / f"{module}.py"
    file.write_text(source)
    os.utime(file, (when := time.time() + next(_later), when))


@pytest.fixture(scope="module")
def _reloading_kernel(kernels):
    with kernels.lend(fresh=True) as kernel:
        edit(kernel, "trainer", TRAINER.format(1))
        edit(kernel, "plots", "def title(): return 'old'")
        kernel.run("%load_ext autoreload\n%autoreload 2\nimport trainer, plots")
        yield kernel


@pytest.fixture
def kernel(_reloading_kernel):
    """A task is in the middle of `train`, and the module has just been edited."""
    kernel = _reloading_kernel
    edit(kernel, "trainer", TRAINER.format(1))
    kernel.run("%%gputask first\nold = trainer.train('gate')")
    kernel.until_reached()
    edit(kernel, "trainer", TRAINER.format("log.append(2) or 2"))
    yield kernel
    kernel.gates.open_all()
    kernel.submit("%gpuwait")
    kernel.gates.forget()


def test_a_running_task_keeps_its_code_and_other_cells_do_not_wait(kernel):
    edit(kernel, "plots", "def title(): return 'new'")

    assert kernel.run("plots.title()").result == "'new'"
    assert kernel.run("%%gputask --wait\nplots.title()").result == "'new'"
    kernel.gates.open()
    assert kernel.run("old, trainer.step([])").result == "((1, 1), 2)"


def test_a_plain_cell_that_uses_the_module_waits_and_gets_the_new_code(kernel):
    cell = kernel.send("trainer.step([])")

    kernel.until(lambda: "`trainer` as it was before your edit" in cell.text, "the reason")
    kernel.gates.open()

    assert (kernel.wait(cell).result, kernel.run("old").result) == ("2", "(1, 1)")


def test_later_tasks_wait_and_then_overlap_and_keep_their_code_in_turn(kernel):
    for name in "ab":
        kernel.run(f"%%gputask {name}\n{name} = trainer.train({name!r})")
    kernel.gates.open()
    kernel.until_reached("a")
    kernel.until_reached("b")

    edit(kernel, "trainer", TRAINER.format(3))
    kernel.run("%%gputask --map i=range(2) --collect c\nc = trainer.step([])")
    kernel.gates.open_all()

    assert kernel.run("old, a, b, c").result == "((1, 1), (2, 2), (2, 2), [3, 3])"


def test_a_change_that_only_the_new_code_makes_is_waited_for(kernel):
    kernel.run("log = []")
    kernel.run("%%gputask\ntrainer.step(log);")
    assert kernel.run("len([plots])").result == "1"
    cell = kernel.send("log")

    kernel.until(lambda: cell.displays, "the notice of waiting")
    kernel.gates.open()

    assert kernel.wait(cell).result == "[2]"


def test_a_module_that_imports_what_is_new_in_it_is_reloaded_with_it(kernel):
    kernel.look("(m := __import__('sys').modules).update(plots=m.pop('plots'))")  # IPython goes in this order
    edit(kernel, "trainer", TRAINER.format(2) + "NAME = 'both'")
    edit(kernel, "plots", "from trainer import NAME\ndef title(): return NAME")
    kernel.run("%%gputask\ntitle = plots.title()")

    kernel.gates.open()

    assert kernel.run("title, old").result == "('both', (1, 1))"
