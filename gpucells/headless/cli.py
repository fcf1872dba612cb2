"""The `gpucells` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Protocol

from gpucells.headless import bench, cache, doctor, run
from gpucells.headless.versions import installed


class Command(Protocol):
    """A subcommand is a module with these two functions. Its docstring is its help."""

    def configure(self, parser: argparse.ArgumentParser) -> None: ...

    def run(self, arguments: argparse.Namespace) -> int: ...


COMMANDS: dict[str, Command] = {"run": run, "cache": cache, "doctor": doctor, "bench": bench}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gpucells", description="Run notebook cells side by side on CUDA streams.", allow_abbrev=False
    )
    parser.add_argument(
        "--version", action="version", version=f"gpucells {installed('gpucells') or 'unknown'}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        text = command.__doc__
        command.configure(commands.add_parser(name, help=text, description=text, allow_abbrev=False))
    arguments = parser.parse_args(argv)
    return COMMANDS[arguments.command].run(arguments)
