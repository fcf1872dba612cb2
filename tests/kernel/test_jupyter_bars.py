"""Progress bars stay in their own cells. cases/bars.txt compares tqdm's text with a plain run's."""

import pytest
from harness.cases import run_all, visible
from harness.tasks import start

RICH = """
from rich.console import Console
from rich.live import Live
from rich.progress import Progress, TextColumn, track
def show(name, console):
    print(name, "begins")
    column = TextColumn("{task.description} {task.completed}")
    # A frame that a thread draws can catch one of a plain cell's prints.
    with Progress(column, console=console, auto_refresh=False) as progress:
        bar = progress.add_task(name, total=2)
        for step in range(2):
            meet(f"before {step}", parties=3)
            print(name, "prints", step)
            progress.update(bar, advance=1, refresh=True)
            meet(f"after {step}", parties=3)
    print(name, "ends")
    return progress.live
def frame(live):
    [output] = live.ipy_widget.outputs
    return output["data"]["text/plain"].strip()
"""


@pytest.fixture
def rich_kernel(kernel):
    pytest.importorskip("rich")
    kernel.run("%config GPUCells.assume_safe = ['probe', 'rich']")
    kernel.run(RICH)
    return kernel


@pytest.mark.parametrize("console", ["None", "Console()"])
def test_rich_bars_and_prints_stay_in_their_cells(rich_kernel, kernels, console):
    kernel = rich_kernel
    bodies = [f"{name} = show({name!r}, {console})" for name in ("first", "second", "plain")]
    *cells, _ = run_all(kernel, [*(f"%%gputask\n{body}" for body in bodies[:2]), bodies[2], "%gpuwait"])
    with kernels.lend(plain=True) as plain:
        _, *expected = run_all(plain, [RICH, *bodies])

    assert list(map(visible, cells)) == list(map(visible, expected))
    assert cells[0].texts[:2] == ["Output()", "first prints 0\n"]
    assert kernel.look("frame(first), frame(second)") == ("first 2", "second 2")
    assert cells[2].in_widget.texts == ["plain 2\n"]
    assert kernel.look("type(__import__('sys').stdout).__name__") == "OutStream"


def test_a_console_that_is_made_while_no_cell_runs_knows_that_it_is_in_a_notebook(rich_kernel):
    cell = start(rich_kernel, "it", "gate(); Console().print('shown')")
    rich_kernel.gates.open()

    rich_kernel.until(lambda: "shown" in cell.text, "its output")
    assert (cell.stdout, cell.texts[-1]) == ("", "shown\n")


def test_a_cell_with_no_display_prints_as_usual_and_may_stop_another_cells(rich_kernel):
    kernel = rich_kernel
    cell = start(kernel, "it", "live = Live('shown'); live.start(refresh=True); gate()")
    kernel.until_reached()
    assert kernel.run("print('plain')").stdout == "plain\n"
    kernel.gates.open()

    kernel.run("live.stop()")
    kernel.run("%gpuwait")
    assert cell.texts == ["Output()"]
    assert kernel.look("frame(live), type(__import__('sys').stdout).__name__") == ("shown", "OutStream")


def test_each_item_of_a_map_has_its_own_rich_bar(rich_kernel):
    body = "print(n)\nfor _ in track(range(1), description=str(n)): meet()"
    cell = start(rich_kernel, "--map n=[1,2]", body)
    rich_kernel.run("%gpuwait")

    assert (cell.error, cell.stdout, cell.texts) == ("", "1\n2\n", ["Output()", ""] * 2)  # as rich ends each


def test_notebook_bars_are_one_widget_each(kernel, kernels):
    setup = "from tqdm.auto import tqdm"
    body = "for i in tqdm(range(2), bar_format='{{n}}', desc='{0}'):\n    {1}; tqdm.write('{0}')"
    tasks = [f"%%gputask\n{body.format(name, 'meet(str(i))')}" for name in "ab"]
    _, *cells, _ = run_all(kernel, [setup, *tasks, "%gpuwait"])
    with kernels.lend(plain=True) as plain:
        _, *expected = run_all(plain, [setup, *(body.format(name, "pass") for name in "ab")])

    assert list(map(visible, cells)) == list(map(visible, expected))


def test_the_monitor_redraws_a_stalled_bar_in_its_own_cell(fresh_kernel):
    kernel = fresh_kernel
    kernel.run("from tqdm import tqdm; tqdm.monitor_interval = 0.05")
    first = start(kernel, "first", "tqdm(disable=True);")  # which starts the monitor
    assert kernel.outcome("first") == "done"
    body = "with tqdm(total=9, miniters=5, maxinterval=0.1) as bar:\n    bar.update(2); gate()"
    second = start(kernel, "second", body)
    kernel.until_reached()
    plain = kernel.run("pass")

    kernel.until(lambda: "2/9" in second.stderr, "the bar to be redrawn")
    assert (first.stderr, plain.stderr) == ("", "")


def test_a_task_that_is_cancelled_while_it_draws_leaves_other_bars_working(kernel):
    kernel.run("""
        from tqdm import tqdm
        class Slow(tqdm):
            def display(self, *args, **options):
                if self.n == 1:
                    self.n = 2
                    gate()
    """)
    start(kernel, "it", "with Slow(total=2) as bar:\n    bar.n = 1; bar.refresh()")
    kernel.until_reached()
    kernel.run("%gpucancel it")
    assert kernel.outcome("it") == "cancelled"

    assert "3/3" in kernel.run("for _ in tqdm(range(3)): pass").stderr
