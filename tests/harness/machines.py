"""The hardware that a test's process sees: none, the stand-in driver, or a real GPU."""

import functools
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pynvml
import pytest

NOGPU = Path(__file__).resolve().parents[1] / "nogpu"
INSIDE = Path(__file__).resolve().parent / "inside"
IN_GPU_CHECK = "GPUCELLS_CHECK" in os.environ
# The modules that stand for code which gpucells cannot see, and is told to trust.
INSTRUMENTS = """
    probe card ctypes nogpu_cupy overview_probes capturing holding leaving_open measuring sampling slow_backend
    unseen
""".split()


@dataclass(frozen=True)
class Machine:
    name: str
    pretend_gpus: str | None = None  # as in NOGPU_DEVICES

    @property
    def launcher(self) -> list[str]:
        """What goes before a command to run it on this machine."""
        return [] if self.pretend_gpus is None else [sys.executable, str(NOGPU / "run")]

    def environment(self, folder: Path) -> dict[str, str]:
        """The environment of a process that may import the probes and keeps its files in `folder`."""
        (folder / "gates").mkdir(exist_ok=True)
        profile = folder / "ipython" / "profile_default"
        profile.mkdir(parents=True, exist_ok=True)
        (profile / "ipython_config.py").write_text(f"c.GPUCells.assume_safe = {INSTRUMENTS}")
        env = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(INSIDE), str(NOGPU), os.getenv("PYTHONPATH")])),
            "IPYTHONDIR": str(folder / "ipython"),
            "GPUCELLS_CACHE_DIR": str(folder / "cache"),
            "PROBE_GATES": str(folder / "gates"),
            "OMP_NUM_THREADS": "1",
        }
        env.pop("MPLBACKEND", None)
        env.pop("PYTEST_CURRENT_TEST", None)  # ipykernel captures less output when it sees this
        if self.pretend_gpus is not None:
            (folder / "trace").touch()
            env.pop("CUDA_VISIBLE_DEVICES", None)
            env.update(NOGPU_DEVICES=self.pretend_gpus, NOGPU_TRACE=str(folder / "trace"))
        elif self == CPU:
            env["CUDA_VISIBLE_DEVICES"] = ""
        return env

    def prepare_notebooks(self, folder: Path) -> None:
        """For those that were written for a real GPU, and run with `environment(folder)`."""
        if self.pretend_gpus:
            startup = folder / "ipython" / "profile_default" / "startup"
            startup.mkdir(parents=True)
            (startup / "stand_in.py").write_text(
                "import nogpu_cupy, torch\ntorch.backends.cudnn.enabled = False"
            )

    def require(self) -> None:
        """End the test here if this machine cannot be had."""
        if self == REAL_GPU and not has_real_gpu():
            pytest.skip("needs a real GPU")
        if self.pretend_gpus is None:
            return
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            pytest.skip("the stand-in driver needs Linux on x86-64")
        if problem := _stand_in_problem():
            # Without a real GPU, a skip would leave the CUDA path untested and the suite green.
            (pytest.skip if has_real_gpu() else pytest.fail)(f"cannot build the stand-in driver: {problem}")


CPU = Machine("cpu")
REAL_GPU = Machine("real-gpu")


def stand_in(gpus: str = "4096") -> Machine:
    return Machine("stand-in", gpus)


def any_gpu(pretend_gpus: str = "4096") -> list[Machine]:
    """The stand-in, and the real GPU too where there is one, or where gpu_check.py asks for its tests."""
    return [stand_in(pretend_gpus), *([REAL_GPU] if IN_GPU_CHECK or has_real_gpu() else [])]


def marks(machine: Machine) -> list[pytest.MarkDecorator]:
    """GPU tests share one pytest worker, so that they also share their kernels."""
    return [] if machine == CPU else [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]


def on(*machines: Machine) -> list:
    """Parameters for a test or fixture. gpu_check.py tells the machine from the id."""
    return [pytest.param(machine, id=machine.name, marks=marks(machine)) for machine in machines]


@functools.cache
def has_real_gpu() -> bool:
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount() > 0 and os.getenv("CUDA_VISIBLE_DEVICES") != ""
    except pynvml.NVMLError:
        return False


@functools.cache
def _stand_in_problem() -> str:
    result = subprocess.run([*stand_in().launcher, "true"], capture_output=True, text=True)
    return result.stderr if result.returncode else ""
