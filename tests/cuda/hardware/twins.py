"""Runs the same cells as tasks in one kernel, and top to bottom in another that has no gpucells."""

import contextlib
import re
import textwrap
from dataclasses import dataclass

from harness.kernel import Kernel
from harness.machines import CPU, REAL_GPU, Machine
from harness.pool import KernelPool

PATIENCE = 150  # seconds; a first call may compile

DETERMINISTIC = """
    import hashlib, os
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # deterministic cuBLAS insists on one
    import torch
    from torch import nn
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.enabled = {cudnn}
    torch.backends.cuda.enable_cudnn_sdp(False)  # its backward pass is not deterministic
    device = torch.device({device!r})

    def digest(tensors):
        parts = [tensor.detach().cpu().numpy().tobytes() for tensor in tensors]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:16]

    def generator_state():  # even the stand-in's advances as a GPU's does
        return digest([torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()])
"""


def task(body: str, options: str = "") -> str:
    return f"%%gputask {options}\n{textwrap.dedent(body).strip()}"


def run_all(kernel: Kernel, *sources: str) -> None:
    """As Run All does, and then until the tasks have ended."""
    cells = [kernel.send(source) for source in sources]
    if any(source.startswith("%%gputask") for source in sources):
        cells.append(kernel.send("%gpuwait"))
    kernel.wait(cells[-1], PATIENCE)
    for cell in cells:
        assert not cell.error, f"{cell.error}\n{cell.source}\n{cell.traceback}"


@dataclass
class Twins:
    machine: Machine
    ours: Kernel
    plain: Kernel

    @property
    def computes(self) -> bool:
        return self.machine in (CPU, REAL_GPU)

    def run(self, *sources: str) -> None:
        """The plain kernel goes first: if it fails, the fault is the test's."""
        run_all(self.plain, *(re.sub(r"\A%%gputask.*\n", "", source) for source in sources))
        run_all(self.ours, *sources)

    def run_apart(self, ours: str, plain: str) -> None:
        run_all(self.plain, plain)
        run_all(self.ours, ours)

    def look(self, expression: str) -> tuple:
        return self.ours.look(expression), self.plain.look(expression)


class Lender:
    """Keeps a pair of kernels, and starts another if asked again after closing."""

    def __init__(self, kernels: KernelPool, machine: Machine, setup: str) -> None:
        self._kernels, self._machine, self._setup = kernels, machine, setup
        self._stack = contextlib.ExitStack()
        self._twins: Twins | None = None

    def lend(self) -> Twins:
        self._twins = self._twins or self._start()
        return self._twins

    def close(self) -> None:
        self._twins = None
        self._stack.close()

    def _start(self) -> Twins:
        machine = self._machine
        lent = [self._kernels.lend(machine, fresh=True, plain=plain) for plain in (False, True)]
        twins = Twins(machine, *map(self._stack.enter_context, lent))
        settings = DETERMINISTIC.format(device="cpu" if machine == CPU else "cuda", cudnn=twins.computes)
        early = twins.ours.send(settings)  # so that the two import torch side by side
        run_all(twins.plain, settings, self._setup)
        run_all(twins.ours, self._setup)
        assert not early.error, early.traceback
        return twins
