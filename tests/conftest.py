import importlib.util
import os

import pytest
from harness.leftovers import Leftovers
from harness.machines import REAL_GPU, any_gpu, on, stand_in
from harness.pool import KernelPool
from harness.selection import SELECTIONS, Selection

pytest.register_assert_rewrite("harness.tasks")

# The CUDA tests must be able to run where only pytest and the kernel's packages are installed.
collect_ignore = [] if importlib.util.find_spec("playwright") else ["e2e/browser"]


def pytest_addoption(parser):
    parser.addoption("--select", choices=SELECTIONS, help="run a part of the tests: see harness/selection.py")


def pytest_configure(config):
    if name := config.getoption("select"):
        config.pluginmanager.register(Selection(SELECTIONS[name]))


def pytest_report_header():
    return ["playwright is not installed, so the browser tests are left out"] if collect_ignore else []


@pytest.fixture(scope="session", autouse=True)
def _nothing_is_left():
    """Made first and so ended last, in each process of a parallel run."""
    leftovers = Leftovers(os.getpid())
    os.environ.update(leftovers.environment)
    yield
    # A real driver may keep files of its own there, which a killed kernel cannot remove.
    left = [each for each in leftovers.close() if not each.startswith("/dev/shm/cuda.")]
    assert not left, "the tests left these behind:\n" + "\n".join(left)


@pytest.fixture(scope="session")
def kernels():
    pool = KernelPool()
    yield pool
    pool.close()


@pytest.fixture
def kernel(kernels):
    """A reused kernel that sees no GPU, with gpucells loaded and the probes imported."""
    with kernels.lend() as kernel:
        yield kernel


@pytest.fixture
def fresh_kernel(kernels):
    """As `kernel`, but it has run nothing else and is thrown away afterwards."""
    with kernels.lend(fresh=True) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def _kernel_with_workers(kernels):
    with kernels.lend(fresh=True) as kernel:
        yield kernel


@pytest.fixture
def worker_kernel(_kernel_with_workers, tmp_path):
    """As `kernel`, but gpucells stays loaded throughout a module, so that its workers stay warm."""
    kernel = _kernel_with_workers
    kernel.run(f"import os; os.chdir({str(tmp_path)!r})")
    yield kernel
    kernel.gates.open_all()
    kernel.run("%gpucancel --all")
    kernel.submit("%gpuwait")
    kernel.run("%reset -f\n__spec__ = None")  # which multiprocessing needs unless it forks
    kernel.run("%config GPUCells.rng = 'exact'\nfrom probe import *\n__import__('probe').forget()")
    kernel.look("__import__('cleanup').freeze()")
    kernel.gates.forget()
    kernel.page.cells.clear()


@pytest.fixture(params=on(*any_gpu()))
def gpu_machine(request):
    """Runs the test on the stand-in, and again on a real GPU where there is one."""
    return request.param


@pytest.fixture
def gpu_kernel(kernels, gpu_machine):
    with kernels.lend(gpu_machine) as kernel:
        yield kernel


@pytest.fixture
def fresh_gpu_kernel(kernels, gpu_machine):
    with kernels.lend(gpu_machine, fresh=True) as kernel:
        yield kernel


@pytest.fixture(params=on(stand_in()))
def stand_in_kernel(kernels, request):
    """For tests that read the driver's trace."""
    with kernels.lend(request.param) as kernel:
        yield kernel


@pytest.fixture(params=on(REAL_GPU))
def real_gpu_kernel(kernels, request):
    """For tests that need kernels to compute."""
    with kernels.lend(request.param) as kernel:
        yield kernel
