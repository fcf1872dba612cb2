"""Instruments for the cells of a test. This module runs inside the kernel."""

import json
import operator
import os
import time
from functools import partial
from pathlib import Path

__all__ = ["busy", "calls", "gate", "meet", "stuck"]

_trace_position = 0


def meet(place: str = "here", parties: int = 2, seconds: float = 40) -> None:
    """Return once `parties` cells are at this place together, in any processes; raise if they never are."""
    if os.environ.get("PROBE_SEQUENTIAL"):
        return
    arrivals = Path(os.environ["PROBE_GATES"], f"{place}.meeting")
    deadline = time.monotonic() + seconds
    with open(arrivals, "ab", buffering=0) as file:
        file.write(b".")
        needed = -(-file.tell() // parties) * parties
        while (status := os.fstat(file.fileno())).st_size < needed:
            if time.monotonic() > deadline or not status.st_nlink:
                arrivals.unlink(missing_ok=True)  # whoever comes later has not met this cell
                raise TimeoutError(f"cells did not overlap at {place!r}")
            time.sleep(0.002)


def gate(name: str = "gate", seconds: float = 90) -> None:
    """Stay here, running Python instructions, until the test opens this gate."""
    folder = Path(os.environ["PROBE_GATES"])
    deadline = time.monotonic() + seconds
    (folder / f"{name}.reached").touch()
    while not (folder / f"{name}.open").exists():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gate {name!r} was never opened")
        time.sleep(0.005)


def stuck(name: str = "gate") -> None:
    """Like `gate`, but inside one C call, where a cancellation cannot reach the thread."""
    folder = Path(os.environ["PROBE_GATES"])
    os.mkfifo(folder / f"{name}.pipe")
    pipe = os.open(folder / f"{name}.pipe", os.O_RDWR)
    try:
        # No Python instruction may run between announcing the arrival and blocking.
        list(map(operator.call, [partial(os.mkdir, folder / f"{name}.reached"), partial(os.read, pipe, 1)]))
    finally:
        os.close(pipe)


def busy(seconds: float) -> None:
    """Keep the current CUDA stream busy for at least this long, without blocking the host."""
    import torch

    cycles_per_second = 1e9 if "NOGPU_TRACE" in os.environ else 3.5e9  # above any real GPU's clock
    torch.cuda._sleep(int(seconds * cycles_per_second))


def calls() -> list[dict]:
    """The CUDA calls that the stand-in has seen since this was last called. A real GPU lists none."""
    global _trace_position
    with open(os.environ.get("NOGPU_TRACE", os.devnull), "rb") as trace:
        trace.seek(_trace_position)
        whole_lines = trace.read().rpartition(b"\n")[0]
    _trace_position += len(whole_lines) + bool(whole_lines)
    return [json.loads(line) for line in whole_lines.splitlines()]


def forget() -> None:
    """Release whoever is still at a meeting place, and drop the calls seen so far."""
    for arrivals in Path(os.environ["PROBE_GATES"]).glob("*.meeting"):
        arrivals.unlink(missing_ok=True)
    calls()
