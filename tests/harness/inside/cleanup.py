"""Makes a used kernel fit for the next test. This module runs inside the kernel."""

import contextlib
import copy
import ctypes
import gc
import os
import sys
import threading

import probe
from IPython import get_ipython

_SETTINGS = copy.deepcopy(get_ipython().config.GPUCells)
_STORE = os.environ["GPUCELLS_CACHE_DIR"]
_modules_at_freeze = 0


def freeze() -> None:
    """Keep the libraries out of later collections, which would otherwise take most of a short test's time."""
    global _modules_at_freeze
    if _modules_at_freeze == len(sys.modules):
        return
    _modules_at_freeze = 0
    gc.unfreeze()
    gc.collect()
    objects, torch = gc.get_objects(), sys.modules.get("torch")
    gc.freeze()
    # Before a fork, gpucells searches the heap for these, and the search leaves out what is frozen.
    for local in [ctypes.py_object(each) for each in objects if issubclass(type(each), threading.local)]:
        ctypes.pythonapi.PyObject_GC_UnTrack(local)
        ctypes.pythonapi.PyObject_GC_Track(local)
        if "t" in sys.abiflags:  # free-threaded Python marks what is frozen in `ob_gc_bits`
            ctypes.c_uint8.from_address(id(local.value) + 11).value &= ~8
    # Device memory must not outlast its garbage, so if a test has left some, freeze anew next time.
    tensors = (torch.Tensor, torch.nn.Parameter) if torch else ()
    if not any(type(each) is cls and each.is_cuda for cls in tensors for each in objects):
        _modules_at_freeze = len(sys.modules)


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
    os.environ["GPUCELLS_CACHE_DIR"] = _STORE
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
        torch._C._cuda_clearCublasWorkspaces()  # they would show as the next test's memory
        torch.cuda.empty_cache()
        if cupy := sys.modules.get("cupy"):
            cupy.get_default_memory_pool().free_all_blocks()
