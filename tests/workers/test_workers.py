"""A task in a worker process behaves as it does in a thread, and harms nothing when it crashes."""

import os
import signal

import IPython
import psutil
import pytest
from harness.cases import visible
from harness.processes import is_gone, until_gone
from harness.workers import finish, task

pytestmark = pytest.mark.xdist_group("workers")


# As in a thread

SAME = {
    "prints": "import sys\nprint('a', end='')\nprint('b', file=sys.stderr)\nprint('c', end='')",
    "displays": """
        from IPython.display import HTML, clear_output
        print('gone'); clear_output(wait=True)
        shown = display('first', display_id=True)
        display(HTML('<b>x</b>')); shown.update('second')
        {'last': 1}
    """,
    "hidden-result": "1 + 1;",
    "figures": "import matplotlib.pyplot as plt\nplt.plot([1]); plt.show()\nplt.figure(); plt.plot([2]);",
    "shell-command": "!echo hello",
    "threads": "import threading\nt = threading.Thread(target=print, args=('aside',)); t.start(); t.join()",
    "await": "import asyncio\nawait asyncio.sleep(0, 'slept')",
    "warning": "from logging import getLogger as get\nget('quiet').info('no'); get('loud').error('%d', 1)",
    "own-handler": """
        import logging
        log, handler = logging.getLogger('own'), logging.StreamHandler()
        log.addHandler(handler); log.warning('once'); log.removeHandler(handler)
    """,
    "exit": "import sys\nprint('before')\nsys.exit(3)",
    "own-error": "class E(KeyError):\n    def __init__(self, a, b): super().__init__(a + b)\nraise E(1, 2)",
    "os-error": "open('missing')",
    "syntax-error": "compile('1 +', 'text', 'exec')",
    "group": "raise ExceptionGroup('both', [ValueError(1), KeyError(2)])",
    "input": "input()",
    "missing-name": "print('first')\nnowhere",
    "loader-workers": """
        import torch
        [batch.tolist() for batch in torch.utils.data.DataLoader(range(4), 2, num_workers=1)]
    """,
    "seeds": """
        import random, numpy as np, torch
        random.seed(1); np.random.seed(2); torch.manual_seed(3)
        random.random(), np.random.rand(), torch.rand(1)
    """,
    "device": "import gpucells\ngpucells.device()",
}


@pytest.mark.parametrize("name", SAME)
def test_cell_shows_what_it_shows_in_a_thread(worker_kernel, name):
    thread, worker = (finish(worker_kernel, SAME[name], backend=each) for each in ("thread", "process"))
    assert thread.outputs
    assert (visible(worker), worker.stderr, worker.error) == (visible(thread), thread.stderr, thread.error)


def test_output_comes_while_the_task_runs_and_to_its_own_cell(worker_kernel):
    cell = worker_kernel.run(task("if True:\n    print('line'); print('dot', end=''); gate()"))
    other = worker_kernel.run("print('plain')")
    worker_kernel.until(lambda: cell.stdout == "line\ndot", "the unfinished line")
    assert other.stdout == "plain\n"


def test_traceback_has_the_lines_of_both_cells(worker_kernel):
    defining = worker_kernel.run("def divide(n):\n    half = n / 2\n    return 1 / half")
    cell = worker_kernel.run(task("kept = 1\ndivide(0)\nnever = 2", "broken"))
    assert "failed at line 3 (ZeroDivisionError" in worker_kernel.fail("%gpuwait").error
    assert "----> 3 divide(0)" in cell.traceback and "----> 3     return 1 / half" in cell.traceback
    if IPython.version_info >= (8,):  # before that, a traceback names no cell
        assert all(f"In[{each.count}], line 3" in cell.traceback for each in (cell, defining))
    assert "gpucells/" not in cell.traceback
    assert worker_kernel.look("kept, 'never' in globals()") == (1, False)


def test_logging_follows_the_notebooks_handlers_and_levels(worker_kernel):
    worker_kernel.run("""
        import logging, sys
        log, handler = logging.getLogger('run'), logging.StreamHandler(sys.stdout)
        handler.setFormatter(logging.Formatter('%(levelname)s %(message)s'))
        log.addHandler(handler); log.setLevel('INFO')
    """)
    body = "log.debug('no'); log.info('step %d', 1)"
    assert finish(worker_kernel, body).stdout == "INFO step 1\n"
    worker_kernel.run("log.setLevel('NOTSET')")
    assert finish(worker_kernel, body).stdout == ""
    worker_kernel.run("log.removeHandler(handler)")


@pytest.mark.parametrize("rng", ["split", "exact"])
def test_unseeded_draws_are_those_of_a_thread(worker_kernel, rng):
    draw = "print(random.random(), np.random.rand(), torch.rand(1).item())"
    shown = []
    for backend in ("thread", "process"):
        worker_kernel.run(f"%config GPUCells.rng = {rng!r}\nimport random, numpy as np, torch")
        worker_kernel.run("random.seed(1); np.random.seed(2); torch.manual_seed(3)")
        cells = [finish(worker_kernel, draw, backend=backend) for _ in range(2)]
        shown.append([cell.stdout for cell in (*cells, worker_kernel.run(draw))])
    assert shown[0] == shown[1] and len(set(shown[0])) == 3


def test_retry_restores_names_but_not_changes_in_place(worker_kernel):
    worker_kernel.run("n, tries = 0, []")
    finish(worker_kernel, "n += 1\ntries.append(n)\nassert len(tries) == 3", "again --retries 2")
    assert worker_kernel.state("again") == "done"
    assert worker_kernel.look("n, tries") == (1, [1, 1, 1])


def test_peek_sees_what_is_bound_and_changed_so_far(worker_kernel):
    worker_kernel.run("import gpucells, torch\nlosses = []\nclass Point: pass")
    worker_kernel.run(task("losses.append(1)\nw, p = torch.ones(2), Point()\ngate()\nlosses.append(2)"))
    worker_kernel.until_reached()
    assert worker_kernel.look("gpucells.peek('losses'), gpucells.peek('w').tolist()") == ([1], [1, 1])
    assert worker_kernel.look("type(gpucells.peek('p')) is Point")


def test_map_keeps_item_order_and_seeds(worker_kernel):
    body = "import random\nprint(k)\nlog.append(k)\nr = k * base + random.random()"
    results = []
    for backend in ("thread", "process"):
        worker_kernel.run("import random\nrandom.seed(0)\nlog, base = [], 10")
        cell = finish(worker_kernel, body, "--map k=range(4) --concurrency 2 --collect r", backend)
        results.append((cell.stdout, cell.error, worker_kernel.look("r, log")))
    assert results[0] == results[1] and results[1][0] == "0\n1\n2\n3\n"


def test_failed_item_shows_its_own_line(worker_kernel):
    cell = finish(worker_kernel, "a = 1\nb = 1 / k", "--map k=[1,0] --concurrency 1")
    assert cell.error.startswith("ZeroDivisionError") and "----> 3 b = 1 / k" in cell.traceback


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_copy_is_the_tasks_own(worker_kernel, size):
    worker_kernel.run(f"import torch\nx = torch.zeros({size})")
    for _ in range(2):
        assert finish(worker_kernel, "x.add_(1)\nprint(x[0].item())", "--copy x").stdout == "1.0\n"
    worker_kernel.run("assert not x.any()")
    assert finish(worker_kernel, "print(x.any().item())").stdout == "False\n"


def test_edited_module_is_not_stale_in_a_warm_worker(worker_kernel, tmp_path):
    (tmp_path / "edited.py").write_text("def answer():\n    return 1\n")
    worker_kernel.run("import edited, importlib")
    assert finish(worker_kernel, "edited.answer()").result == "1"
    (tmp_path / "edited.py").write_text("def answer():\n    return 200\n")
    worker_kernel.run("importlib.reload(edited)")
    assert finish(worker_kernel, "edited.answer()").result == "200"


def test_worker_follows_the_kernels_folder_environment_and_settings(worker_kernel, tmp_path):
    worker_kernel.run("import os, torch\nos.environ['STAGE'] = 'one'\ntorch.set_grad_enabled(False)")
    body = "print(os.getcwd(), os.environ.get('STAGE'), torch.is_grad_enabled())"
    assert finish(worker_kernel, body).stdout == f"{tmp_path} one False\n"
    worker_kernel.run("del os.environ['STAGE']\ntorch.set_grad_enabled(True)")
    assert finish(worker_kernel, body).stdout == f"{tmp_path} None True\n"


def test_two_workers_run_at_once(worker_kernel):
    worker_kernel.run("import os")
    for name in "ab":
        worker_kernel.run(task(f"meet()\n{name} = os.getpid()"))
    worker_kernel.run("assert len({a, b, os.getpid()}) == 3")


# Bad input


@pytest.mark.parametrize(
    ("making", "named"),
    [
        ("open('log', 'w')", "`thing`, of type TextIOWrapper,"),
        ("(n for n in range(3))", "`thing`, of type generator,"),
        ("{'guard': [threading.Lock()]}", "`thing`, of type dict, with a lock in it,"),
    ],
)
@pytest.mark.parametrize("use", ["thing", "reach()"])
def test_input_that_cannot_be_sent_is_named_before_anything_runs(worker_kernel, making, named, use):
    worker_kernel.run(f"import threading\nthing = {making}\ndef reach(): return thing")
    cell = finish(worker_kernel, f"print('ran')\nseen = {use}", "--retries 1")
    assert named in cell.error and "Make it inside this cell, or use `--backend thread`" in cell.error
    assert not cell.stdout


def test_input_that_cannot_be_rebuilt_is_named(worker_kernel):
    worker_kernel.run("class Fragile:\n    def __reduce__(self): return int, ('x',)\nthing = Fragile()")
    cell = finish(worker_kernel, "print('ran')\nseen = thing")
    assert "`thing` could not be rebuilt in the worker (ValueError" in cell.error and not cell.stdout


def test_result_that_cannot_come_back_raises_when_used(worker_kernel):
    cell = finish(worker_kernel, "both = {'n': 1, 'lazy': (n for n in range(3))}")
    assert not cell.error and worker_kernel.look("both['n']") == 1
    assert "generator was made in a worker" in worker_kernel.fail("next(both['lazy'])").error


# Stopping


@pytest.mark.parametrize("waiting", ["gate()", "nap()"])
def test_cancel_unwinds_the_task_and_keeps_its_worker(worker_kernel, waiting):
    worker_kernel.run("""
        import os, pathlib, time
        def nap():
            pathlib.Path(os.environ['PROBE_GATES'], 'gate.reached').touch(); time.sleep(100)
    """)
    body = f"pid = os.getpid()\ntry:\n    {waiting}\nfinally:\n    print('unwound')\nnever = 1"
    cell = worker_kernel.run(task(body, "slow"))
    worker_kernel.until_reached()
    worker_kernel.run("%gpucancel slow")
    assert worker_kernel.outcome("slow") == "cancelled"
    assert (cell.stdout, cell.error) == ("unwound\n", "TaskCancelled: This task was cancelled.")
    assert not is_gone(worker_kernel.look("pid")) and not worker_kernel.look("'never' in globals()")


def test_stop_in_a_plain_cell_does_not_reach_a_worker(worker_kernel):
    worker_kernel.run(task("gate('worker')", "steady"))
    plain = worker_kernel.send("gate('plain')")
    worker_kernel.until_reached("worker")
    worker_kernel.until_reached("plain")
    worker_kernel.interrupt()
    assert worker_kernel.wait(plain).error.startswith("KeyboardInterrupt")
    worker_kernel.gates.open("worker")
    assert worker_kernel.outcome("steady") == "done"


@pytest.mark.slow
def test_task_that_will_not_stop_loses_its_worker(worker_kernel):
    worker_kernel.run("""
        import os
        def stubborn(name):
            print(os.getpid())
            while True:
                try:
                    gate(name)
                except KeyboardInterrupt:
                    pass
        class Sticky:
            def __reduce__(self): return gate, ('arriving',)
        thing = Sticky()
    """)
    finish(worker_kernel, "import torch\nearlier = torch.ones(1 << 19)")
    late = worker_kernel.run(task("stubborn('late'); len(earlier)", "late --timeout 1s"))
    worker_kernel.until_reached("late")
    cancelled = worker_kernel.run(task("stubborn('cancelled')", "cancelled"))
    worker_kernel.run(task("seen = thing", "arriving"))
    worker_kernel.until_reached("cancelled")
    worker_kernel.until_reached("arriving")
    worker_kernel.run("%gpucancel cancelled arriving")
    states = [worker_kernel.outcome(name) for name in ("cancelled", "late", "arriving")]
    assert states == ["cancelled", "failed", "cancelled"]
    assert late.error.startswith("TaskTimeout") and cancelled.error.startswith("TaskCancelled")
    assert all("had not stopped after 5 s" in cell.error for cell in (late, cancelled))
    until_gone(int(cancelled.stdout), int(late.stdout))
    assert worker_kernel.look("earlier.sum().item()") == 1 << 19


# Crashes


def test_crash_fails_only_its_task_and_spares_earlier_results(worker_kernel):
    worker_kernel.run("import ctypes, os, torch")
    worker_kernel.run(task("gate()\nsafe = 1", "bystander"))
    worker_kernel.until_reached()
    worker_kernel.run(
        task("big, other, pid = torch.ones(1 << 19), torch.ones(1 << 19), os.getpid()", "--wait")
    )
    worker_kernel.run(task("big += 1", "--wait"))
    cell = worker_kernel.run(task("print(os.getpid() == pid, big[0].item())\nctypes.string_at(0)", "crash"))
    assert "failed at line 3" in worker_kernel.fail("%gpuwait crash").error
    assert "SIGSEGV" in cell.error and "No earlier result was lost" in cell.error
    assert cell.stdout == "True 2.0\n"
    assert "It first backed up `big` (2" in worker_kernel.run("%gpuwhy crash").text
    worker_kernel.gates.open()
    assert worker_kernel.outcome("bystander") == "done"

    assert worker_kernel.run("big.unique().tolist()").result == "[2.0]"
    assert finish(worker_kernel, "os.getpid() != pid, other.unique().tolist()").result == "(True, [1.0])"


def test_result_in_a_worker_that_is_killed_from_outside_raises_by_name(worker_kernel):
    finish(worker_kernel, "import os, torch\nbig, pid = torch.ones(1 << 19), os.getpid()")
    os.kill(pid := worker_kernel.look("pid"), signal.SIGKILL)
    until_gone(pid)
    assert "`big` was lost when a worker on the CPU was killed" in worker_kernel.fail("big + 1").error
    assert "`big` was lost" in finish(worker_kernel, "big.sum()").error
    worker_kernel.run("big = 1")


def test_crash_is_retried_in_a_new_worker(worker_kernel):
    body = "import os\nif not os.path.exists('tried'):\n    os.mkdir('tried'); os._exit(7)\nok = True"
    finish(worker_kernel, body, "again --retries 1")
    assert worker_kernel.look("ok")
    assert "exited with status 7" in worker_kernel.run("%gpuwhy again").text


# The life of a worker

PIDS = """
import os, subprocess, sys
child = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(200)'])
print(os.getpid(), child.pid)
"""


def test_loading_imports_nothing_for_workers(fresh_kernel):
    fresh_kernel.run("%%gputask --wait\nx = 1")
    heavy = (
        "torch",
        "ray",
        "cloudpickle",
        "gpucells.workers.transports.process",
        "gpucells.workers.worker_side",
    )
    assert fresh_kernel.look(f"[name for name in {heavy} if name in __import__('sys').modules]") == []
    assert not psutil.Process(fresh_kernel.look("__import__('os').getpid()")).children()


def test_worker_has_its_own_group_and_no_port(worker_kernel):
    pid = int(finish(worker_kernel, "import os\nos.getpid()").result)
    assert os.getpgid(pid) == pid
    assert not psutil.Process(pid).net_connections("inet")


@pytest.mark.parametrize("how", ["SIGKILL", "shutdown"])
def test_worker_and_its_children_end_with_the_kernel(fresh_kernel, how):
    kernel_pid = fresh_kernel.look("__import__('os').getpid()")
    cell = fresh_kernel.run(task(PIDS + "sum(range(10**14))"))  # which never gives up the GIL
    fresh_kernel.until(lambda: cell.stdout.endswith("\n"), "the worker to start")
    if how == "SIGKILL":
        os.kill(kernel_pid, signal.SIGKILL)
    else:
        fresh_kernel.shut_down()
    until_gone(*map(int, cell.stdout.split()))


def test_unloading_fetches_results_and_ends_workers(worker_kernel):
    cell = finish(worker_kernel, PIDS + "import torch\nbig = torch.ones(1 << 19)\ndel child")
    worker_kernel.run("%unload_ext gpucells")
    until_gone(*map(int, cell.stdout.split()))
    assert worker_kernel.look("type(big) is torch.Tensor, big.sum().item()") == (True, 1 << 19)
    worker_kernel.run("%load_ext gpucells")
