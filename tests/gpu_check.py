"""Run the tests that need a real GPU, then `gpucells bench`, and write one report.

It needs no network, no build and no install of gpucells. See docs/hardware.md.
"""

import argparse
import contextlib
import importlib
import importlib.util
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.check_report import Report, Result, read_tests

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent
MARK = "GPUCELLS_CHECK"
PASSED, FAILED, SIGNALLED = 0, 1, 128

NEEDED = {  # distributions, by module
    "ipykernel": "ipykernel",
    "IPython": "ipython",
    "ipywidgets": "ipywidgets",
    "jupyter_client": "jupyter-client",
    "nbclient": "nbclient",
    "nbformat": "nbformat",
    "platformdirs": "platformdirs",
    "cloudpickle": "cloudpickle",
    "hypothesis": "hypothesis",
    "numpy": "numpy",
    "psutil": "psutil",
    "pynvml": "nvidia-ml-py",
    "pytest": "pytest",
    "pytest_timeout": "pytest-timeout",
}


@dataclass(frozen=True)
class Part:
    about: str
    files: str = ""  # patterns, from this folder


_ORDERING = """
    cuda/test_cuda_events.py kernel/test_cases.py cuda/test_cuda_streams.py cuda/hardware/test_loading.py
"""
PARTS = {
    "ordering": Part("events, holds, streams and the small notebooks", _ORDERING),
    "arithmetic": Part(
        "training, loaders, CuPy, extension kernels and the examples",
        "cuda/hardware/test_arithmetic.py cuda/hardware/test_kernels.py cuda/hardware/test_examples.py",
    ),
    "resources": Part(
        "meters, --mem, --mem-limit, out of memory, --sms, NVML", "cuda/hardware/test_resources.py"
    ),
    "ipc": Part("workers that share the kernel's memory", "workers/test_workers_ipc.py"),
    "compile": Part("compiled models and a captured training step", "cuda/hardware/test_compiled.py"),
    "graphs": Part(
        "torch.compile and CUDA graphs beside other cells",
        "cuda/test_cuda_captures.py cuda/test_cuda_graphs.py",
    ),
    "rest": Part("every real-GPU test that is in no other part"),
    "eager": Part("the ordering tests under CUDA_MODULE_LOADING=EAGER", _ORDERING),
    "bench": Part("gpucells bench"),
}


class CannotStart(Exception):
    pass


class Signalled(BaseException):
    pass


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<11} {part.about}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all")
    add("--report", type=Path, default=ROOT / "gpu-check.md", metavar="FILE", help="default: gpu-check.md")
    add("--wheels", type=Path, metavar="FOLDER", help="unpacked if a package is missing; default: .whl")
    add("--limit", type=float, default=480, metavar="SECONDS", help="for each part; default: 480")
    add("--stand-in", action="store_true", help="rehearse on the stand-in driver and the CPU, with no GPU")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if not options.limit > 0:
        parser.error("--limit must be more than 0")
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"--wheels: {options.wheels} is no folder")
    if options.report.is_dir() or not os.access(options.report.absolute().parent, os.W_OK):
        parser.error(f"--report: cannot write {options.report}")
    return options


def missing() -> list[str]:
    importlib.invalidate_caches()
    return [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]


def supply(wheels: Path, site: Path) -> None:
    """Where a package is missing, use all of the wheels, because they were chosen to go together."""
    if missing():
        for wheel in sorted(wheels.glob("*.whl")):
            try:
                with zipfile.ZipFile(wheel) as archive:
                    archive.extractall(site)
            except zipfile.BadZipFile:
                raise CannotStart(f"{wheel} is damaged. Download it again.") from None
        sys.path.insert(0, str(site))
    if names := " ".join(missing()):
        tags = " ".join(f"--platform manylinux{tag}_{platform.machine()}" for tag in ("_2_34", "_2_28", 2014))
        raise CannotStart(
            f"These packages are missing: {names}. Install them, or run this where there is a network "
            f"and copy the folder to {wheels}:\n\n    pip download --only-binary=:all: --python-version "
            f"{sys.version_info.major}.{sys.version_info.minor} {tags} -d {wheels.name} {names}"
        )


def files_of(part: Part) -> list[str]:
    return [str(path) for pattern in part.files.split() for path in sorted(TESTS.glob(pattern))]


def commit() -> str:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return "unknown"


class Check:
    def __init__(self, options: argparse.Namespace, report: Report, scratch: Path) -> None:
        self._options, self._report, self._scratch = options, report, scratch
        self._launcher = [sys.executable, str(TESTS / "nogpu" / "run")] if options.stand_in else []
        paths = [str(ROOT), str(scratch / "site"), os.getenv("PYTHONPATH")]
        self._env = os.environ | {
            MARK: uuid.uuid4().hex,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_ADDOPTS": "",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # the machine's plugins have not been rehearsed
            "TMPDIR": str(scratch),  # so that a killed kernel leaves no files
        }

    def look_at_the_machine(self) -> None:
        supply(self._options.wheels or ROOT / ".whl", self._scratch / "site")
        kind = "stand-in" if self._options.stand_in else "real"
        command = [sys.executable, str(TESTS / "harness" / "inside" / "card.py"), kind, *NEEDED, "torch"]
        status, out, errors = self._capture([*self._launcher, *command], {}, seconds=180)
        if status != 0:
            raise CannotStart(
                f"Looking for the GPU {'hung' if status is None else 'failed'}. {errors[-1000:]}"
            )
        facts, problem = json.loads(out.splitlines()[-1])
        if self._options.stand_in and "card" in facts:
            facts["card"] = "none; the stand-in poses as " + facts["card"]
            facts["driver"] = "none"
        self._report.facts |= facts
        if problem:
            raise CannotStart(problem)

    def run(self, name: str, result: Result) -> None:
        print(f"\n== {name}: {PARTS[name].about}", flush=True)
        began = time.monotonic()
        result.state = "unfinished"

        def update() -> None:
            result.seconds = time.monotonic() - began
            self._report.save()

        status = self._bench(result, update) if name == "bench" else self._tests(name, result, update)
        counts = result.counts
        if status is None:
            result.problem = f"stopped after {self._options.limit:g} s"
        elif name != "bench" and not (counts["passed"] or counts["failed"] or counts["unfinished"]):
            result.problem = "nothing ran"
        elif (status and not counts["failed"]) or counts["unfinished"] or counts["not run"]:
            result.problem = f"ended with status {status}"
        result.state = "failed" if result.problem or counts["failed"] else "passed"
        update()

    def _tests(self, name: str, result: Result, update: Callable[[], None]) -> int | None:
        results = self._scratch / f"{name}.jsonl"
        results.touch()
        command = [sys.executable, "-m", "pytest", "-p", "harness.check_plugin", f"--results={results}"]
        command += "-p pytest_timeout -p no:cacheprovider --continue-on-collection-errors".split()
        command += "-v -o verbosity_assertions=0 --tb=short --no-header --no-summary".split()
        env = {"CUDA_MODULE_LOADING": "EAGER" if name == "eager" else "LAZY"}
        if name == "eager":  # under which each kernel takes many seconds to start
            command.append("--reused-kernels-only")
        if self._options.stand_in:
            command.append("--rehearse")
            env["CUDA_VISIBLE_DEVICES"] = ""  # so that no GPU runs, even if there is one
        if name == "rest":
            others = [file for part in PARTS.values() for file in files_of(part)]
            command += [str(TESTS), *(f"--ignore={path}" for path in [TESTS / "e2e" / "browser", *others])]
        elif files := files_of(PARTS[name]):
            command += files
        else:
            return 0

        def read() -> None:
            result.tests = read_tests(results)
            update()

        return self._execute(command, env, self._options.limit, read)

    def _bench(self, result: Result, update: Callable[[], None]) -> int | None:
        profile = self._scratch / "ipython"
        command = [*self._launcher, sys.executable, "-m", "gpucells", "bench", "--rounds"]
        if self._options.stand_in:
            (startup := profile / "profile_default" / "startup").mkdir(parents=True)
            (startup / "stand_in.py").write_text(
                "import nogpu_cupy, torch\ntorch.backends.cudnn.enabled = False"
            )
        command += ["1", "--quick"] if self._options.stand_in else ["3"]
        status, out, errors = self._capture(
            command, {"IPYTHONDIR": str(profile)}, self._options.limit, update
        )
        result.output = out[-4000:] + (errors[-1000:] if status != 0 else "")
        print(result.output, flush=True)
        return status

    def _capture(
        self, command: list[str], env: dict[str, str], seconds: float, tick: Callable[[], None] = lambda: None
    ) -> tuple[int | None, str, str]:
        if self._options.stand_in:
            env = env | {"CUDA_VISIBLE_DEVICES": "0", "NOGPU_DEVICES": "16384"}
        paths = self._scratch / "out", self._scratch / "errors"
        with open(paths[0], "wb") as out, open(paths[1], "wb") as errors:
            status = self._execute(command, env, seconds, tick, stdout=out, stderr=errors)
        return status, *(path.read_text("utf-8", "replace") for path in paths)

    def _execute(
        self, command: list[str], env: dict[str, str], seconds: float, tick: Callable[[], None], **output
    ) -> int | None:
        """The exit status, or None if the time ran out. None of its processes is left."""
        deadline = time.monotonic() + seconds
        process = subprocess.Popen(
            command, cwd=TESTS, env=self._env | env, stdin=subprocess.DEVNULL, **output
        )
        try:
            while time.monotonic() < deadline:
                tick()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(1)
            return None
        finally:
            process.kill()
            process.wait()
            self._end_the_others()
            tick()

    def _end_the_others(self) -> None:
        """Kernels and workers start sessions of their own, so they are known by what they inherited."""
        import psutil

        deadline = time.monotonic() + 20  # freeing a full GPU takes a while, and the next part needs it
        left: set[psutil.Process] = set()
        while time.monotonic() < deadline:
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error, OSError):
                    if process in left and process.status() == psutil.STATUS_ZOMBIE:
                        left.remove(process)
                    elif process.environ().get(MARK) == self._env[MARK]:
                        process.kill()
                        left.add(process)
            if not (left := {process for process in left if process.is_running()}):
                return
            time.sleep(0.05)


def _raise(number: int, frame: object) -> None:
    raise Signalled(number)


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    report = Report(options.report, options.stand_in, {name: Result() for name in options.parts or PARTS})
    report.facts = {
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        "commit": commit(),
        "host": f"{platform.system()} {platform.release()}, {os.cpu_count()} cores",
        "Python": platform.python_version(),
    }
    report.save()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, _raise)
    status = None
    try:
        with tempfile.TemporaryDirectory(prefix="check-", ignore_cleanup_errors=True) as scratch:
            check = Check(options, report, Path(scratch))
            check.look_at_the_machine()
            for name, result in report.parts.items():
                check.run(name, result)
    except CannotStart as error:
        report.problem = str(error)
    except Signalled as error:
        report.problem = f"Stopped by {signal.Signals(error.args[0]).name}."
        status = SIGNALLED + error.args[0]
    report.save()
    print(f"\n{report.summary()}\n\nThe report is in {report.path}")
    return status or (PASSED if report.verdict == "passed" else FAILED)


if __name__ == "__main__":
    sys.exit(main())
