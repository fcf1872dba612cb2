"""Generated notebooks must show the same, and end with the same variables, with tasks as without.

For a long campaign: GPUCELLS_NOTEBOOKS=2000 GPUCELLS_SEED=1 pytest --timeout 0 tests/test_differential.py
A tenth as many run in worker processes.
"""

import os

import pytest
from harness.grammar import EPILOGUE, PORTABLE_PRELUDE, PRELUDE, notebooks
from hypothesis import HealthCheck, Phase, given, seed, settings

NOTEBOOKS = int(os.environ.get("GPUCELLS_NOTEBOOKS", 80))
SEED = int(os.environ.get("GPUCELLS_SEED", 0))


def run_all(kernel, sources):
    kernel.page.cells.clear()
    cells = [kernel.send(source) for source in sources]
    kernel.wait(cells[-1])
    return [(cell.stdout, cell.stderr, cell.texts, cell.error) for cell in cells]


@pytest.mark.parametrize(("backend", "count"), [("thread", NOTEBOOKS), ("process", max(1, NOTEBOOKS // 10))])
def test_tasks_give_what_plain_cells_give(kernels, backend, count):
    prelude = PORTABLE_PRELUDE if backend == "process" else PRELUDE
    with kernels.lend() as ours, kernels.lend(plain=True) as plain:
        ours.run("SLOW = 1")
        plain.run("SLOW = 0")

        @seed(SEED)
        @settings(
            max_examples=count,
            deadline=None,
            database=None,
            phases=[Phase.generate],  # a race does not shrink reliably
            suppress_health_check=list(HealthCheck),
        )
        @given(notebooks(portable=backend == "process"))
        def check(notebook):
            ours.run(f"%config GPUCells.rng = {notebook.rng!r}")
            tasks = [f"%%gputask --backend {backend}\n" * task + body for task, body in notebook.cells]
            expected = run_all(plain, [prelude, *(body for _, body in notebook.cells), EPILOGUE, "pass"])
            assert not any(error for *_, error in expected), "the grammar made a notebook that fails"

            assert run_all(ours, [prelude, *tasks, EPILOGUE, "%gpuwait"]) == expected

        check()
