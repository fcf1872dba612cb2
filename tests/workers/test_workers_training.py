"""What training in workers needs: a default backend, an early start, seeding's settings, and bars."""

import os

import psutil
import pytest
from harness.workers import finish, task

pytestmark = pytest.mark.xdist_group("workers")

WIDGET = "application/vnd.jupyter.widget-view+json"


def test_the_notebooks_backend_gives_way_to_a_tasks_options(worker_kernel):
    worker_kernel.run('import os\n%config GPUCells.backend = "process"')
    try:
        for name, options in {"a": "", "b": "--backend thread", "c": "--sms 8"}.items():
            worker_kernel.run(f"%%gputask --wait {options}\n{name} = os.getpid()")
    finally:
        worker_kernel.run('%config GPUCells.backend = "thread"')
    worker_kernel.run("%%gputask --wait \nd = os.getpid()")
    assert worker_kernel.look("[pid == os.getpid() for pid in (a, b, c, d)]") == [False, True, True, True]


@pytest.mark.slow
def test_a_worker_starts_and_imports_while_its_task_waits(fresh_kernel):
    def has_imported():
        children = psutil.Process(pid).children()
        return any("numpy" in os.path.dirname(each.path) for c in children for each in c.memory_maps())

    pid = fresh_kernel.look("__import__('os').getpid()")
    fresh_kernel.run("%%gputask first\ngate()")
    fresh_kernel.run(task("import numpy\ny = numpy.ones(1)", "second --after first"))
    fresh_kernel.until(has_imported, "the worker to import numpy")
    assert fresh_kernel.state("second") == "queued"
    fresh_kernel.gates.open()
    why = fresh_kernel.run("%gpuwait\n%gpuwhy second").stdout
    assert "s to start and import numpy, " in why and "before the task needed it" in why


SEEDING = """
import os, torch
def seed_everything(seed):
    os.environ["PYTHONHASHSEED"] = str(seed)
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.manual_seed(seed)
    torch.backends.cudnn.deterministic = True
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("medium")
def settings():
    return (
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
        torch.backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(),
    )
os.environ["PYTHONHASHSEED"] = "2"
"""
UNSEEDING = """
del os.environ["CUBLAS_WORKSPACE_CONFIG"]
torch.backends.cudnn.deterministic = False
torch.use_deterministic_algorithms(False)
torch.set_float32_matmul_precision("highest")
"""


@pytest.mark.slow
def test_what_seeding_sets_comes_back_in_order_and_leaves_the_worker(fresh_kernel):
    kernel, seeded = fresh_kernel, (":4096:8", True, True, "medium")
    kernel.run(SEEDING)
    kernel.run(task("seed_everything(1)\ngate()\na = os.getpid()", "early"))
    kernel.run(task("seed_everything(2)\nb = os.getpid()", "late"))
    kernel.until(lambda: kernel.state("late") == "done", "the later task", 120)
    kernel.gates.open()
    kernel.run("%gpuwait")
    assert kernel.look("os.environ['PYTHONHASHSEED'], settings()") == ("2", seeded)
    finish(kernel, "seen = settings()")
    assert kernel.look("seen") == seeded

    kernel.run(UNSEEDING)
    finish(kernel, "seen, c = settings(), os.getpid()")
    assert kernel.look("seen, c in (a, b)") == ((None, False, False, "highest"), True)


def test_bars_are_widgets_of_the_kernel(worker_kernel):
    pytest.importorskip("ipywidgets")
    pytest.importorskip("rich")
    source = """
        from tqdm.auto import tqdm
        from rich.progress import track
        for _ in tqdm(range(3)): pass
        for _ in track(range(3), "Rich bar"): pass
    """
    cell = finish(worker_kernel, source)
    assert not cell.error and not cell.stdout and not cell.stderr
    tqdm, rich = (bundle[WIDGET]["model_id"] for bundle in cell.displays if WIDGET in bundle)
    worker_kernel.run("import ipywidgets\nall = ipywidgets.Widget.get_manager_state()['state']")
    children = worker_kernel.look(f"all[{tqdm!r}]['state']['children']")
    bar = worker_kernel.look(f"all[{children[1].removeprefix('IPY_MODEL_')!r}]")
    assert (bar["model_name"], bar["state"]["value"], bar["state"]["bar_style"]) == (
        "FloatProgressModel",
        3,
        "success",
    )
    [frame] = worker_kernel.look(f"all[{rich!r}]['state']['outputs']")
    assert "Rich bar" in frame["data"]["text/plain"] and "100%" in frame["data"]["text/plain"]
