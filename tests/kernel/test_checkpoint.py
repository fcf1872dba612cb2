"""A checkpoint lasts until its task succeeds, and belongs to one notebook, name, source, item and inputs."""

import pytest
from harness.kernel import Kernel
from harness.machines import CPU

SETUP = "import gpucells, os\nfrom gpucells import checkpoint\nfrom probe import *"
COUNT = "n = checkpoint.load(default=0)\ncheckpoint.save(n + 1)\nassert os.path.exists('ok')"


def attempt(kernel, options="job", body=COUNT):
    kernel.submit(f"%%gputask {options} --wait\n{body}")
    return kernel.look("n")


@pytest.fixture
def kernel(kernel, tmp_path):
    kernel.run(f"{SETUP}\nos.chdir({str(tmp_path)!r})")
    return kernel


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_it_lasts_until_the_task_succeeds(kernel, tmp_path, backend):
    job = f"job --backend {backend}"
    assert [attempt(kernel, job), attempt(kernel, job)] == [0, 1]
    (tmp_path / "ok").touch()
    assert [attempt(kernel, job), attempt(kernel, job)] == [2, 0]
    assert not list((kernel.folder / "cache").rglob("*.entry"))


def test_another_name_or_source_has_its_own(kernel):
    assert attempt(kernel) == 0
    assert attempt(kernel, "other") == 0
    assert attempt(kernel, body=COUNT + "\nmore = 1") == 0
    assert attempt(kernel, body=COUNT + "  # a comment") == 1


STEPS = """n, w = checkpoint.load(default=(0, 0))
for n in range(n, 4):
    w += lr
    checkpoint.save((n + 1, w))
    assert n != 1 or os.path.exists('ok')"""


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_it_belongs_to_the_values_that_the_task_reads(kernel, tmp_path, backend):
    job = f"%%gputask job --wait --backend {backend}"
    kernel.run("lr = 100")
    assert kernel.fail(f"{job}\n{STEPS}").stderr == ""
    (tmp_path / "ok").touch()
    kernel.run("lr = 1")
    said = kernel.run(f"{job}\n{STEPS}").stderr
    assert kernel.look("w") == 4 and "`lr` differs" in said and "--resume" in said
    said = kernel.run(f"{job} --resume\n{STEPS}").stderr
    assert kernel.look("w") == 202 and "resumed" in said and "`lr` differs" in said
    assert not list((kernel.folder / "cache").glob("*/*"))


def test_each_value_gets_its_own_back_and_is_told(kernel):
    for lr in (100, 1):
        kernel.run(f"lr = {lr}")
        kernel.fail(f"%%gputask job --wait\n{STEPS}")
    for lr in (100, 1):
        kernel.run(f"lr, unrelated = {lr}, object()")
        assert "resumed" in kernel.run(f"%%gputask job --wait --resume\n{STEPS}").stderr
        assert kernel.look("w") == 4 * lr


NET = "import torch; m = torch.nn.Linear(1, 1); opt = torch.optim.SGD(m.parameters(), lr={})"

# What comes before the task, a line of it, a change, and what is then said to differ.
VALUES = {
    "array": ("import numpy; x = numpy.zeros(9999)", "x.sum()", "x[77] = 1", "`x`"),
    "global-of-a-function": ("k = 1\ndef f(): return k", "f()", "k = 2", "`k`"),
    "beside-what-cannot-be-pickled": (
        "c = {'lr': 1, 'log': open(os.devnull), 'view': (n for n in '')}",
        "c['lr']",
        "c['lr'] = 2",
        "`c`",
    ),
    "rebound": ("lr = 100", "lr *= 0.5", "lr = 1", "`lr`"),
    "optimizer": (NET.format(1), "m(torch.ones(1)).backward(); opt.step()", NET.format(2), "`opt`"),
    "new-model": (NET.format(1), "m(torch.ones(1)).backward(); opt.step()", NET.format(1), None),
    "changed": ("log = []", "log.append(1)", "log = ['other']", None),
    "changed-by-use": ("import random; r = random.Random()", "r.random()", "r = random.Random()", None),
    "assumed-to-change": ("import io; s = io.StringIO('a')", "s.getvalue()", "s = io.StringIO('b')", "`s`"),
}


@pytest.mark.parametrize("name", VALUES)
def test_which_values_count(kernel, name):
    setup, line, change, blamed = VALUES[name]
    body = f"n = checkpoint.load(0)\n{line}\ncheckpoint.save(n + 1)\n1 / 0"
    kernel.run(setup)
    assert [attempt(kernel, body=body) for _ in range(3)] == [0, 1, 2]
    kernel.run(change)
    said = kernel.fail(f"%%gputask job --wait\n{body}").stderr
    assert kernel.look("n") == (0 if blamed else 3)
    assert (f"{blamed} differs" if blamed else "resumed") in said


def test_the_seed_counts(kernel):
    assert [attempt(kernel, f"job --seed {seed}") for seed in (1, 2, 1)] == [0, 0, 1]


def test_it_waits_for_a_value_that_a_task_is_making(kernel):
    body = "n = checkpoint.load(0)\ncheckpoint.save(n + lr)\n1 / 0"
    kernel.run("lr = 100")
    attempt(kernel, body=body)
    kernel.run("%%gputask\ngate(); lr = 1")
    kernel.run(f"%%gputask job\n{body}")
    kernel.until(lambda: "`lr`" in kernel.run("%gpuwhy job").stdout, "its wait")
    kernel.gates.open()
    assert kernel.outcome("job") == "failed" and kernel.look("n") == 0


def test_a_retry_says_that_it_resumed(kernel):
    body = "n = checkpoint.load(0)\ncheckpoint.save(n + 1); checkpoint.load()\nassert n"
    said = kernel.run(f"%%gputask job --wait --retries 1\n{body}").stderr
    assert said == "gpucells: Task 'job' resumed from its checkpoint, in attempt 2.\n"


def test_two_runs_at_once_do_not_share_one(kernel, kernels, tmp_path):
    body = "n = checkpoint.load(0)\ncheckpoint.save(n + 1)\nif os.environ.get('HOLD'): gate()"
    kernel.run("os.environ['HOLD'] = '1'")
    kernel.run(f"%%gputask job\n{body}")
    kernel.until_reached()
    other = Kernel(CPU, GPUCELLS_CACHE_DIR=str(kernel.folder / "cache"))
    try:
        other.run(f"%load_ext gpucells\n{SETUP}\nos.chdir({str(tmp_path)!r})")
        assert "another run is still using" in other.run(f"%%gputask job --wait\n{body}").stderr
        assert other.look("n") == 0
    finally:
        other.close()
    kernel.run(f"%%gputask job --replace\n{body}")
    kernel.gates.open()
    kernel.run("%gpuwait job\ndel os.environ['HOLD']")
    assert kernel.look("n") == 1


def test_it_is_a_copy_and_survives_a_cancel(kernel):
    body = "seen = checkpoint.load([])\nseen.append(1); checkpoint.save(seen); seen.append(2); gate()"
    kernel.run(f"%%gputask job\n{body}")
    kernel.until_reached()
    kernel.run("%gpucancel job")
    assert kernel.outcome("job") == "cancelled"
    kernel.gates.open()
    kernel.run(f"%%gputask job --wait\n{body}")
    assert kernel.look("seen") == [1, 1, 2]


def test_it_survives_the_crash_of_a_worker(kernel):
    body = "n = checkpoint.load(0)\nif n < 2:\n    checkpoint.save(n + 1); os._exit(1)"
    assert attempt(kernel, "job --backend process --retries 2", body) == 2


def test_each_item_has_its_own_until_the_map_succeeds(kernel, tmp_path):
    body = "n = checkpoint.load(0)\ncheckpoint.save(n + k)\nassert k < 9 or os.path.exists('ok')"
    options = "job --concurrency 1 --collect n --map k="
    kernel.fail(f"%%gputask --wait {options}[1,2,2,9]\n{body}")
    (tmp_path / "ok").touch()
    assert attempt(kernel, options + "[1,3,2,9]", body) == [1, 0, 2, 9]
    assert attempt(kernel, options + "[1,2,2,9]", body) == [0, 0, 0, 0]


def test_tasks_with_checkpoints_overlap(kernel):
    for name in "ab":
        kernel.run(f"%%gputask {name}\ngpucells.checkpoint.save(1); meet(); checkpoint.load()")
    assert [kernel.outcome(name) for name in "ab"] == ["done"] * 2


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("checkpoint.load()", "works only in a task"),
        ("%%gputask --wait\ncheckpoint.save(1)", "needs a task with a name"),
        ("%%gputask --wait --backend process\ncheckpoint.load()", "needs a task with a name"),
        ("%%gputask job --wait\ncheckpoint.save([(n for n in 'a')])", "A generator cannot be saved"),
    ],
)
def test_misuse_is_named(kernel, source, said):
    assert said in kernel.fail(source).error


TRAIN = """%%gputask train --wait
class Net(torch.nn.Linear): pass
state = checkpoint.load() or {'model': Net(1, 1), 'epoch': 0}
state['epoch'] += 1
checkpoint.save(state)
print(state['epoch'], type(state['model']) is Net, state['model'].weight.item())
gate()"""


@pytest.mark.slow
def test_it_survives_a_killed_kernel_and_belongs_to_its_notebook(tmp_path):
    shown = []
    for notebook in ("a.ipynb", "b.ipynb", "a.ipynb"):
        kernel = Kernel(CPU, GPUCELLS_CACHE_DIR=str(tmp_path), JPY_SESSION_NAME=str(tmp_path / notebook))
        try:
            kernel.run(f"%load_ext gpucells\nimport torch\n{SETUP}")
            cell = kernel.send(TRAIN)
            kernel.until_reached()
            kernel.until(lambda cell=cell: cell.stdout.endswith("\n"), "its line")
            shown.append(cell.stdout.split())
        finally:
            kernel.close()
    assert shown[1][0] == "1"
    assert shown[2] == ["2", "True", shown[0][2]]


def test_gpu_tensors_are_saved_as_their_stream_leaves_them(gpu_kernel):
    gpu_kernel.run(f"{SETUP}\nimport torch\nx, two = torch.ones(2).cuda(), torch.full((2,), 2.0).cuda()")
    body = "busy(0.3); x.copy_(two); checkpoint.save(x); y = checkpoint.load()"
    gpu_kernel.run(f"%%gputask job --wait\n{body}")
    assert gpu_kernel.look("y.is_cuda, y.tolist(), y is x") == (True, [2, 2], False)
