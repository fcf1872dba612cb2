"""Generated notebooks must show the same, and end with the same variables, with tasks as without.

`make differential` runs a long campaign. NOTEBOOKS is the count for each place that the functions can be in:
the notebook, a module of the user's, and an undescribed package. A tenth as many run in worker processes.
"""

import os
import random

import pytest
from harness.grammar import EPILOGUE, LIBRARY, PORTABLE_PRELUDE, PRELUDE, notebook, with_library

NOTEBOOKS = int(os.environ.get("GPUCELLS_NOTEBOOKS", 50))
SEED = int(os.environ.get("GPUCELLS_SEED", 0))
FOLDERS = {None: None, "own_module": "project", "undescribed": "site-packages"}


def send_all(kernel, sources):
    kernel.page.cells.clear()
    return [kernel.send(source) for source in sources]


def shown(kernel, cells):
    kernel.wait(cells[-1])
    return [(cell.stdout, cell.stderr, cell.texts, cell.error) for cell in cells]


def install(kernel, library):
    folder = kernel.folder / FOLDERS[library]
    folder.mkdir(exist_ok=True)
    (folder / f"{library}.py").write_text(LIBRARY)
    kernel.run(f"import sys; sys.path.append({str(folder)!r})")


@pytest.mark.parametrize(
    ("backend", "library"),
    [*(("thread", each) for each in FOLDERS), ("process", None), ("process", "own_module")],
)
def test_tasks_give_what_plain_cells_give(kernels, backend, library):
    in_workers = backend == "process"
    prelude, epilogue = PORTABLE_PRELUDE if in_workers else PRELUDE, EPILOGUE
    with kernels.lend() as ours, kernels.lend(plain=True) as plain:
        ours.run("SLOW = 1")
        plain.run("SLOW = 0")
        if library:
            install(ours, library)
            install(plain, library)
            prelude, epilogue = (
                with_library(prelude, library),
                f"{EPILOGUE}print({library}.NOTES, {library}.count)",
            )

        for number in range(max(1, NOTEBOOKS // 10) if in_workers else NOTEBOOKS):
            made = notebook(random.Random(f"{SEED} {backend} {library} {number}").choice, in_workers, library)
            tasks = [f"%%gputask --backend {backend}\n" * task + body for task, body in made.cells]
            first = f"%config GPUCells.rng = {made.rng!r}{prelude}"
            sent = send_all(ours, [first, *tasks, epilogue, "%gpuwait"])
            bodies = (body for _, body in made.cells)
            expected = shown(plain, send_all(plain, [prelude, *bodies, epilogue, "pass"]))

            assert not any(error for *_, error in expected), (
                f"the grammar made a notebook that fails:\n{made}"
            )
            assert shown(ours, sent) == expected, f"notebook {number}:\n{made}"
