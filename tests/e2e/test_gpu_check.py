"""gpu_check.py itself, on a copy of the checkout whose tests are toys."""

import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import gpu_check
import pytest
from harness.machines import stand_in
from harness.processes import until_gone

TESTS = Path(__file__).resolve().parents[1]
HEAD = """
import os, pathlib, subprocess, sys, time, pytest
from harness.machines import REAL_GPU, any_gpu, on
everywhere = pytest.mark.parametrize("machine", on(*any_gpu()))
"""
TOYS = {
    "cuda/test_cuda_events.py": """
@everywhere
def test_lazy(machine):
    assert os.environ["CUDA_MODULE_LOADING"] == "LAZY", "modules are loaded eagerly"
@everywhere
def test_good(machine):
    pass
def test_of_the_cpu():
    pass
""",
    "workers/test_workers_ipc.py": """
@pytest.mark.parametrize("machine", on(REAL_GPU))
def test_only_real(machine):
    machine.require()
""",
    "test_new.py": "@everywhere\ndef test_in_no_part(machine):\n    pass",
    "test_broken.py": "import no_such_module",
    "cuda/hardware/test_resources.py": """
@everywhere
def test_hangs(machine):
    child = subprocess.Popen(["sleep", "300"], start_new_session=True)
    pathlib.Path("pids.draft").write_text(f"{os.getpid()} {child.pid}")
    os.rename("pids.draft", "pids")
    child.wait()
@everywhere
def test_after_it(machine):
    pass
""",
}


class Checkout:
    def __init__(self, root):
        self.tests, self._report = root / "tests", root / "gpu-check.md"
        self.tests.mkdir()
        for name in "harness", "nogpu":
            (self.tests / name).symlink_to(TESTS / name)
        shutil.copy(TESTS / "gpu_check.py", self.tests)
        shutil.copy(TESTS.parent / "pyproject.toml", root)
        for name, source in TOYS.items():
            (self.tests / name).parent.mkdir(parents=True, exist_ok=True)
            (self.tests / name).write_text(HEAD + source)

    def start(self, *arguments, python=(sys.executable,), **env):
        command = [*python, self.tests / "gpu_check.py", *arguments]
        return subprocess.Popen(command, env=os.environ | env)

    @property
    def report(self):
        return self._report.read_text() if self._report.exists() else ""

    def part(self, name):
        (row,) = (line for line in self.report.splitlines() if line.startswith(f"| {name} |"))
        _, state, _, notes = (cell.strip() for cell in row.strip("|").split("|"))
        return state, notes

    def pids(self):
        return map(int, (self.tests / "pids").read_text().split())


@pytest.fixture
def checkout(tmp_path):
    stand_in().require()
    return Checkout(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("pretend", "cause"), [(False, "finds no GPU"), (True, "does no arithmetic")])
def test_a_missing_gpu_is_a_failure(checkout, pretend, cause):
    python = [*(stand_in().launcher if pretend else []), sys.executable]

    assert checkout.start(python=python, CUDA_VISIBLE_DEVICES="0" if pretend else "").wait() == 1
    assert checkout.report.startswith("# GPU check: FAILED") and cause in checkout.report
    assert checkout.part("bench") == ("not run", "")


@pytest.mark.slow
def test_it_goes_on_after_each_kind_of_failure(checkout):
    parts = "eager", "resources", "ipc", "compile", "rest", "ordering"

    assert checkout.start("--stand-in", "--limit", "10", *parts).wait() == 1
    assert [checkout.part(name) for name in parts] == [
        ("failed", "1 failed, 1 passed"),
        ("failed", "1 unfinished, 1 not run; stopped after 10 s"),
        ("failed", "1 skipped; nothing ran"),
        ("failed", "nothing ran"),
        ("failed", "1 failed, 1 passed"),
        ("passed", "2 passed"),
    ]
    for words in "No GPU ran", "loaded eagerly", "needs a real GPU", "no_such_module", "test_in_no_part":
        assert words in checkout.report
    until_gone(*checkout.pids(), seconds=0)


@pytest.mark.slow
def test_the_report_is_current_while_it_runs_and_a_signal_ends_everything(checkout):
    with checkout.start("--stand-in", "ordering", "resources", "bench") as process:
        try:
            deadline = time.monotonic() + 120
            while not ((checkout.tests / "pids").exists() and "test_hangs" in checkout.report):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            assert "UNFINISHED" in checkout.report and checkout.part("ordering")[0] == "passed"
        finally:
            process.terminate()

    assert process.returncode == 128 + signal.SIGTERM
    assert "Stopped by SIGTERM" in checkout.report and checkout.part("bench")[0] == "not run"
    until_gone(*checkout.pids(), seconds=0)


def test_missing_packages_are_named_with_the_command_that_fetches_them(checkout):
    assert checkout.start(python=[sys.executable, "-S"], PYTHONPATH="").wait() == 1
    assert "pip download" in checkout.report and "-d .whl ipykernel ipython ipywidgets" in checkout.report


def test_wheels_are_unpacked_only_if_something_is_missing(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "toy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy_module.py", "")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(gpu_check, "NEEDED", {"json": "json"})
    gpu_check.supply(tmp_path, tmp_path / "site")
    assert not (tmp_path / "site").exists()

    gpu_check.NEEDED["toy_module"] = "toy"
    gpu_check.supply(tmp_path, tmp_path / "site")
    assert gpu_check.missing() == []


@pytest.mark.parametrize(
    "arguments", [["nothing"], ["--limit", "0"], ["--wheels", "no/folder"], ["--report", "no/folder/report"]]
)
def test_bad_arguments_are_refused(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        gpu_check.parse(arguments)

    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_every_part_has_its_files():
    files = [file for part in gpu_check.PARTS.values() for file in part.files.split()]
    assert [file for file in files if not (TESTS / file).exists()] == []


@pytest.mark.slow
def test_the_gpu_tests_are_collected_without_the_other_tests_packages():
    absent = "playwright nbval papermill ray pexpect build hatchling".split()
    # IPython itself asks for pexpect on some versions.
    hide = f"import sys, IPython, pytest; sys.modules.update(dict.fromkeys({absent}))"
    run = "sys.exit(pytest.main('-m gpu --collect-only -q -p pytest_timeout -p xdist.plugin'.split()))"
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-c", f"{hide}; {run}"]
    result = subprocess.run(command, cwd=TESTS.parent, env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout[-3000:] + result.stderr
    assert "workers/test_workers_ipc.py" in result.stdout
