"""The names that the tracer treats itself: parts of Python, and IPython's magics."""

from __future__ import annotations


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _in(package: str, names: str) -> frozenset[str]:
    return frozenset(f"{package}.{name}" for name in names.split())


# Python

STORING_METHODS = _words("append appendleft add insert setdefault __setitem__")
MERGING_METHODS = _words("extend extendleft update")
METHODS_THAT_READ_NOTHING = MERGING_METHODS | _words("append appendleft add")
REMOVING_METHODS = _words("clear discard pop popitem popleft remove reverse __delitem__")
METADATA = _words("shape dtype device ndim size nbytes itemsize is_cuda requires_grad")
LOOK_ONLY_AT_THE_OUTSIDE = _in("builtins", "len id type isinstance issubclass callable hasattr")
ATTRIBUTE_ACCESS = _in("builtins", "getattr setattr delattr vars")
IMPORTERS = _words("builtins.__import__ importlib.import_module")
SHALLOW_COPIES = _words("copy.copy copy.replace dataclasses.replace")
MAKE_ROWS = _words("builtins.zip itertools.product itertools.zip_longest")
METHOD_DECORATORS = _words("staticmethod classmethod property cached_property")
DECORATORS_THAT_DO_NOT_CALL = _words("numba python torch")  # by description
DYNAMIC_NAMES = _in("builtins", "eval exec globals locals") | _words("pandas.eval")
DYNAMIC_WITHOUT_ARGUMENTS = _in("builtins", "dir vars")
NAMESPACE_ACCESS = _words("user_ns user_global_ns f_globals f_locals __globals__")

THREADS = _words("threading concurrent multiprocessing")
FIND_CODE_BY_NAME = THREADS | _words("gpucells inspect numba")  # or may run it after the cell has ended
# It has the padding and truncation of whichever call of its owner came last.
BACKEND_TOKENIZER = _words("backend_tokenizer _tokenizer")
TORCHSCRIPT = "TorchScript's compiler"

# Settings of the process

BACKEND_FLAGS = _words("allow_tf32 benchmark deterministic enabled fp32_precision")
BACKEND_VARIABLES = _words("CUBLAS_WORKSPACE_CONFIG TF_CUDNN_DETERMINISTIC TF_DETERMINISTIC_OPS")
BLIND_TO_SETTINGS = _in(
    "torch", "Generator device inference_mode no_grad cuda.device_count cuda.empty_cache cuda.is_available"
)
READ_THE_ENVIRONMENT = ("os.environ", "os.getenv", "os.path.expandvars", "multiprocessing.", "subprocess.")

# Arguments of `torch.compile`

GRAPH_COMPILE_MODES = ("reduce-overhead", "max-autotune")
GRAPH_COMPILE_OPTIONS = ("triton.cudagraphs", "triton_cudagraphs")

# IPython

CODE_MAGICS = _words("time timeit prun")
HARMLESS_MAGICS = _words(
    """gputask gputasks gpuwhy gpuwait gpucancel gpudash config load_ext reload_ext unload_ext history hist
    lsmagic magic quickref pwd pdb xmode tb html markdown latex javascript js svg colors autosave
    connect_info"""
)
INSPECTING_MAGICS = _words("pinfo pinfo2 pdef pdoc psource pfile")
SHELL_MAGICS = _words("sx system sc bash sh script ls ll cat cp mv rm mkdir rmdir")
PROCESS_WIDE_MAGICS = _words(
    "reset reset_selective xdel cd env set_env matplotlib pip conda precision autoreload"
)
COMMANDS_WITHOUT_FILES = _words(
    "nvidia-smi echo printf date free hostname nproc ps pwd sleep top uname whoami"
)
COMMANDS_THAT_ONLY_READ = _words("ls ll cat head tail wc du df grep tree stat")

# Variables that are known by their names alone.
RESULT_CACHES = ("Out", "_oh")
FROM_IPYTHON = ("get_ipython", "display")
SWALLOW_ERRORS = ("suppress", "raises")
SPECIAL_NAMES = frozenset({*RESULT_CACHES, *FROM_IPYTHON, *SWALLOW_ERRORS, "torch", "argparse"})
