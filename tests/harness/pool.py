"""Lends kernels to tests, and keeps them in between, because importing torch takes seconds."""

import contextlib
import shutil
from collections.abc import Iterator

from gpucells.model.free_threading import FREE_THREADED
from harness.kernel import Kernel
from harness.machines import CPU, Machine
from harness.outputs import Page

KEPT = 6  # each holds several hundred MiB


class KernelPool:
    def __init__(self) -> None:
        self._idle: dict[tuple[Machine, bool], Kernel] = {}

    @contextlib.contextmanager
    def lend(self, machine: Machine = CPU, *, fresh: bool = False, plain: bool = False) -> Iterator[Kernel]:
        """A kernel with the probes imported and gpucells loaded.

        A `fresh` one has run nothing else, and is not used again. A `plain` one has never seen gpucells.
        """
        machine.require()
        used = None if fresh else self._idle.pop((machine, plain), None)
        kernel = used or Kernel(machine, PROBE_SEQUENTIAL="1" if plain else "")
        try:
            kernel.run("from probe import *\n__import__('cleanup')" + (".freeze()" if used else ";"))
            if not plain:
                kernel.run("%load_ext gpucells")
            if FREE_THREADED:  # only the flag keeps it off, whatever the test imports
                gil = kernel.look("__import__('sys').flags.gil, __import__('sys')._is_gil_enabled()")
                assert gil == (0, False), "the GIL must stay off: run the tests with PYTHON_GIL=0"
            yield kernel
        finally:
            if not fresh and _cleaned(kernel):
                self._keep(kernel, plain)
            else:
                kernel.close()

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()

    def _keep(self, kernel: Kernel, plain: bool) -> None:
        if twin := self._idle.pop((kernel.machine, plain), None):
            twin.close()
        self._idle[kernel.machine, plain] = kernel
        if len(self._idle) > KEPT:
            self._idle.pop(next(iter(self._idle))).close()


def _cleaned(kernel: Kernel) -> bool:
    """Undo what a test did. False if the kernel is past that."""
    if not kernel.is_free:
        return False
    kernel.gates.open_for_good()
    try:
        source = f"__import__('cleanup').clean({str(kernel.folder)!r})"
        cell = kernel.wait(kernel.send(source, store_history=False), seconds=15)
        if cell.error.startswith("TaskFailed"):  # it did not run, because the test left a failure unseen
            kernel.send("%gpuwait", store_history=False)
            cell = kernel.wait(kernel.send(source, store_history=False), seconds=15)
    except (TimeoutError, RuntimeError):
        return False
    kernel.gates.forget()
    kernel.page = Page()
    shutil.rmtree(kernel.folder / "cache", ignore_errors=True)
    return cell.reply["status"] == "ok"
