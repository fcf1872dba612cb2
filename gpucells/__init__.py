"""Run notebook cells side by side on CUDA streams, with the same results as top to bottom.

%load_ext gpucells

%%gputask small --seed 0
a = train(MLP(128), X)

%%gputask large --seed 1
b = train(MLP(4096), X)     # runs beside `small`, on the same X

plot(a, b)                  # a plain cell: waits for both by itself
"""

from gpucells import checkpoint
from gpucells._api import cancel, device, devices, peek, task, tasks, wait

__all__ = ["cancel", "checkpoint", "device", "devices", "peek", "task", "tasks", "wait"]
__version__ = "0.1.0"


def load_ipython_extension(shell: object) -> None:
    from gpucells.jupyter import extension

    extension.load(shell)


def unload_ipython_extension(shell: object) -> None:
    from gpucells.jupyter import extension

    extension.unload()
