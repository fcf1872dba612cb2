"""The same cells under nbval, under nbclient and in terminal IPython."""

import contextlib
import subprocess
import sys

import nbformat
import pytest
from harness.gates import Gates
from harness.kernel import PATIENCE, Kernel
from harness.machines import CPU
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell, new_notebook

pytestmark = pytest.mark.slow

SETUP = "%load_ext gpucells\nfrom probe import *\nfrom IPython.display import clear_output"


def test_a_notebook_saved_from_a_concurrent_run_passes_strict_nbval(tmp_path):
    sources = [
        SETUP,
        "%%gputask prints\nprint('a')\nmeet()\na = 1\nprint('b')\na + 1",
        "%%gputask clears\nprint('gone')\nmeet()\nclear_output(wait=True)\nprint('kept')\nb = 2",
        "%%gputask updates\nhandle = display('early', display_id=True)\nhandle.update('late')",
        "%%gputask\na + b;",
        "print(a, b)",
        "%%gputask fails\n# NBVAL_RAISES_EXCEPTION\nprint('before')\nraise ValueError('boom')",
    ]
    with contextlib.closing(Kernel()) as kernel:
        cells = [kernel.send(source) for source in sources]
        kernel.fail("%gpuwait")
    assert [cell.text for cell in cells[1:5]] == ["a\nb\n\n2", "kept\n", "'late'", ""]
    saved = [new_code_cell(c.source, outputs=c.outputs, execution_count=c.count) for c in cells]
    nbformat.write(new_notebook(cells=saved), tmp_path / "saved.ipynb")

    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "saved.ipynb"],
        env=CPU.environment(tmp_path) | {"PROBE_SEQUENTIAL": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert f"{len(sources)} passed" in result.stdout, result.stdout + result.stderr


def test_nbclient_keeps_every_output_and_reports_a_failing_last_task(tmp_path):
    sources = [
        SETUP,
        "%%gputask\nx = 20\nprint('made')\nx + 1",
        "%%gputask\nprint(x)\nraise ValueError('boom')",
    ]
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    client = NotebookClient(notebook, kernel_name="python3", timeout=PATIENCE)

    with pytest.raises(CellExecutionError) as failure:
        client.execute(env=CPU.environment(tmp_path), cwd=str(tmp_path))

    assert (failure.value.ename, failure.value.evalue) == ("ValueError", "boom")
    _, made, failed = (cell.outputs for cell in notebook.cells)
    assert "".join(output.get("text", "") for output in made) == "made\n"
    assert [output.data for output in made if output.get("data")] == [{"text/plain": "21"}]
    assert [output.ename for output in failed if output.output_type == "error"] == ["ValueError"]


class Terminal:
    """IPython with its real prompt, on a pseudo-terminal."""

    def __init__(self, folder):
        env = CPU.environment(folder) | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        arguments = ["-m", "IPython", "--no-banner", "--colors=nocolor", "--no-confirm-exit"]
        self.gates = Gates(folder)
        self.pexpect = pytest.importorskip("pexpect")
        self.process = self.pexpect.spawn(
            sys.executable, arguments, env=env, cwd=folder, encoding="utf-8", timeout=PATIENCE
        )
        self._count = 0

    def enter(self, source):
        """Paste a cell at the next prompt, and run it."""
        self._count += 1
        self.process.expect(rf"In \[(\x1b\[[0-9;]*m)*{self._count}\b")
        self.process.send(f"\x1b[200~{source}\x1b[201~\x1b\r")  # a bracketed paste, then Escape and Enter

    def shows(self, text):
        return self.process.expect_exact([text, self.pexpect.TIMEOUT, self.pexpect.EOF]) == 0


@pytest.fixture
def terminal(tmp_path):
    terminal = Terminal(tmp_path)
    try:
        terminal.enter(SETUP)
        yield terminal
    finally:
        terminal.process.close(force=True)


# The terminal echoes what is typed, so each test looks for text that its cells compute.


def test_the_terminal_overlaps_tasks_and_waits_for_their_results(terminal):
    terminal.enter("%%gputask\nmeet()\na = 1000")
    terminal.enter("%%gputask\nmeet()\nb = 234")
    terminal.enter("print(a + b)")

    assert terminal.shows("1234")


def test_the_terminal_shows_late_output_and_failures(terminal):
    terminal.enter("%%gputask\ngate()\nprint('late'.upper())\n1111 * 3")
    terminal.enter("%%gputask\ngate('second')\n1 / 0")
    terminal.enter("print('idle'.upper())")
    assert terminal.shows("IDLE")

    terminal.gates.open()
    assert terminal.shows("LATE")
    assert terminal.shows("3333")

    terminal.gates.open("second")
    assert terminal.shows("ZeroDivisionError")


def test_the_terminal_exits_with_a_task_running(terminal):
    terminal.enter("%%gputask\nmeet()\ngate()")
    terminal.enter("meet()")
    terminal.enter("exit")

    terminal.process.expect(terminal.pexpect.EOF, timeout=20)

    assert terminal.process.wait() == 0
