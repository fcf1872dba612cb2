"""Makes a used kernel fit for the next test. This module runs inside the kernel."""

import contextlib
import copy
import gc
import os
import sys

import probe
from IPython import get_ipython

_SETTINGS = copy.deepcopy(get_ipython().config.GPUCells)


def clean(folder: str) -> None:
    shell = get_ipython()
    probe.forget()
    if "gpucells" in shell.extension_manager.loaded:
        shell.run_line_magic("gpucancel", "--all")
        with contextlib.suppress(Exception):  # failures that the test left unseen
            shell.run_line_magic("gpuwait", "")
        shell.extension_manager.unload_extension("gpucells")
    shell.config.GPUCells = copy.deepcopy(_SETTINGS)
    shell.call_pdb = False
    shell.reset(new_session=False)
    shell.user_ns["__spec__"] = None  # a reset removes it, and multiprocessing needs it unless it forks
    os.chdir(folder)
    _clean_libraries()
    probe.forget()


def _clean_libraries() -> None:
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        # A test of a hold needs the block it frees to be the next one that the allocator hands out.
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
