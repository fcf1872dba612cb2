"""Show versions, GPUs and MIG slices, and why any cannot be used."""

from __future__ import annotations

import argparse
import contextlib
import json
import platform
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from jupyter_core.paths import jupyter_path

from gpucells.analysis.libraries.catalog import catalog
from gpucells.cuda.devices.inventory import Inventory
from gpucells.cuda.devices.nvml import Driver
from gpucells.model import free_threading
from gpucells.model.devices import DeviceInfo
from gpucells.model.units import size_text

_CUPY = ("cupy-cuda13x", "cupy-cuda12x", "cupy")
_GET_TORCH = "https://pytorch.org/get-started/locally/"
_GET_DRIVER = "If this machine has an NVIDIA GPU, install its driver. Start a container with `--gpus all`."
_NVML_PROBLEMS = {
    "LibraryNotFound": ("No NVIDIA driver was found.", _GET_DRIVER),
    "DriverNotLoaded": ("The NVIDIA driver is not loaded, or found no GPU.", _GET_DRIVER),
    "LibRmVersionMismatch": ("The NVIDIA driver was updated, but the old one is still loaded.", "Reboot."),
    "NoPermission": ("This user may not use the NVIDIA driver.", "Ask for access to /dev/nvidia*."),
    "ModuleNotFoundError": ("pynvml is not installed.", "Run `pip install nvidia-ml-py`."),
}
_SEE_SMI = "See what `nvidia-smi` says."
_UNHIDE = (
    "Unset it, or list the UUIDs that you want, before starting Jupyter. An invalid entry ends the list, "
    "and a repeat empties it. If a job scheduler set it, ask that for more GPUs."
)
_PARTITION = (
    "An administrator can create some with `nvidia-smi mig -cgi PROFILE -C`, "
    "or turn MIG off with `nvidia-smi -i GPU -mig 0`."
)
_NO_EXTENSION = (
    (
        "The JupyterLab extension is not installed, so cells have no badges and there is no sidebar. "
        "%gpudash works without it."
    ),
    (
        "Building it needs Node.js 20.19+ or 22.12+ and npm. With those, install gpucells again in "
        "JupyterLab's environment; `pip install -v .` shows the build's messages."
    ),
)
_DESCRIBE = (
    "Install a release that the description is for, or give `GPUCells.descriptions` one that you have "
    "checked against this release."
)

Problem = tuple[str, str]  # the cause, and the fix


@dataclass(frozen=True, slots=True)
class Torch:
    version: str | None = None  # None if it cannot be imported
    cuda: str | None = None  # None for a build without CUDA
    error: str | None = None  # why it could not be imported, or could not start CUDA


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def run(arguments: argparse.Namespace) -> int:
    torch = _start_torch()
    _import_as_training_does()
    with contextlib.closing(Inventory()) as inventory:
        print(
            report(torch, inventory.driver(), inventory.devices(), _extension_version(), catalog.problems())
        )
    return 0


def report(
    torch: Torch,
    driver: Driver,
    devices: Sequence[DeviceInfo],
    extension: str | None,
    undescribed: Sequence[str] = (),
) -> str:
    problems = [*_problems(torch, driver, devices), *([] if extension else [_NO_EXTENSION])]
    problems += [(f"Cells that use one package take turns, because {why}.", _DESCRIBE) for why in undescribed]
    sections = [
        "\n".join(f"{name:<10} {version}" for name, version in _versions(torch, driver, extension).items()),
        *("\n".join(_describe(device, devices)) for device in devices),
        *(f"{cause}\n  Fix: {fix}" for cause, fix in problems),
        _gil(),
        _verdict(torch, devices),
    ]
    return "\n\n".join(sections)


def installed(*distributions: str) -> str | None:
    """The version of the first of these that is installed, without importing it."""
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def _start_torch() -> Torch:
    """Start CUDA, since only then do devices have their indices."""
    with warnings.catch_warnings(record=True, action="default"):  # they repeat what the report says
        try:
            import torch
        except Exception as error:
            return Torch(error=_first_line(error))
        try:
            torch.cuda.init()
        except Exception as error:
            return Torch(torch.__version__, torch.version.cuda, _first_line(error))
    return Torch(torch.__version__, torch.version.cuda)


def _import_as_training_does() -> None:
    """Any optimizer imports torch's compiler, and with it modules that may turn the GIL on."""
    if free_threading.FREE_THREADED:
        with warnings.catch_warnings(record=True, action="default"), contextlib.suppress(Exception):
            import torch

            torch.optim.SGD([torch.zeros(1)])


def _gil() -> str:
    if not free_threading.FREE_THREADED:
        return (
            "This Python has the GIL, so tasks that train small models take turns. Free-threaded Python runs "
            "them in parallel. To try it, install gpucells in an environment from\n"
            "  conda create --name free-threaded --channel conda-forge python-freethreading=3.14 pip\n"
            "and there run\n  gpucells add-kernel"
        )
    if cause := free_threading.gil_turned_on_by():
        return (
            f"{cause} turns the GIL on, so tasks that train small models take turns.\n  Fix: Use a kernel "
            "that keeps it off. `gpucells add-kernel` adds one."
        )
    return "The GIL is off, so tasks run Python in parallel."


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _extension_version() -> str | None:
    """pip hides the build's warning that it left the extension out, so this is where users learn of it."""
    for folder in jupyter_path("labextensions", "gpucells"):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            return str(json.loads(Path(folder, "package.json").read_bytes())["version"])
    return None


def _versions(torch: Torch, driver: Driver, extension: str | None) -> dict[str, str]:
    build = f"CUDA {torch.cuda}" if torch.cuda else "without CUDA"
    supports = f" (up to CUDA {driver.cuda[0]}.{driver.cuda[1]})" if driver.cuda else ""
    return {
        "gpucells": installed("gpucells") or "unknown",
        "Python": platform.python_version() + " (free-threaded)" * free_threading.FREE_THREADED,
        "torch": f"{torch.version} ({build})" if torch.version else "unknown",
        "CuPy": installed(*_CUPY) or "not installed (optional)",
        "IPython": installed("ipython") or "not installed",
        "ipykernel": installed("ipykernel") or "not installed",
        "JupyterLab": f"{installed('jupyterlab') or 'not installed'} (extension {extension or 'missing'})",
        "driver": (driver.version or "unknown") + supports,
    }


def _label(device: DeviceInfo) -> str:
    return f"cuda:{device.index}" if device.index is not None else device.uuid or "unknown"


def _describe(device: DeviceInfo, devices: Sequence[DeviceInfo]) -> Iterator[str]:
    is_slice = bool(device.profile or device.parent)
    facts = {"profile": device.profile or "unknown"} if is_slice else {}
    facts["UUID"] = device.uuid or "unknown"
    facts["memory"] = f"{size_text(device.total_bytes)} total, {size_text(device.used_bytes)} used"
    if not (is_slice or device.partitioned):
        facts["peers"] = (
            ", ".join(_label(peer) for peer in devices if peer.uuid in device.peers) or "none found"
        )
    if device.unusable:
        facts["unusable"] = device.unusable
    elif device.index is None:
        facts["note"] = "CUDA does not list it in this process"
    indent = "  " if device.parent else ""
    title = _label(device) if device.index is not None else "slice" if is_slice else "GPU"
    yield f"{indent}{title}: {device.name or 'unknown'}"
    yield from (f"{indent}  {name:<8} {text}" for name, text in facts.items())


def _problems(torch: Torch, driver: Driver, devices: Sequence[DeviceInfo]) -> Iterator[Problem]:
    if driver.problem:
        failed = f"NVML did not start ({driver.problem})."
        if devices:
            yield f"{failed} Tasks run, but some figures are unknown.", _SEE_SMI
        else:
            yield _NVML_PROBLEMS.get(driver.problem, (failed, _SEE_SMI))
    elif not devices:
        yield "The driver lists no GPU.", _SEE_SMI
    yield from _torch_problems(torch, driver, devices)
    if any(device.unusable and not device.partitioned for device in devices):
        yield "CUDA_VISIBLE_DEVICES hides some devices.", _UNHIDE
    for gpu in devices:
        if gpu.partitioned and not any(one.profile and one.parent in (gpu.uuid, None) for one in devices):
            yield f"{gpu.uuid or 'A GPU'} is in MIG mode with no slices, so it runs nothing.", _PARTITION


def _torch_problems(torch: Torch, driver: Driver, devices: Sequence[DeviceInfo]) -> Iterator[Problem]:
    if torch.version is None:
        yield f"torch cannot be imported: {torch.error}", f"Install it from {_GET_TORCH}"
    elif torch.cuda is None:
        yield "This build of torch has no CUDA.", f"To use a GPU, install a CUDA build from {_GET_TORCH}"
    elif torch.error and driver.cuda and driver.cuda[0] < int(torch.cuda.partition(".")[0]):
        # Only the major version matters: a driver runs the later minor versions of its own.
        yield (
            f"The driver is too old for this torch, which needs CUDA {torch.cuda}.",
            f"Update the driver, or install a CUDA {driver.cuda[0]} build from {_GET_TORCH}",
        )
    elif torch.error and any(not device.unusable for device in devices):
        yield f"torch could not start CUDA: {torch.error}", _SEE_SMI


def _verdict(torch: Torch, devices: Sequence[DeviceInfo]) -> str:
    if torch.version is None:
        return "No GPU can be used without torch."
    ordered = sorted(device.index for device in devices if device.index is not None)
    if not ordered:
        return "No GPU can be used, so tasks run on the CPU."
    return f"Tasks in the kernel can run on {', '.join(f'cuda:{index}' for index in ordered)}."
