"""Nothing relies on the GIL. `make test-threaded` runs these without it."""

import os
import subprocess
import sys

import nbformat
import pytest
from harness.kernel import Kernel

from gpucells.model.free_threading import FREE_THREADED

free_threaded = pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")

# ---- Memory. Python leaves the last release of an object to the thread that made it.

HELD = """
    import weakref, torch

    def watched():
        tensor = torch.ones(4)
        weakref.finalize(tensor, freed.append, True)
        return tensor

    freed = []
"""


def test_deleting_what_a_task_made_frees_it(kernel):
    kernel.run(HELD)
    kernel.run("%%gputask --wait\nx = watched()")

    kernel.run("del x")

    kernel.until(lambda: kernel.look("freed"), "it to be freed", seconds=10)


@pytest.mark.parametrize("meanwhile", ["pass", "%%gputask --wait\ngate('later')"])
def test_what_only_a_task_held_is_freed_at_its_end_without_another_cell(kernel, meanwhile):
    sign = kernel.folder / "freed"
    kernel.run("import os, weakref, torch\nx = torch.ones(4)")
    kernel.run(f"weakref.finalize(x, os.mkdir, {str(sign)!r});")
    kernel.run("%%gputask\ngate(); total = x.sum()")
    kernel.until_reached()
    kernel.run("del x")
    kernel.send(meanwhile)
    kernel.until(lambda: meanwhile == "pass" or kernel.gates.reached("later"), "the notebook to block")
    assert not sign.exists()

    kernel.gates.open()

    kernel.until(sign.exists, "it to be freed", seconds=10)
    sign.rmdir()


# ---- State of the process


def test_blocks_that_catch_warnings_may_end_in_any_order(kernel):
    kernel.run("import threading, warnings\nbefore = warnings.showwarning")
    kernel.run("mine = warnings.showwarning = lambda *_: None")
    for name, record in (("a", True), ("b", False)):
        block = f"with warnings.catch_warnings(record={record}): gate({name!r})"
        kernel.run(f"def {name}():\n    {block}\nthread_{name} = threading.Thread(target={name})")
        kernel.run(f"thread_{name}.start()")
        kernel.until_reached(name)

    for name in "ab":
        kernel.gates.open(name)
        kernel.run(f"thread_{name}.join()")

    kernel.run("after, warnings.showwarning = warnings.showwarning, before\nassert after is mine")


# ---- Under stress

TRAINING = """
    import copy, gpucells, numpy, pandas, torch

    torch.manual_seed(0)
    X, table = torch.randn(64, 8), pandas.DataFrame({"a": numpy.arange(500.0)}, map(str, range(500)))
    first = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    models = [copy.deepcopy(first) for _ in range(3)]
    m0, m1, m2 = copy.deepcopy(models)

    def train(model, seed):
        torch.manual_seed(seed)
        for step in range(500):
            loss = model(X[step % 8 :: 8]).square().mean() + table.loc[str(step % 500), "a"]
            loss.backward()
            for weight in model.parameters():
                weight.data = weight.data - 0.01 * weight.grad
            model.zero_grad()
            if not step % 100:
                print(seed, step)
        return loss.item()
"""
LOOKING = """
    import contextlib

    shell, looks = get_ipython(), 0
    inspector = shell.magics_manager.registry["GPUCells"]._session.runtime.core.notebook.inspector

    def look(names):
        "As the dashboard, a new cell's trace and %gpupeek do. It goes by names, so no cell waits for them."
        for number, name in enumerate(names):
            inspector.survey(shell.user_ns[name])
            gpucells.task(f"t{number}").why
            with contextlib.suppress(NameError):
                gpucells.peek("loss", f"t{number}")
        return not all(gpucells.task(f"t{number}").state.finished for number in range(len(names)))
"""


@pytest.mark.slow
def test_tasks_that_are_looked_at_while_they_train_give_the_plain_results(kernel):
    kernel.run(TRAINING)
    kernel.run(LOOKING)
    cells = [kernel.run(f"%%gputask t{n}\nmeet(parties=3); r{n} = train(m{n}, {n})") for n in range(3)]

    while kernel.look("all(look(['m0', 'm1', 'm2']) for _ in range(20))"):
        pass

    plain = kernel.run("assert [r0, r1, r2] == [train(model, n) for n, model in enumerate(models)]")
    assert "".join(cell.stdout for cell in cells) == plain.stdout


@pytest.mark.slow
def test_a_map_gives_every_item_while_its_inputs_are_shared(kernel):
    kernel.run("import numpy, torch\nX, rows = torch.arange(64.0), {n: numpy.full(3, n) for n in range(300)}")

    cell = kernel.run(
        "%%gputask --wait --map n=range(300) --collect y\nprint(n)\ny = (X * n).sum().item() + rows[n].sum()"
    )

    kernel.run("assert y == [(X * n).sum().item() + rows[n].sum() for n in range(300)]")
    assert cell.stdout.split() == list(map(str, range(300)))


# ---- What users are told


def gpucells(*arguments, **env):
    command = [sys.executable, "-m", "gpucells", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@free_threaded
@pytest.mark.slow
def test_the_doctor_names_the_import_that_turns_the_gil_on():
    assert "Importing `triton._C.libtriton` turns the GIL on" in gpucells("doctor", PYTHON_GIL="").stdout
    assert "The GIL is off" in gpucells("doctor", PYTHON_GIL="0").stdout


@free_threaded
@pytest.mark.slow
def test_the_added_kernel_keeps_the_gil_off_in_workers_too_and_not_in_other_programs(tmp_path):
    env = {"PYTHON_GIL": "", "JUPYTER_DATA_DIR": str(tmp_path)}
    is_off = "import os, sys\nassert sys.flags.gil == 0 and not os.getenv('PYTHON_GIL')"
    cells = "%load_ext gpucells", is_off, f"%%gputask --backend process\n{is_off}"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "free-threaded", "display_name": "free-threaded"}
    nbformat.write(notebook, tmp_path / "sweep.ipynb")

    assert gpucells("add-kernel", "--user", **env).returncode == 0

    done = gpucells("run", tmp_path / "sweep.ipynb", **env)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(FREE_THREADED, reason="needs an ordinary Python")
def test_an_ordinary_python_adds_no_kernel(tmp_path):
    done = gpucells("add-kernel", "--user", JUPYTER_DATA_DIR=str(tmp_path))

    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "not free-threaded" in done.stderr


FIGHT = """
    import os, torch

    def fight(core):
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[core]])
        x = torch.zeros(8)
        while True:
            x.add_(1)
"""


@free_threaded
@pytest.mark.slow
def test_tasks_take_turns_and_say_why_once_an_import_turns_the_gil_on():
    kernel = Kernel(PYTHON_GIL="")
    try:
        kernel.run(f"{FIGHT}\n    %load_ext gpucells")
        kernel.run("%%gputask a\nfight(0)")
        kernel.run("%%gputask b\nfight(-1)")
        assert "GIL" not in kernel.run("%gpuwhy a").stdout

        kernel.look("bool(__import__('triton'))")

        assert "Importing `triton._C.libtriton` has turned the GIL on" in kernel.run("%gpuwhy a").stdout
        if len(os.sched_getaffinity(0)) > 1:
            kernel.until(lambda: "took turns" in kernel.look("__import__('gpucells').task('a').why"), "turns")
    finally:
        kernel.close()
