"""Run a notebook without a front end, with its tasks side by side."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from gpucells.headless.run import files
from gpucells.model.errors import BadRequest

_FAILED, _BAD_INPUT, _SIGNALLED = 1, 2, 128


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("notebook", metavar="NOTEBOOK", type=Path)
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        type=Path,
        help="save the notebook here, instead of printing its outputs",
    )
    parser.add_argument(
        "-p",
        "--parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a variable after the cell tagged `parameters`, as papermill does",
    )
    parser.add_argument("--trace", metavar="FILE", type=Path, help="save a timeline that opens in Perfetto")
    parser.add_argument(
        "--resume", action="store_true", help="let tasks take checkpoints that were saved with other values"
    )
    # Before Python 3.14, argparse takes a value such as -1e-3 for an option.
    vars(parser)["_negative_number_matcher"] = re.compile(r"-(\.?\d|inf$)")


def run(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        given = dict(arguments.parameters)
        return _run(arguments.notebook, arguments.output, given, arguments.trace, arguments.resume)
    except BadRequest as error:
        _warn(str(error))
        return _BAD_INPUT
    except KeyboardInterrupt:  # before anything has run
        return _SIGNALLED + 2


def _run(path: Path, output: Path | None, given: dict[str, str], timeline: Path | None, resume: bool) -> int:
    # Imported here, so that the other commands do not wait for nbformat and nbclient.
    import nbformat

    from gpucells.headless import kernels, notebooks
    from gpucells.headless.execution import Execution, signals_caught
    from gpucells.headless.run import parameters, trace
    from gpucells.headless.run.progress import Progress
    from gpucells.headless.run.summary import summary

    notebook = notebooks.read(path)
    _check_targets(path, output, timeline)
    if given:
        parameters.inject(notebook, given, _warn)
    source = Path(os.path.abspath(path))
    kernel = kernels.choose((notebook.metadata.get("kernelspec") or {}).get("name"), _warn)
    execution = Execution(notebook)
    progress = Progress(execution, sys.stderr)
    with signals_caught() as received:
        try:
            execution.run(
                kernels.Launch(kernel, source.parent, str(source), resume=resume), progress, received
            )
        finally:
            progress.close()
            ran = bool(execution.cells) or not (execution.to_run or execution.stop)
            saved = ran and _save(output, lambda: nbformat.v4.writes(notebook) + "\n")
            traced = ran and _save(timeline, lambda: trace.render(execution))
        if ending := summary(execution, all_outputs=not (output and saved)):
            with contextlib.suppress(OSError):  # a closed pipe or terminal
                print(f"\n{ending}", flush=True)
    if received and execution.stop:
        return _SIGNALLED + received[0]
    return _FAILED if execution.stop or execution.failed_cells or not (saved and traced) else 0


def _check_targets(notebook: Path, output: Path | None, timeline: Path | None) -> None:
    if timeline and os.path.realpath(timeline) in map(os.path.realpath, filter(None, [notebook, output])):
        raise BadRequest(f"--trace would overwrite the notebook {timeline}. Give it a file of its own.")
    for target in filter(None, [output, timeline]):
        files.check_writable(target)


def _save(path: Path | None, content: Callable[[], str]) -> bool:
    try:
        if path:
            files.replace(path, content())
    except BadRequest as error:
        _warn(str(error))
        return False
    return True


def _warn(sentence: str) -> None:
    print(f"gpucells run: {sentence}", file=sys.stderr)
