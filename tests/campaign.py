"""Many generated notebooks against their plain runs: `python tests/campaign.py PLACE COUNT SEED`.

They run in an IPython shell in this process, which is faster than the kernels of test_differential.py.
PLACE is where the functions are: notebook, own_module or undescribed.
"""

import contextlib
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from harness.grammar import EPILOGUE, LIBRARY, PRELUDE, notebook, with_library
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gpucells.model.free_threading import gil_turned_on_by

# What a cell prints is kept by cell, since a terminal mixes the output of tasks.
RECORDER = """
printed = None
def record(cell, *values): printed[cell].append(" ".join(map(str, values)))
"""


def start(library):
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    folder = Path("site-packages" if library == "undescribed" else "project").resolve()
    folder.mkdir()
    (folder / "recorder.py").write_text(RECORDER)
    (folder / f"{library}.py").write_text(LIBRARY)
    sys.path.append(str(folder))
    config = Config(
        GPUCells=Config(assume_safe=["recorder"], blocking=False), HistoryManager=Config(enabled=False)
    )
    shell = InteractiveShell.instance(config=config, ast_node_interactivity="none")
    shell.run_cell("%load_ext gpucells\nimport gpucells\nfrom recorder import record").raise_error()
    return shell


def run(shell, cells, as_tasks):
    printed = sys.modules["recorder"].printed = defaultdict(list)
    shell.user_ns["SLOW"] = int(as_tasks)
    for number, (is_task, body) in enumerate(cells):
        source = body.replace("print(", f"record({number}, ")
        if as_tasks:
            shell.run_cell("%%gputask\n" * is_task + source, store_history=True).raise_error()
        else:
            exec(source, shell.user_ns)
    shell.user_ns["gpucells"].wait()
    return printed


def main(place, count, seed):
    library = None if place == "notebook" else place
    shell, began, wrong = start(library), time.monotonic(), 0
    prelude = with_library(PRELUDE, library) if library else PRELUDE
    epilogue = EPILOGUE + (f"print({library}.NOTES, {library}.count)" if library else "")
    for number in range(1, int(count) + 1):
        made = notebook(random.Random(f"{seed} {place} {number}").choice, library=library)
        shell.magics_manager.registry["GPUCells"].rng = made.rng
        cells = [(False, prelude), *made.cells, (False, epilogue)]
        try:
            shown = run(shell, cells, as_tasks=True)
        except Exception as error:
            shown = error
            shell.run_cell("%gpuwait")
        if shown != (expected := run(shell, cells, as_tasks=False)):
            wrong += 1
            print(f"Notebook {number} gave\n{shown!r}\nand not\n{expected!r}\n{made}")
        if not number % 500 or number == int(count):
            print(f"{place}: {wrong} of {number} differ, in {time.monotonic() - began:.0f} s", flush=True)
    return f"{cause} turned the GIL on. Set PYTHON_GIL=0." if (cause := gil_turned_on_by()) else bool(wrong)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        sys.exit(main(*sys.argv[1:]))
