"""The Python calls. IPython is imported only once the extension is loaded."""

from __future__ import annotations

import contextlib
import sys
from typing import TYPE_CHECKING, Any

from gpucells.model.context import current_task
from gpucells.model.devices import DeviceInfo
from gpucells.model.errors import BadRequest
from gpucells.model.snapshots import TaskInfo

if TYPE_CHECKING:
    import torch

    from gpucells.jupyter.session import Session


def _loaded() -> Session | None:
    return getattr(sys.modules.get("gpucells.jupyter.extension"), "session", None)


def _session() -> Session:
    if (session := _loaded()) is None:
        raise BadRequest("gpucells is not loaded. Run `%load_ext gpucells` first.")
    return session


def device() -> torch.device:
    """The device of the current task, or else the notebook's. It is the CPU where there is no GPU."""
    import torch

    if (running := current_task()) and running.device:
        return torch.device(running.device)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def devices() -> tuple[DeviceInfo, ...]:
    """Every GPU, each followed by its MIG slices. A figure that is unknown is None. It never starts CUDA."""
    if session := _loaded():
        return session.runtime.shielded(session.runtime.core.inventory.devices)
    from gpucells.cuda.devices.inventory import Inventory

    with contextlib.closing(Inventory()) as inventory:
        return inventory.devices()


def tasks() -> tuple[TaskInfo, ...]:
    """A snapshot of every run that is remembered, oldest first."""
    return session.runtime.shielded(session.runtime.snapshots) if (session := _loaded()) else ()


def task(name: str) -> TaskInfo:
    """A snapshot of the newest run of a task. An unnamed one goes by its execution count."""
    runtime = _session().runtime
    return runtime.shielded(lambda: runtime.snapshot(runtime.find(name)))


def wait(*names: str, timeout: float | None = None) -> None:
    """Wait for these tasks, or all, and raise any failure that is still unseen.

    After `timeout` seconds it raises TimeoutError, and the tasks go on.
    """
    _session().wait(names, timeout)


def cancel(*names: str) -> None:
    """Stop these tasks at their next Python instruction. It does not wait for them to unwind."""
    runtime = _session().runtime
    if not names:
        raise BadRequest("Name the tasks to cancel. To cancel them all, run `%gpucancel --all`.")
    runtime.shielded(lambda: runtime.cancel([runtime.find(name) for name in names]))


def peek(variable: str, task: str | None = None) -> Any:
    """A variable as it is right now, without waiting. It is the live object, and may be changing.

    It comes from the named task, or else from the newest unfinished task that has set it, or else
    from the notebook. A local of a function that a task is running counts too.
    """
    session = _session()
    if not isinstance(variable, str):
        raise TypeError('Give the name of the variable, as in gpucells.peek("losses").')
    value = session.runtime.peek(variable, task)
    if cell := session.gate.cell:
        cell.held.append(value)
    return value
