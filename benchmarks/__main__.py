"""Measure gpucells through real kernels, and print the tables of docs/performance.md."""

import argparse
import importlib.metadata
import os
import platform

from benchmarks import handover, overheads, overlap, queues, submit, tricks
from benchmarks.rows import HEADER, Row

GROUPS = {
    "handover": handover.rows,
    "cells": overheads.cells,
    "submit": submit.rows,
    "loading": overheads.loading,
    "cpu": overlap.on_cpu,
    "free-threaded": overlap.without_the_gil,
    "threads": overlap.on_every_core,
    "stand-in": overlap.on_stand_in,
    "sleeps": overheads.sleeps,
    "scale": overheads.scale,
    "queues": queues.rows,
    "tricks": tricks.rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="N")
    given = parser.parse_args()
    versions = (
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "ipykernel", "ray", "dask")
    )
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {', '.join(versions)}.\n\n{HEADER}")
    below = []
    for group in given.only:
        for row in GROUPS[group](given.rounds):
            if isinstance(row, Row):
                print(row, flush=True)
            else:
                below.append(row if row.startswith("|") else f"\n{row}")
    print("", *below, sep="\n")


if __name__ == "__main__":
    main()
