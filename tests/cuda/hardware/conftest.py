import functools
import shutil
import subprocess
from pathlib import Path

import pytest
from harness.machines import CPU, REAL_GPU, any_gpu, on

from hardware.twins import Lender

LOAD_EXTENSION = """
    import ctypes, torch
    def extension(name, *arguments):
        status = getattr(ctypes.CDLL({path!r}), name)(*arguments)
        assert status == 0, f"CUDA error {{status}}"
    def pointer(tensor):
        return ctypes.c_void_p(tensor.data_ptr())
"""


@pytest.fixture(scope="session")
def load_extension(tmp_path_factory):
    """Gives a kernel `extension(name, *arguments)`, which calls a function of kernels.cu."""

    @functools.cache
    def build(*flags):
        if not (nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")):
            pytest.skip("needs nvcc")
        library = tmp_path_factory.mktemp("extension") / "kernels.so"
        source = Path(__file__).with_name("kernels.cu")
        command = [nvcc, "-shared", "-Xcompiler=-fPIC", *flags, source, "-o", library]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return str(library)

    def load(kernel):
        major, minor = kernel.look("__import__('torch').cuda.get_device_capability()")
        # The stand-in can replace only a shared runtime. A static one need not match torch's.
        runtime = "static" if kernel.machine == REAL_GPU else "shared"
        kernel.run(LOAD_EXTENSION.format(path=build(f"-arch=sm_{major}{minor}", f"-cudart={runtime}")))

    return load


ON_THE_CPU = pytest.param(CPU, id=CPU.name, marks=pytest.mark.xdist_group("twins"))  # one pair for all


@pytest.fixture(scope="module", params=[ON_THE_CPU, *on(*any_gpu())])
def _lender(kernels, request):
    lender = Lender(kernels, request.param, request.module.SETUP)
    yield lender
    lender.close()


@pytest.fixture
def twins(_lender, request):
    """Two deterministic kernels that have run the module's SETUP, on each machine in turn."""
    failures = request.session.testsfailed
    yield _lender.lend()
    if request.session.testsfailed > failures:  # a hang or a sticky error must not fail the next test too
        _lender.close()
