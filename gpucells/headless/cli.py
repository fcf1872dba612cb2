"""The `gpucells` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from gpucells.headless import add_kernel, bench, cache, doctor, run

# Each module has `configure(parser)` and `run(arguments)`. Its docstring is its help.
COMMANDS = {"run": run, "cache": cache, "doctor": doctor, "bench": bench, "add-kernel": add_kernel}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gpucells", description="Run notebook cells side by side on CUDA streams.", allow_abbrev=False
    )
    version = doctor.installed("gpucells") or "unknown"
    parser.add_argument("--version", action="version", version=f"gpucells {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        text = command.__doc__
        command.configure(commands.add_parser(name, help=text, description=text, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    return int(COMMANDS[arguments.command].run(arguments))
