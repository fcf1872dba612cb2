"""For tests that share one loaded kernel, and so its workers, each of which takes seconds to start."""

import contextlib
from collections.abc import Iterator

from harness.kernel import Kernel


@contextlib.contextmanager
def one_turn(kernel: Kernel) -> Iterator[Kernel]:
    """Afterwards the test's tasks have ended and its variables are gone."""
    before = set(kernel.look("list(globals())"))
    yield kernel
    kernel.gates.open_all()
    kernel.submit("%gpuwait")
    kernel.gates.forget()
    if names := [name for name in kernel.look("list(globals())") if name not in before and name[0] != "_"]:
        kernel.run(f"del {', '.join(names)}")
    kernel.run("_ = __import__('gc').collect(), torch.cuda.empty_cache()")
