"""Cells as tasks against the same cells in turn, as plain cells."""

import os
from collections.abc import Iterator, Sequence

from benchmarks.kernel import Kernel, kernel
from benchmarks.rows import Row

SETUP = """
    %load_ext gpucells
    import os, torch
    from torch import nn

    def train(width, batch, steps, device="cpu", draws=False):
        torch.manual_seed(0)
        X, y = torch.randn(1024, width, device=device), torch.randn(1024, 1, device=device)
        hidden = nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.1 * draws)
        layers = *hidden, nn.Linear(width, width), nn.ReLU()
        rows = torch.arange(batch, device=device)
        model = nn.Sequential(*layers, nn.Linear(width, 1)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(steps):
            if draws:
                rows = torch.randint(1024, (batch,), device=device)
            loss = nn.functional.mse_loss(model(X[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    def count(n):
        total = 0
        for i in range(n):
            total += i % 7
        return total

    def launch(kernels):
        x = torch.zeros(8, device="cuda")
        for _ in range(kernels):
            x.add_(1)
        return x.sum().item()
"""
SMALL, _SMALL_ON_GPU = "train(32, 32, 2000)", "train(32, 32, 1000, 'cuda')"
SHORT, _DRAWING = "train(32, 32, 600)", "train(32, 32, 2000, draws=True)"
LARGE, PYTHON = "train(1024, 256, 25)", "count(20_000_000)"
_IN_WORKERS = "--backend process"


def _compare(
    notebook: Kernel,
    calls: Sequence[str],
    rounds: int,
    options: str = "",
    same: bool = True,
    baseline: Kernel | None = None,
) -> tuple[Sequence[float], str, Sequence[float]]:
    """The two take turns to go first. The first round warms both up."""
    plain = [f"result_{at} = {call}" for at, call in enumerate(calls)]
    ways = (notebook, [f"%%gputask {options}\n{cell}" for cell in plain]), (baseline or notebook, plain)
    names = ", ".join(f"result_{at}" for at in range(len(calls)))
    seconds: tuple[list[float], list[float]] = [], []
    results = set()
    for number in range(1 + rounds):
        for kind in (0, 1) if number % 2 else (1, 0):
            where, cells = ways[kind]
            seconds[kind].append(where.run(*cells, "%gpuwait"))
            results.add(where.value(names))
    if same and len(results) > 1:
        raise RuntimeError(f"tasks and plain cells gave different results: {results}")
    return seconds[0][1:], "In turn", seconds[1][1:]


def on_cpu(rounds: int) -> Iterator[Row]:
    with kernel(SETUP) as notebook:
        for label, call in (
            ("One launch-bound task", SMALL),
            ("The same, with two random draws a step", _DRAWING),
        ):
            yield Row(label, "s", *_compare(notebook, [call], 5 * rounds), at_most=1.05)
        for label, calls, options, target in (
            ("Two launch-bound tasks", [SMALL] * 2, "", 0.95),
            ("The same, with two random draws a step", [_DRAWING] * 2, "", 0.95),
            ("Six shorter ones, with no draws", [SHORT] * 6, "", 0.95),
            ("Two launch-bound tasks beside a pure-Python one", [SMALL, SMALL, PYTHON], "", 0.9),
            ("Two launch-bound tasks with `--backend process`, warm", [SMALL] * 2, _IN_WORKERS, 1.6),
            ("Two compute-bound tasks, one thread each", [LARGE] * 2, "", 1.7),
        ):
            yield Row(label, "s", *_compare(notebook, calls, 3 * rounds, options), at_least=target)


def without_the_gil(rounds: int) -> Iterator[Row]:
    with kernel(SETUP, "import sys; assert not sys._is_gil_enabled()", has_gil=False) as notebook:
        for label, call in (
            ("Two launch-bound tasks on free-threaded Python", SMALL),
            ("The same, with two random draws a step", _DRAWING),
        ):
            yield Row(label, "s", *_compare(notebook, [call] * 2, 3 * rounds), at_least=1.7)


def on_every_core(rounds: int) -> Iterator[Row]:
    """The plain cells have a kernel of their own, since a task could slow the cells after it."""
    threads = os.cpu_count() or 1
    with kernel(SETUP, threads=threads) as notebook, kernel(SETUP, threads=threads) as baseline:
        for label, calls, options in (
            ("One launch-bound task", [SMALL], ""),
            ("Two launch-bound tasks", [SMALL] * 2, ""),
            ("The same with `--backend process`", [SMALL] * 2, _IN_WORKERS),
            ("Two compute-bound tasks", [LARGE] * 2, ""),
        ):
            times = _compare(notebook, calls, 3 * rounds, options, baseline=baseline)
            yield Row(f"{label}, a thread per core", "s", *times, at_least=0.95)


def on_stand_in(rounds: int) -> Iterator[Row]:
    """The stand-in does no arithmetic, so its results are not compared."""
    with kernel(SETUP, stand_in=True) as notebook:
        for label, calls, target in (
            ("Two launch-bound tasks, stand-in", [_SMALL_ON_GPU] * 2, 0.95),
            ("The same beside a pure-Python one, stand-in", [_SMALL_ON_GPU, _SMALL_ON_GPU, PYTHON], 0.9),
        ):
            yield Row(label, "s", *_compare(notebook, calls, rounds, same=False), at_least=target)
        notebook.run("os.environ['NOGPU_LAUNCH_US'] = '20000'")
        times = _compare(notebook, ["launch(15)"] * 8, rounds, same=False)
        yield Row("Eight device-bound tasks of 0.3 s, stand-in (scheduler only)", "s", *times, at_least=7.5)
