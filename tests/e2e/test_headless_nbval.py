"""`pytest --nbval --gpucells`, run as a user runs it."""

import contextlib
import re
import subprocess
import sys
from dataclasses import dataclass

import nbformat
import psutil
import pytest
from harness.kernel import Kernel
from harness.machines import CPU
from harness.outputs import without_colour
from nbformat.v4 import new_code_cell, new_notebook, new_output

pytestmark = pytest.mark.slow

SETUP = "%load_ext gpucells\nfrom probe import *"
CONCURRENT = ("--nbval", "--gpucells")
NOTE_PID = "import os, pathlib\npathlib.Path('pid').write_text(str(os.getpid()));"


@dataclass
class Report:
    code: int
    text: str

    @property
    def outcomes(self):
        """In the order of cells, such as "PASSED FAILED"."""
        return " ".join(re.findall(r"::Cell \d+ ([A-Z]+)", self.text))

    def failure(self, cell):
        return re.search(rf"^Cell {cell}: .*?^(___|===)", self.text, re.S | re.M)[0]


def cell(source, prints=None, tags=()):
    outputs = [new_output("stream", text=prints)] if prints else []
    return new_code_cell(source, outputs=outputs, execution_count=1, metadata={"tags": list(tags)})


@pytest.fixture
def save(tmp_path):
    def save(*cells, name="saved.ipynb"):
        cells = [cell(each) if isinstance(each, str) else each for each in cells]
        nbformat.write(new_notebook(cells=cells), tmp_path / name)

    return save


@pytest.fixture
def run_pytest(tmp_path):
    (startup := tmp_path / "startup.py").touch()
    environment = CPU.environment(tmp_path) | {"COLUMNS": "200", "PYTHONSTARTUP": str(startup)}

    def run_pytest(*arguments):
        kernel = ["--nbval-current-env"] * any(each.startswith("--nbval") for each in arguments)
        result = subprocess.run(
            [sys.executable, "-m", "pytest", "-v", *kernel, *arguments],
            env=environment,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=150,
        )
        return Report(result.returncode, without_colour(result.stdout))

    return run_pytest


@pytest.fixture
def short_timeout(tmp_path):
    """The first task's imports are made while the kernel starts, where no cell's clock is running."""
    (tmp_path / "startup.py").write_text("import torch, gpucells.jupyter.extension")
    return "--nbval-cell-timeout=5"


def has_gone(pid_file):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    return True


def test_a_notebook_saved_from_a_concurrent_run_compares_equal(save, run_pytest):
    sources = [
        f"{SETUP}\nfrom IPython.display import clear_output\nfrom ipywidgets import Output",
        "%%gputask prints\nprint('a')\nmeet()\na = 1\nprint('b')\na + 1",
        "%%gputask clears\nprint('gone')\nmeet()\nclear_output(wait=True)\nprint('kept')\nb = 2",
        "%%gputask shows\nprint('gone')\nclear_output()\nhandle = display('early', display_id=True)",
        "%%gputask\nimport time\ntime.sleep(1.5)\nc = a + b\nc;",
        "print(c, Out[2])",  # it waits for long enough to say so
        "handle.update('late');",
        "%%gputask\nwith Output():\n    print('in the widget')\nprint('in the cell')",
        "%%gputask --map n=[1,2]\nmeet('items')\nprint(n)",
        "%gpudash",
        "%%gputask fails\n# NBVAL_RAISES_EXCEPTION\nprint('before')\nraise ValueError('boom')",
    ]
    with contextlib.closing(Kernel()) as kernel:
        ran = [kernel.send(source) for source in sources]
        kernel.fail("%gpuwait")
    assert [each.text for each in ran[2:6]] == ["kept\n", "'late'", "", "3 2\n"]
    save(*(new_code_cell(each.source, outputs=each.outputs, execution_count=each.count) for each in ran))

    report = run_pytest(*CONCURRENT)

    assert (report.code, report.outcomes.split()) == (0, ["PASSED"] * len(sources)), report.text


def test_failing_tasks_fail_their_own_cells_with_their_tracebacks(save, run_pytest):
    save(
        SETUP,
        "%%gputask first\nmeet()\nx = {}['missing']",
        "%%gputask second\nmeet()",
        "%%gputask dependent\ny = x",
        "def divide(n):\n    return 1 / n",
        "%%gputask last\nimport time\ntime.sleep(0.5)\ndivide(0)",
    )

    report = run_pytest("--nbval-lax", "--gpucells")

    assert (report.code, report.outcomes) == (1, "PASSED FAILED PASSED FAILED PASSED FAILED"), report.text
    assert "KeyError: 'missing'" in report.failure(1)
    assert re.search("TaskSkipped.*first", report.failure(3))
    assert re.search(r"-> \d+ +return 1 / n.*ZeroDivisionError", report.failure(5), re.S)


# `save` hides its file from inference. It writes once the reader has looked, or has had to wait for it.
STORE = """
import pathlib, threading, gpucells
from IPython import get_ipython

looked = threading.Event()

def reader_waits():
    return any(task.name == "reader" and "writer" in (task.waiting_for or "") for task in gpucells.tasks())

def save(text):
    overlapping = get_ipython().get_parent()["metadata"].get("gpucells")
    while overlapping and not looked.wait(0.01) and not reader_waits():
        pass
    pathlib.Path("stored").write_text(text)

def load():
    text = pathlib.Path("stored").read_text()
    looked.set()
    return text
"""


@pytest.mark.parametrize(
    ("hint", "options", "outcome"),
    [("", ["--nbval"], "PASSED"), ("", CONCURRENT, "FAILED"), ("--after writer", CONCURRENT, "PASSED")],
    ids=["missed in turn", "caught", "mended"],
)
def test_a_wrong_promise(tmp_path, save, run_pytest, hint, options, outcome):
    (tmp_path / "unseen.py").write_text(STORE)
    (tmp_path / "stored").write_text("stale")
    save(
        f"{SETUP}\nimport unseen as store",
        "%%gputask writer\nstore.save('fresh')",
        cell(f"%%gputask reader {hint}\nprint(store.load())", prints="fresh\n"),
    )

    report = run_pytest(*options)

    assert report.outcomes == f"PASSED PASSED {outcome}", report.text
    assert outcome == "PASSED" or re.search("outputs differ.*stale", report.failure(2), re.S)


def test_markers_sanitising_and_selection_are_those_of_nbval(tmp_path, save, run_pytest):
    (tmp_path / "sanitise.cfg").write_text("[times]\nregex: \\d+ ms\nreplace: TIME\n")
    (tmp_path / "conftest.py").write_text(
        "import pytest\n"
        "def pytest_itemcollected(item):\n"
        "    item.add_marker(pytest.mark.skipif(item.name == 'Cell 3', reason='needs a GPU'))"
    )
    save(
        f"{SETUP}\nran = []",
        "%%gputask\n# NBVAL_SKIP\nran.append('comment')",
        cell("%%gputask\nran.append('tag')", tags=["nbval-skip"]),
        "ran.append('marked')",
        "ran.append('deselected')",
        "ran.append('not matched')",
        cell("%%gputask\nprint('new')", prints="old\n", tags=["nbval-ignore-output"]),
        cell("%%gputask\nprint('took 12 ms')", prints="took 345 ms\n"),
        cell("%%gputask\n1 / 0", tags=["raises-exception", "nbval-ignore-output"]),
        cell("print(ran, get_ipython().history_manager.enabled)", prints="[] False\n"),
        cell("%%gputask\nprint('new')", prints="old\n"),
    )

    report = run_pytest(
        *CONCURRENT, "--nbval-sanitize-with=sanitise.cfg", "--deselect=saved.ipynb::Cell 4", "-k", "not 5"
    )

    assert report.outcomes == "PASSED SKIPPED SKIPPED SKIPPED PASSED PASSED PASSED PASSED FAILED", report.text


def test_lax_compares_only_marked_cells_and_x_waits_for_nothing_more(tmp_path, save, run_pytest):
    save(
        f"{SETUP}\n{NOTE_PID}",
        cell("%%gputask\nprint('new')", prints="old\n"),
        cell("%%gputask\n# NBVAL_CHECK_OUTPUT\nmeet()\nprint('new')", prints="old\n"),
        "%%gputask\nmeet()\nstuck()",
        "%gpuwait",
    )

    report = run_pytest("--nbval-lax", "--gpucells", "-x")

    assert report.outcomes == "PASSED PASSED FAILED", report.text
    assert has_gone(tmp_path / "pid")


def test_a_hung_task_takes_the_blame_and_leaves_no_kernel(tmp_path, save, run_pytest, short_timeout):
    save(
        f"{SETUP}\n{NOTE_PID}",
        "%%gputask hung\nstuck()\nx = 1",
        "%%gputask fine\ny = 1",
        "print(x)",
        name="1_task.ipynb",
    )
    save("import time", "time.sleep(100)", "time.sleep(100)", name="2_plain.ipynb")

    report = run_pytest(*CONCURRENT, short_timeout)

    assert report.outcomes == "PASSED FAILED PASSED XFAIL PASSED FAILED XFAIL", report.text
    assert "Timeout of 5 seconds exceeded waiting for task 'hung'" in report.failure(1)
    assert re.search("exceeded executing cell.*KeyboardInterrupt", report.text, re.S)
    assert has_gone(tmp_path / "pid")


def test_waiting_for_earlier_cells_does_not_count_against_the_timeout(save, run_pytest, short_timeout):
    save(
        f"{SETUP}\nimport time\nn = 0",
        *["%%gputask\nn += 1\ntime.sleep(1.5)"] * 5,
        cell("print(n)", prints="5\n"),
    )

    report = run_pytest(*CONCURRENT, short_timeout)

    assert report.code == 0, report.text


def test_a_task_that_kills_the_kernel_fails_without_a_timeout(save, run_pytest):
    save(f"{SETUP}\nimport os", "%%gputask\nmeet()\nos._exit(1)", "meet()\ngate()", "1;")

    report = run_pytest(*CONCURRENT)

    assert report.outcomes == "PASSED FAILED XFAIL XFAIL", report.text
    assert "The kernel died. These were under way: Cell 1, Cell 2" in report.failure(1)


def test_xdist_runs_each_notebook_once(tmp_path, save, run_pytest):
    for name in "ab":
        meeting = f"%%gputask\nmeet({name!r})"
        save(SETUP, meeting, meeting, f"with open({name!r}, 'a') as f: f.write('.')", name=f"{name}.ipynb")

    report = run_pytest("--nbval-lax", "--gpucells", "-n", "2", "--dist", "loadscope")

    assert "8 passed" in report.text, report.text
    assert [(tmp_path / name).read_text() for name in "ab"] == [".", "."]


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--gpucells"], "Add --nbval or --nbval-lax"),
        ([*CONCURRENT, "-p", "no:nbval"], "pip install nbval"),
    ],
)
def test_the_flag_without_nbval_is_a_usage_error(run_pytest, arguments, advice):
    report = run_pytest(*arguments)

    assert report.code == pytest.ExitCode.USAGE_ERROR
    assert advice in report.text and len(report.text.strip().splitlines()) == 1


def test_other_suites_import_nothing_heavy(tmp_path, run_pytest):
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_imports():\n"
        "    assert 'gpucells.headless.pytest_plugin' in sys.modules\n"
        "    assert not {'nbval', 'IPython', 'torch', 'zmq'} & sys.modules.keys()"
    )

    report = run_pytest("-p", "no:nbval")

    assert report.code == 0, report.text
