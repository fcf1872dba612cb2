"""Magics and programs in tasks. cases/magics.txt compares what they give with a plain run."""

import re

import pytest
from harness.processes import is_gone
from harness.tasks import start, why
from harness.workers import finish

LASTING = "sh -c 'echo $$ > pid; exec sleep 600'; true"


@pytest.mark.parametrize(
    "body",
    [
        "for _ in range(2):\n    !{lasting}",
        "for _ in range(2):\n    lines = %sx {lasting}",
        "def run():\n    for _ in range(2):\n        !{lasting}\nrun()",
        f"%%bash\n{LASTING}",
    ],
    ids=["plain", "captured", "in-a-function", "script"],
)
def test_cancelling_ends_the_command_and_the_task(kernel, tmp_path, body):
    kernel.run(f"import os; os.chdir({str(tmp_path)!r}); lasting = {LASTING!r}")
    start(kernel, "it", body)
    file = tmp_path / "pid"
    kernel.until(lambda: file.exists() and file.read_text(), "the command to start")
    pid = int(file.read_text())

    kernel.interrupt()
    assert (kernel.state("it"), is_gone(pid)) == ("running", False)
    kernel.run("%gpucancel it")
    assert kernel.outcome("it") == "cancelled"
    kernel.until(lambda: is_gone(pid), "the command to end")
    assert int(file.read_text()) == pid


@pytest.mark.parametrize("magic", ["%time", "%timeit"])
def test_cancelling_ends_a_timed_statement(kernel, magic):
    start(kernel, "it", f"{magic} gate()\nafter = True")
    kernel.until_reached()
    kernel.run("%gpucancel it")

    assert kernel.outcome("it") == "cancelled"
    assert kernel.look("'after' in globals(), __import__('gc').isenabled()") == (False, True)


def test_time_prints_as_in_a_plain_cell_and_its_traceback_has_the_line(kernel):
    def form(cell):
        return re.sub(r"[\d.e+]+ \w?s", "T", cell.stdout), cell.result

    assert form(finish(kernel, "%time 6 * 7", backend="thread")) == form(kernel.run("%time 6 * 7"))
    assert "%time 1 / 0" in finish(kernel, "pass\n%time 1 / 0", backend="thread").traceback


@pytest.mark.parametrize(
    "body", ["!echo pip install nothing", "%time x = (", "%timeit -n1 -r1 global g; g = 1"]
)
def test_what_cannot_be_kept_to_the_task_runs_in_the_foreground(kernel, body):
    kernel.submit(f"%%gputask it\n{body}")

    assert "in the foreground" in why(kernel, "it")


def test_a_command_does_not_run_unexpanded_because_its_input_failed(kernel):
    start(kernel, "first", "gate(); 1 / 0; folder = 'old'")
    cell = start(kernel, "second", "for i in range(0): folder = i\n!echo removes $folder")
    kernel.gates.open()

    assert kernel.outcome("second") == "skipped"
    assert cell.stdout == ""


@pytest.mark.parametrize("now", ["%sx date +%N", "subprocess.getoutput('date +%N')"])
def test_a_cell_that_runs_a_command_is_not_cached(kernel, now):
    kernel.run("import subprocess")
    cells = [finish(kernel, f"now = {now}\nprint(now)", "--cache", "thread") for _ in range(2)]

    assert cells[0].stdout != cells[1].stdout
    assert "it started a program" in cells[0].text


@pytest.mark.slow
def test_magics_work_in_a_worker(worker_kernel):
    worker_kernel.run("import os; kernel_pid, word = os.getpid(), 'given'")
    body = """
        own = [os.getpid() != kernel_pid]
        %time timed = own + [1]
        %timeit -n2 -r1 -q own.append(word)
        lines = %sx echo {word} $timed
        !echo shown; exit 4
    """
    cell = finish(worker_kernel, body)

    assert cell.stdout.endswith("shown\r\n"), cell.text
    expected = [True, "given", "given"], ["given [True, 1]"], 4
    assert worker_kernel.look("own, list(lines), _exit_code") == expected


def test_what_programs_write_goes_to_their_tasks_cell_in_order(kernel):
    body = """
import os, subprocess
meet()
subprocess.run(["echo", "run", "{0}"])
print("between")
os.system("echo system {0}; echo error {0} >&2")
subprocess.run("echo merged >&2", shell=True, stderr=subprocess.STDOUT)
assert subprocess.run(["echo", "kept"], capture_output=True).stdout == b"kept\\n"
os.waitpid(os.posix_spawnp("echo", ["echo", "spawned"], os.environ), 0);
"""
    kernel.run("%config GPUCells.assume_safe = ['probe', 'os', 'posix', 'subprocess']")
    cells = {name: start(kernel, name, body.format(name)) for name in "ab"}
    last = kernel.run("%gpuwait")

    for name, cell in cells.items():
        assert cell.stdout == f"run {name}\nbetween\nsystem {name}\nmerged\nspawned\n"
        assert cell.stderr == f"error {name}\n"
    assert last.text == ""


def test_a_program_that_outlives_its_task_still_writes_to_that_cell(kernel):
    cell = start(kernel, "it", "import subprocess\nchild = subprocess.Popen('cat', stdin=subprocess.PIPE)")
    assert kernel.outcome("it") == "done"
    later = kernel.run("child.communicate(b'late');")

    kernel.until(lambda: cell.stdout == "late", "the program's output")
    assert later.text == ""
