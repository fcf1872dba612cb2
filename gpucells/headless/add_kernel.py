"""Add the Jupyter kernel `free-threaded`, in which no import can turn the GIL back on."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from gpucells.model.free_threading import FREE_THREADED

_NAME = "free-threaded"
# Not PYTHON_GIL=0, which a cell's programs would inherit: an ordinary Python refuses to run with it.
_FLAGS = ["-Xgil=0", "-Xfrozen_modules=off"]  # ipykernel sets the second for its debugger


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--user", action="store_true", help="for a Jupyter in another environment too")


def run(arguments: argparse.Namespace) -> int:
    if not FREE_THREADED:
        return _refuse("this Python is not free-threaded. `gpucells doctor` says how to get one")
    from ipykernel.kernelspec import write_kernel_spec
    from jupyter_client.kernelspec import KernelSpecManager

    prefix = None if arguments.user else sys.prefix
    try:
        with tempfile.TemporaryDirectory() as folder:
            spec = write_kernel_spec(Path(folder, _NAME), {"display_name": _NAME}, python_arguments=_FLAGS)
            place = KernelSpecManager().install_kernel_spec(spec, _NAME, user=arguments.user, prefix=prefix)
    except OSError as error:
        return _refuse(str(error))
    print(f"Added the kernel `{_NAME}` in {place}.")
    return 0


def _refuse(reason: str) -> int:
    print(f"gpucells add-kernel: {reason}.", file=sys.stderr)
    return 2
