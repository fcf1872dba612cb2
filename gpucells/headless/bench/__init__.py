"""Time workloads on this GPU: as plain cells, as tasks, on hand-written streams and in processes."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path

_FAILED, _NO_GPU, _SIGNALLED = 1, 2, 128


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rounds", metavar="N", type=_rounds, default=5, help="timed rounds, after one to warm up"
    )
    parser.add_argument("--quick", action="store_true", help="a little of the work, to see that it runs")


def _rounds(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 100):
        raise argparse.ArgumentTypeError(f"give a whole number from 1 to 100, not {text!r}")
    return int(text)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that the other commands do not wait for them.
    import torch

    from gpucells.headless import kernels
    from gpucells.headless.bench import notebook, report
    from gpucells.headless.execution import Execution, signals_caught
    from gpucells.headless.run.summary import summary

    if not torch.cuda.is_available():
        _say("torch finds no GPU here. `gpucells doctor` says why.")
        return _NO_GPU
    has_cupy = importlib.util.find_spec("cupy") is not None
    if not has_cupy:
        _say("CuPy is not installed, so the pipeline is left out. Install gpucells[cuda12] or [cuda13].")
    execution = Execution(notebook.build(arguments.rounds, arguments.quick, has_cupy))
    with signals_caught() as received:
        execution.run(kernels.Launch(None, Path.cwd(), None), report.Rounds(_say), received)
    if received and execution.stop:
        return _SIGNALLED + received[0]
    failed = bool(execution.stop or execution.failed_cells)
    if failed:
        print(summary(execution, all_outputs=False))
    if measured := report.latest(execution.notebook):
        print(report.render(measured, judge=not arguments.quick))
    return _FAILED if failed or not measured or report.disagreements(measured) else 0


def _say(sentence: str) -> None:
    print(f"gpucells bench: {sentence}", file=sys.stderr)
