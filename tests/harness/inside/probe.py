"""Instruments for the cells of a test. This module runs inside the kernel."""

import json
import operator
import os
import sys
import threading
import time
import traceback
from functools import partial
from pathlib import Path

__all__ = ["busy", "calls", "gate", "lag", "meet", "stuck"]

_trace_position = 0
_lagging: list[int] = []
_lag_ended = threading.Condition()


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
    while not ((folder / f"{name}.open").exists() or (folder / "all").exists()):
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


def lag(seconds: float = 10) -> None:
    """Let every cell that can overtake this one do so. Of several that lag, the last to come goes on first.

    Returns once the kernel is held up in a cell and all its other threads sleep, so send a cell that waits,
    such as %gpuwait. Beside a thread that never sleeps, it returns after `seconds`.
    """
    if os.environ.get("PROBE_SEQUENTIAL"):
        return
    if sys.platform != "linux" or os.getenv("JPY_PARENT_PID") != str(os.getppid()):  # not the kernel itself
        time.sleep(0.2)
        return
    me, deadline = threading.get_native_id(), time.monotonic() + seconds
    _lagging.append(me)
    try:
        while time.monotonic() < deadline:
            with _lag_ended:
                _lag_ended.wait_for(lambda: _lagging[-1] == me, seconds)
            before = _sleepers(me)
            time.sleep(0.001 if before else 0.01)
            if before and _in_a_cell() and _sleepers(me) == before and _lagging[-1] == me:
                return
    finally:
        with _lag_ended:
            _lagging.remove(me)
            _lag_ended.notify_all()


def _in_a_cell() -> bool:
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    return any(frame.f_code.co_name == "do_execute" for frame, _ in stack)


def _sleepers(me: int) -> dict[str, list[str]] | None:
    """How often each other thread has been on a core, or None if one is running or waits for a core."""
    found = {}
    for thread in set(os.listdir("/proc/self/task")) - {str(me)}:
        try:
            status = Path(f"/proc/self/task/{thread}/status").read_text()
        except OSError:  # it has just ended
            return None
        if "State:\tS" not in status:
            return None
        found[thread] = [line for line in status.splitlines() if "ctxt_switches" in line]
    return found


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
