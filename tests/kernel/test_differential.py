"""Generated notebooks must show the same, and end with the same variables, with tasks as without.

NOTEBOOKS is the count for each place that the functions can be in: the notebook, a module of the user, and an
undescribed package. A twentieth as many run in worker processes. `make differential` runs many more.
"""

import os
import random

import pytest
from harness.grammar import EPILOGUE, LIBRARY, PORTABLE_PRELUDE, PRELUDE, notebook, with_library

NOTEBOOKS = int(os.environ.get("GPUCELLS_NOTEBOOKS", 60))
SEED = int(os.environ.get("GPUCELLS_SEED", 0))
FOLDERS = {None: None, "own_module": "project", "undescribed": "site-packages"}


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
        plain.run("SLOW = 0\nimport plainly")
        rng = "exact"
        if library:
            install(ours, library)
            install(plain, library)
            prelude, epilogue = (
                with_library(prelude, library),
                f"{EPILOGUE}print({library}.NOTES, {library}.count)",
            )

        for number in range(max(1, NOTEBOOKS // 20) if in_workers else NOTEBOOKS):
            made = notebook(random.Random(f"{SEED} {backend} {library} {number}").choice, in_workers, library)
            tasks = [f"%%gputask --backend {backend}\n" * task + body for task, body in made.cells]
            setting, rng = f"%config GPUCells.rng = {made.rng!r}" * (made.rng != rng), made.rng
            ours.page.cells.clear()
            sent = [ours.send(source) for source in (setting + prelude, *tasks, epilogue + "\n%gpuwait")]
            plain.page.cells.clear()
            expected = plain.look(f"plainly.run({[prelude, *(body for _, body in made.cells), epilogue]})")
            ours.wait(sent[-1])

            shown = [(cell.stdout + cell.stderr + cell.error, cell.texts) for cell in sent]
            assert shown == expected, f"notebook {number}:\n{made}"
