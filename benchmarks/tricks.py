"""What each measure in gpucells/gil gains: the same tasks with it, and with it turned off."""

import os
from collections.abc import Callable, Iterator

from benchmarks.kernel import Kernel, kernel
from benchmarks.overlap import LARGE, SETUP, SHORT, SMALL
from benchmarks.rows import Row

_TURNS, _OPENMP = "gpucells.gil.turns", "gpucells.gil.openmp"
_OFF = {
    "Turns": f"{_TURNS}.can_suspend = bool",
    "The short switch interval": f"{_TURNS}.SWITCH_INTERVAL = 0.005",
    "Dismissing idle OpenMP teams": f"{_TURNS}.openmp = types.SimpleNamespace(dismiss_team=bool, "
    f"SpinLimit={_OPENMP}.SpinLimit)",
    "Limiting OpenMP's spinning": f"{_OPENMP}.SpinLimit.expect = {_TURNS}.TurnTaking._tell_workers = "
    "lambda *_: None",
}


def _tasks(*calls: str, options: str = "") -> Callable[[Kernel], float]:
    cells = [f"%%gputask {options}\nresult_{at} = {call}" for at, call in enumerate(calls)]
    return lambda notebook: notebook.run(*cells, "%gpuwait")


def _plain_cells_beside_python(notebook: Kernel) -> float:
    notebook.run("%%gputask\nresult = count(10**12)")
    seconds = notebook.run(*["x = 1"] * 10)
    notebook.run("%gpucancel --all", "__import__('time').sleep(0.1)")
    return seconds


def rows(rounds: int) -> Iterator[Row]:
    cores = os.cpu_count() or 1
    in_workers = _tasks(*["train(32, 32, 50)"] * 2, options="--backend process")
    for trick, label, measure, threads in (
        ("Turns", "two launch-bound tasks", _tasks(SMALL, SMALL), 1),
        ("Turns", "six shorter ones", _tasks(*[SHORT] * 6), 1),
        ("The short switch interval", "ten plain cells beside pure Python", _plain_cells_beside_python, 1),
        ("Dismissing idle OpenMP teams", "one launch-bound task", _tasks(SMALL), cores),
        ("Limiting OpenMP's spinning", "two launch-bound tasks in workers", in_workers, cores),
    ):
        turn_off = f"import types, {_TURNS}\n{_OFF[trick]}"
        with (
            kernel(SETUP, LARGE, threads=threads) as on,
            kernel(SETUP, turn_off, LARGE, threads=threads) as off,
        ):
            pairs = [(measure(on), measure(off)) for _ in range(1 + rounds)][1:]
        ours, without = zip(*pairs, strict=True)
        yield Row(f"{trick}: {label}", "s", ours, "Without", without, at_least=1.1)
