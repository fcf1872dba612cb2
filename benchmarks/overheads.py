"""What the extension, a cell and many tasks cost."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.kernel import Kernel, kernel
from benchmarks.rows import Row

_LOAD = "%load_ext gpucells"
_TRIPS = 20
_RESIDENT = "__import__('psutil').Process().memory_info().rss / 2**20"


def _round_trip(notebook: Kernel, cell: str) -> float:
    time.sleep(0.002)  # so that no trip pays for the end of the one before
    return 1000 * notebook.run(cell)


def cells(rounds: int) -> Iterator[Row]:
    medians = []
    for _ in range(rounds):
        with kernel("import torch", _LOAD, "%%gputask --wait\nx = 0") as notebook:
            trips: list[list[float]] = [[], [], []]
            for _ in range(15):  # in one kernel, since two alike differ by more than the target allows
                trips[0] += [_round_trip(notebook, "%%gputask\nx = 1") for _ in range(_TRIPS)]
                notebook.run("%gpuwait", "__import__('time').sleep(0.1)")
                trips[1] += [_round_trip(notebook, "x = 1") for _ in range(_TRIPS)]
                notebook.run("%unload_ext gpucells")
                trips[2] += [_round_trip(notebook, "x = 1") for _ in range(_TRIPS)]
                notebook.run(_LOAD)
            medians.append([median(each) for each in trips])
    task, idle, bare = zip(*medians, strict=True)
    yield Row("Round trip of a `%%gputask` cell", "ms", task, "Plain cell", bare, 1.5)
    yield Row("A plain cell, with the extension idle", "ms", idle, "Unloaded", bare, 1.05)


def loading(rounds: int) -> Iterator[Row]:
    pairs = []
    for _ in range(1 + rounds):
        with kernel("pass") as notebook:
            pairs.append((1000 * notebook.run(_LOAD), 1000 * notebook.run("import torch")))
    ours, torch = zip(*pairs[1:], strict=True)  # the first may have had to compile
    yield Row("`%load_ext gpucells`", "ms", ours, "`import torch`", torch, 0.1)


def sleeps(rounds: int) -> Iterator[Row]:
    with kernel(_LOAD, "import time") as notebook:
        cell = "%%gputask --wait --gpus 0.01 --map i=range(1000) --collect y\ntime.sleep(0.1)\ny = i * i"
        seconds = [notebook.run(cell) for _ in range(rounds)]
    yield Row("Map of 1,000 sleeps of 0.1 s, `--gpus 0.01`", "s", seconds, "Ideal", [1.0] * rounds, 1.3)


def _per_task(count: int, as_map: bool) -> tuple[float, float]:
    """Milliseconds a task, and the MiB that they add."""
    many = [f"%%gputask --map i=range({count})\nx = i"] if as_map else ["%%gputask\nx = 1"] * count
    with kernel(_LOAD, "%%gputask --wait\nx = 0") as notebook:
        before = notebook.value(_RESIDENT)
        return 1000 * notebook.run(*many, "%gpuwait") / count, notebook.value(_RESIDENT) - before


def scale(rounds: int) -> Iterator[Row | str]:
    for label, as_map in (("10,000 task cells", False), ("A map of 10,000 items", True)):
        pairs = [(*_per_task(10_000, as_map), _per_task(1000, as_map)[0]) for _ in range(min(rounds, 3))]
        many, grown, few = zip(*pairs, strict=True)
        yield Row(f"{label}, each", "ms", many, "1,000", few, 1.2)
        yield f"{label} added {median(grown):.0f} MiB to the kernel."
