"""The processes and signals of a task are its own: they reach no other cell, and Stop does not reach them."""

import sys
import textwrap
import time

import psutil
import pytest
from harness.processes import is_gone

# Opaque to the analysis, as an installed library's insides are.
LIBRARY = """
import multiprocessing, os, signal, subprocess, sys, time
from signal import signal as set_handler
from probe import gate, meet

def command(name):
    code = f"import os, probe; open('{name}.pid', 'w').write(str(os.getpid())); probe.gate('{name}')"
    return [sys.executable, "-c", code]

def process(method):
    child = multiprocessing.get_context(method).Process(target=gate, args=(method,))
    child.start()
    child.join()
    return child.exitcode

START = {
    "run": lambda: subprocess.run(command("run")).returncode,
    "system": lambda: os.system('%s %s "%s"; exit $?' % tuple(command("system"))),
    "posix": lambda: os.waitpid(os.posix_spawn(sys.executable, command("posix"), os.environ), 0)[1],
    "fork": lambda: process("fork"),
    "spawn": lambda: process("spawn"),
}

def start(name):
    return START[name]()

def leave(name):
    global left
    left = subprocess.Popen(command(name))

def kill(pid):
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    time.sleep(0.1)  # for the signal to arrive

def system(line):
    return os.system(line)

def listen(name, restore=True):
    heard = []
    before = set_handler(signal.SIGUSR1, lambda *_: heard.append(name))
    stop = set_handler(signal.SIGINT, signal.SIG_IGN)
    gate(name)
    while not heard:
        time.sleep(0.01)
    if restore:
        set_handler(signal.SIGUSR1, before)
    return heard, before is signal.SIG_DFL, stop is signal.default_int_handler

def with_timeout():
    def expire(*_):
        raise TimeoutError("too slow")
    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        gate("never")
    except TimeoutError as error:
        return str(error)
    finally:
        signal.signal(signal.SIGALRM, before)
"""


def install(kernel):
    folder = kernel.folder / "site-packages"
    folder.mkdir(exist_ok=True)
    (folder / "library.py").write_text(textwrap.dedent(LIBRARY))
    kernel.run(f"import sys; sys.path.append({str(folder)!r})\nimport library")
    kernel.run("%config GPUCells.assume_safe = ['library', 'probe', 'joblib']")


@pytest.fixture
def kernel(kernel):
    install(kernel)
    return kernel


def press_stop_in_a_plain_cell(kernel):
    cell = kernel.send("gate('plain')")
    kernel.until_reached("plain")
    kernel.interrupt()
    assert "KeyboardInterrupt" in kernel.wait(cell).error


def pid_of(kernel, name):
    kernel.until_reached(name)
    return int((kernel.folder / f"{name}.pid").read_text())


def gone_soon(pid):
    deadline = time.monotonic() + 30
    while not is_gone(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_gone(pid)


class TestPrograms:
    def test_stop_in_another_cell_spares_them_however_they_were_started(self, kernel):
        ways = ["run", "system", "posix", "fork", "spawn"]
        kernel.run(f"ways = {ways}")
        kernel.run("%%gputask --map way=ways --collect code\ncode = library.start(way)")
        for way in ways:
            kernel.until_reached(way)

        press_stop_in_a_plain_cell(kernel)

        kernel.gates.open_all()
        assert kernel.run("code").result == "[0, 0, 0, 0, 0]"

    def test_stop_spares_joblibs_workers_though_a_plain_cell_started_them(self, fresh_kernel):
        kernel = fresh_kernel
        install(kernel)
        kernel.run("import os\nos.environ['JOBLIB_TEMP_FOLDER'] = '.'\nfrom joblib import Parallel, delayed")
        kernel.run("Parallel(2)(delayed(abs)(n) for n in range(2))")
        kernel.run("%%gputask\ndone = Parallel(2)([delayed(gate)()])")
        kernel.until_reached()

        press_stop_in_a_plain_cell(kernel)

        kernel.gates.open()
        assert kernel.run("done").result == "[None]"

    def test_cancelling_interrupts_those_of_that_task_only(self, kernel):
        kernel.run("%%gputask a\nlibrary.start('system')")
        kernel.run("%%gputask b\ncode = library.start('run')")
        pid, _ = pid_of(kernel, "system"), pid_of(kernel, "run")

        kernel.run("%gpucancel a")

        assert kernel.outcome("a") == "cancelled"
        kernel.until(lambda: is_gone(pid), "the program to end")
        kernel.gates.open("run")
        assert kernel.run("code").result == "0"

    def test_a_task_gets_the_same_status_from_system_and_leaves_no_process(self, kernel):
        source = "[library.system(line) for line in ('exit 3', 'kill $$', 'true')]"
        me = psutil.Process(kernel.look("__import__('os').getpid()"))
        before = set(me.children())

        assert kernel.run(f"%%gputask --wait\n{source}").result == kernel.run(source).result
        assert set(me.children()) <= before

    def test_they_outlive_the_task_but_not_the_kernel(self, fresh_kernel):
        install(fresh_kernel)
        fresh_kernel.run("%%gputask --wait\nlibrary.leave('left')")
        fresh_kernel.run("%%gputask\nlibrary.start('run')")
        programs = [psutil.Process(pid_of(fresh_kernel, name)) for name in ("left", "run")]

        psutil.Process(fresh_kernel.look("__import__('os').getpid()")).kill()

        assert all(gone_soon(each.pid) for each in programs)


class TestSignalHandlers:
    def test_each_task_has_its_own_and_none_takes_stop_away(self, kernel):
        kernel.run("import os, signal")
        for name in "ab":
            kernel.run(f"%%gputask\n{name} = library.listen({name!r})")
            kernel.until_reached(name)
        press_stop_in_a_plain_cell(kernel)

        kernel.look("os.kill(os.getpid(), signal.SIGUSR1)")

        kernel.gates.open_all()
        assert kernel.run("a, b").result == "((['a'], True, True), (['b'], True, True))"
        assert kernel.look("signal.getsignal(signal.SIGUSR1).name") == "SIG_DFL"

    def test_one_that_is_left_becomes_the_notebooks(self, kernel):
        kernel.run("import os, signal")
        kernel.run("%%gputask\nheard, *_ = library.listen('a', restore=False)")
        kernel.until_reached("a")
        kernel.look("os.kill(os.getpid(), signal.SIGUSR1)")
        kernel.gates.open("a")
        kernel.run("%gpuwait")

        kernel.run("signal.raise_signal(signal.SIGUSR1)\nsignal.signal(signal.SIGUSR1, signal.SIG_DFL)")

        assert kernel.look("heard") == ["a", "a"]

    def test_an_error_from_one_is_raised_in_the_task(self, kernel):
        kernel.run("%%gputask\nmeet()\noutcome = library.with_timeout()\nmeet()")

        kernel.run("meet()\nmeet()")

        assert kernel.run("outcome").result == "'too slow'"


@pytest.mark.skipif(sys.platform != "linux", reason="the data set is inherited by forking")
class TestLoaders:
    @pytest.fixture(autouse=True)
    def _torch_watches_for_dead_workers(self, kernel):
        """It does so once a plain cell has used a loader."""
        kernel.run("""
            import os, signal
            from torch.utils.data import DataLoader
            class Pids:
                def __len__(self): return 8
                def __getitem__(self, index): return os.getpid()
            def load(**options):
                return DataLoader(Pids(), num_workers=1, multiprocessing_context="fork", **options)
            lasting = load(persistent_workers=True)
            list(lasting);
        """)

    @pytest.mark.parametrize("loader", ["load()", "lasting"])
    def test_a_dead_worker_fails_only_the_task(self, kernel, loader):
        cell = kernel.run(
            f"%%gputask job\nfor pid in {loader}:\n    print(pid.item(), flush=True)\n    gate()"
        )
        kernel.until(lambda: cell.stdout.endswith("\n"), "a batch")
        pid = int(cell.stdout)

        kernel.run(f"library.kill({pid})")

        kernel.gates.open()
        assert "killed by signal" in kernel.until_failed(cell)

    def test_it_still_fails_a_plain_cell_that_owns_it(self, kernel):
        cell = kernel.fail("for pid in load():\n    os.kill(pid.item(), signal.SIGKILL)\n    gate()")

        assert "killed by signal" in cell.error

    def test_stop_spares_lasting_workers_that_a_plain_cell_started(self, kernel):
        kernel.run("%%gputask\ngate()\ncount = len(list(lasting))")

        press_stop_in_a_plain_cell(kernel)

        kernel.gates.open()
        assert kernel.run("count").result == "8"
