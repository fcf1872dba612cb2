"""The notebook that made the samples here. To add those of a new format: python tests/stored/notebook.py"""

import shutil
import sys
from pathlib import Path

SETUP = """
    %load_ext gpucells
    %config GPUCells.rng = 'split'
    import functools, gpucells, numpy as np, torch
    class Net(torch.nn.Linear): pass
    X, table = torch.arange(4.0), {'k': [1]}
    open('empty.txt', 'w').close()
"""
CACHED = """
    %%gputask results --cache --wait
    torch.manual_seed(0)
    model = Net(1, 1); opt = torch.optim.SGD(model.parameters(), lr=0.5)
    model.weight.data.fill_(2); loss = model.weight.sum(); loss.backward()
    whole = np.arange(4); tail, view, inner = whole[2:], X[1:], table['k']
    make = lambda k: functools.cache(lambda: k)
    seven = make(7)
    class Made: size = 3
    with open('empty.txt') as file: pass
    print('printed')
    6 * 7
"""
RESUMED = """
    %%gputask progress --wait
    state = gpucells.checkpoint.load()
    if state is None:
        model = Net(1, 1); model.weight.data.fill_(2)
        gpucells.checkpoint.save({'epoch': 3, 'model': model, 'losses': np.array([0.5, 0.25])})
        raise RuntimeError
"""
ENVIRONMENT = {"GPUCELLS_NOTEBOOK": "/sample.ipynb", "IPYKERNEL_CELL_NAME": "<cell>"}

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from harness.kernel import Kernel

    from gpucells.store.entry import FORMAT

    kernel = Kernel(**ENVIRONMENT)
    try:
        kernel.run(SETUP), kernel.run(CACHED), kernel.fail(RESUMED)
        shutil.copytree(kernel.folder / "cache", Path(__file__).with_name(f"format-{FORMAT}"))
    finally:
        kernel.close()
