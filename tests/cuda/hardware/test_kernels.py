"""Kernels that know nothing of torch's streams, and launch on stream 0."""

import importlib.util

import pytest
from harness.machines import CPU, REAL_GPU, on

from hardware.twins import run_all, task

pytestmark = pytest.mark.slow

VALUES = """
    def filled(value):
        return torch.full((1000,), value, dtype=torch.int32).to(device)
    def values(*tensors):
        return [tensor.cpu().unique().tolist() for tensor in tensors]
    x, two = filled(1), filled(2)
    launch(filled(0), filled(0), x, 0)  # a first launch loads the module, which may wait for the device
    values(x)
"""
EXTENSION = """
    import os
    device = "cuda"
    def launch(out, copy, source, delay):
        arguments = pointer(out), pointer(copy), pointer(source), len(source), ctypes.c_longlong(delay)
        if "NOGPU_TRACE" in os.environ:  # where the kernel takes no time
            with torch.cuda.stream(torch.cuda.default_stream()):
                busy(delay / 2e9)
        extension("launch_triple", *arguments)
"""
NUMBA = """
    import numpy, torch
    vars(numpy).setdefault("row_stack", numpy.vstack)  # numba-cuda 0.30 needs it, and numpy 2.5 dropped it
    from numba import cuda

    @cuda.jit
    def triple(out, copy, source, delay):
        at = cuda.grid(1)
        if at < source.size:
            value = source[at]
            for _ in range(delay // 2_000_000):
                cuda.nanosleep(1_000_000)
            out[at], copy[at] = 3 * value, value

    def launch(out, copy, source, delay):
        triple[4, 256](wrap(out), wrap(copy), wrap(source), delay)
"""
NUMBA_ON_A_GPU = "device, wrap = 'cuda', lambda tensor: cuda.as_cuda_array(tensor)"
NUMBA_SIMULATED = """
    import os
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    device, wrap = "cpu", lambda tensor: tensor.numpy()
    def busy(seconds):
        pass
"""
SLOW = 1_000_000_000  # cycles: about half a second


def check_a_launch_follows_the_tasks_work(kernel):
    body = "out, copy = filled(0), filled(0)\nbusy(0.5)\nx.copy_(two)\nlaunch(out, copy, x, 0)"
    run_all(kernel, task(f"{body}\nseen = values(out, copy)"))

    expect(kernel, "seen")


def check_the_tasks_work_follows_a_launch(kernel, delay):
    body = f"out, copy = filled(0), filled(0)\nlaunch(out, copy, two, {delay})"
    run_all(kernel, task(f"{body}\nseen = values(out, copy)"))

    expect(kernel, "seen")


def check_the_next_task_follows_a_launch(kernel, delay):
    run_all(
        kernel,
        task(f"meet()\nout, copy = filled(0), filled(0)\nlaunch(out, copy, two, {delay})"),
        task("meet()\nlater = values(out, copy)"),
    )

    expect(kernel, "later")


def expect(kernel, name):
    tripled, copied = kernel.look(name)
    assert copied == [2]
    assert tripled == [6 if kernel.machine in (CPU, REAL_GPU) else 0]


class TestExtension:
    @pytest.fixture
    def kernel(self, gpu_kernel, load_extension):
        load_extension(gpu_kernel)
        run_all(gpu_kernel, EXTENSION, VALUES)
        return gpu_kernel

    def test_a_launch_follows_the_tasks_work(self, kernel):
        check_a_launch_follows_the_tasks_work(kernel)

    def test_the_tasks_work_follows_a_launch(self, kernel):
        check_the_tasks_work_follows_a_launch(kernel, SLOW)

    def test_the_next_task_follows_a_launch(self, kernel):
        check_the_next_task_follows_a_launch(kernel, SLOW)


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
@pytest.mark.parametrize("machine", on(CPU, REAL_GPU))
def test_numba(kernels, machine):
    """On the CPU, numba's simulator runs the kernel."""
    with kernels.lend(machine, fresh=True) as kernel:
        run_all(kernel, NUMBA_SIMULATED if machine == CPU else NUMBA_ON_A_GPU, NUMBA, VALUES)
        delay = 0 if machine == CPU else SLOW

        check_a_launch_follows_the_tasks_work(kernel)
        check_the_tasks_work_follows_a_launch(kernel, delay)
        check_the_next_task_follows_a_launch(kernel, delay)
