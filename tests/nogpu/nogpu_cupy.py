"""Import this before the first use of CuPy to put CuPy on the pretend GPUs (x86-64, needs `nm`).

CuPy links the CUDA runtime statically, so preloading cannot replace it. This overwrites, in this
process's memory only, the start of each public cuda* function in that copy with a jump to the
stand-in's function of the same name. Outside `run` it does nothing, so the same cell suits a real GPU.
"""

import ctypes
import mmap
import os
import platform
import re
import struct
import subprocess

JUMP = b"\xff\x25\0\0\0\0"  # jmp [rip]; the target's address follows
process = ctypes.CDLL(None)


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def functions_in(path):
    """The offset and size of each function in a shared library, by name."""
    listing = subprocess.run(["nm", "-S", path], stdout=subprocess.PIPE, text=True, check=True).stdout
    found = re.findall(r"^(\w+) (\w+) [tT] (\w+)$", listing, re.M)
    return {name: (int(offset, 16), int(size, 16)) for offset, size, name in found}


def overwrite(start, code):
    slack = start % mmap.PAGESIZE
    pages = ctypes.c_void_p(start - slack), ctypes.c_size_t(slack + len(code))
    if process.mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC):
        raise ImportError("cannot make CuPy's code writable")
    ctypes.memmove(start, code, len(code))
    process.mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC)


def redirect(path):
    if platform.machine() != "x86_64":
        raise ImportError("nogpu_cupy supports only x86-64")
    functions = functions_in(path)
    if "cudaMalloc" not in functions:
        raise ImportError(f"{path} has no symbols for the CUDA runtime")
    base = address(ctypes.CDLL(path).PyInit_runtime) - functions["PyInit_runtime"][0]
    for name, (offset, size) in functions.items():
        if re.match("cuda[A-Z]", name) and hasattr(process, name):
            jump = JUMP + struct.pack("<Q", address(process[name]))
            if size >= len(jump):
                overwrite(base + offset, jump)


if hasattr(process, "nogpu_missing"):
    os.environ.setdefault("CUPY_ACCELERATORS", "")  # CuPy's CUB module has a runtime of its own
    from cupy_backends.cuda.api import runtime

    redirect(runtime.__file__)
