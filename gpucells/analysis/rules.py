"""What library calls do. Functions are keyed `package.name`, whichever submodule they are in."""

from __future__ import annotations

from dataclasses import dataclass


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _in(package: str, names: str) -> frozenset[str]:
    return frozenset(f"{package}.{name}" for name in names.split())


# Changes in place

STORING_METHODS = _words("append appendleft add insert setdefault put put_nowait __setitem__")
MERGING_METHODS = _words("extend extendleft update")
CONTAINER_MUTATORS = (
    STORING_METHODS
    | MERGING_METHODS
    | _words(
        """clear difference_update discard intersection_update move_to_end pop popitem popleft remove reverse
        rotate sort subtract symmetric_difference_update __delitem__ paste putpixel thumbnail set_epoch
        set_format set_transform"""
    )
)
BUFFER_MUTATORS = _words(
    """byteswap fill itemset partition put resize setfield setflags sort setdiag eliminate_zeros
    __setitem__ __iadd__ __isub__ __imul__ __itruediv__"""
)
MODULE_MUTATORS = _words(
    """train eval to cuda cpu half float double bfloat16 type to_empty apply load_state_dict requires_grad_
    reset_parameters reset_running_stats add_module register_module register_buffer
    register_parameter register_forward_hook register_forward_pre_hook register_full_backward_hook compile"""
)
# The same names, on objects for which they make a new value.
HARMLESS_METHODS = _words("torch.sort torch.put torch.resize pandas.add pandas.subtract pandas.append")
CHANGE_FIRST_ARGUMENT = (
    _in("builtins", "setattr delattr")
    | _in("heapq", "heapify heappop heappush heappushpop heapreplace")
    | _in("bisect", "insort insort_left insort_right")
    | _in("operator", "setitem delitem iadd isub imul itruediv iconcat")
    | _in("random", "shuffle")
    | _in("numpy", "at copyto fill_diagonal place put put_along_axis putmask shuffle")
    | _in("cupy", "at copyto fill_diagonal place put put_along_axis putmask shuffle scatter_add")
    | _in("torch", "weight_norm spectral_norm register_parametrization l1_unstructured all_reduce broadcast")
)
TRAINABLE_ALIASES = _in("torch", "Parameter")  # an optimizer will change what it was made from
ONLY_CHANGE_GRADIENTS = _in("torch", "clip_grad_norm_ clip_grad_value_")
METHODS_CHANGING_FIRST_ARGUMENT = _words("shuffle readinto recv_into")
IN_PLACE_KEYWORDS = {"inplace": True, "copy": False, "overwrite_input": True, "overwrite_a": True}
# `copy=False` only avoids a copy here.
CONVERSIONS = _words("array asarray astype to reshape DataFrame Series concat from_dlpack")

# Aliases

VIEW_METHODS = _words(
    """as_strided buffers byte children chunk conj contiguous cpu cuda detach diagonal double eval expand
    expand_as flatten float get_parameter get_submodule half int long modules movedim named_buffers
    named_children named_modules named_parameters narrow numpy parameters permute ravel reshape reshape_as
    select split squeeze state_dict swapaxes t tensor_split to to_numpy train transpose type type_as unbind
    unflatten unfold unsqueeze view view_as items keys values get pop popitem popleft setdefault
    __getitem__ __enter__"""
)
METADATA = _words("shape dtype device ndim size nbytes itemsize is_cuda requires_grad __name__ __class__")
VIEW_FUNCTIONS = frozenset(
    f"{package}.{name}"
    for package in ("torch", "numpy", "cupy")
    for name in _words(
        """array_split as_strided as_tensor asanyarray asarray ascontiguousarray atleast_1d atleast_2d
        atleast_3d broadcast_to chunk detach diagonal expand_dims flatten from_dlpack from_numpy frombuffer
        hsplit moveaxis movedim narrow nditer permute ravel reshape select sliding_window_view split squeeze
        swapaxes t to_dlpack transpose unbind unsqueeze view_as_real vsplit Parameter"""
    )
) | _words("builtins.memoryview torch.compile numpy.flip cupy.flip")
ITEM_PICKERS = _in("builtins", "next min max") | _words("random.choice heapq.heappop")
COLLECTORS = (  # a new collection or iterator with the same items
    _in("builtins", "list tuple set frozenset sorted reversed iter filter")
    | _in("itertools", "chain cycle islice")
    | _in("tqdm", "tqdm tqdm_notebook tqdm_asyncio")
    | _words("collections.deque random.sample random.choices")
)
HOLDERS = _words("builtins.dict copy.copy dataclasses.replace collections.defaultdict torch.random_split")
COPYING_CLASSES = _words("torch.DataLoader pandas.DataFrame")
LOOK_ONLY_AT_THE_OUTSIDE = _in("builtins", "len id type isinstance issubclass callable hasattr")
IGNORE_ARGUMENTS = _words("functools.wraps functools.update_wrapper")
METHOD_DECORATORS = _words("staticmethod classmethod property cached_property")
TRANSPARENT_DECORATOR_PACKAGES = _words("abc builtins contextlib dataclasses functools numba torch typing")

# Files


@dataclass(frozen=True, slots=True)
class FileUse:
    reads: int | None = None  # the position of the path among the arguments
    writes: int | None = None


_READ, _WRITE = FileUse(reads=0), FileUse(writes=0)
PATH_KEYWORDS = (
    *"f file fname filename fp path root name src dst path_or_buf filepath_or_buffer".split(),
    *"save_directory log_dir io".split(),
)
FILE_FUNCTIONS = {
    **dict.fromkeys(
        _in("torch", "load")
        | _in("numpy", "load loadtxt genfromtxt fromfile")
        | _in("pandas", "read_csv read_table read_json read_parquet read_pickle read_feather read_excel")
        | _in("os", "listdir scandir walk stat exists isfile isdir getsize getmtime")
        | _in("glob", "glob iglob")
        | _words("cupy.load joblib.load PIL.open matplotlib.imread cv2.imread scipy.loadmat scipy.load_npz")
        | _words(
            "safetensors.load_file safetensors.safe_open torchvision.ImageFolder torchvision.read_image"
        ),
        _READ,
    ),
    **dict.fromkeys(
        _in("numpy", "save savez savez_compressed savetxt memmap")
        | _in("os", "remove unlink rmdir removedirs truncate")
        | _words("cupy.save cupy.savez shutil.rmtree matplotlib.savefig matplotlib.imsave cv2.imwrite")
        | _words("scipy.savemat scipy.save_npz shelve.open torch.SummaryWriter"),
        _WRITE,
    ),
    **dict.fromkeys(
        _words("torch.save joblib.dump safetensors.save_file torchvision.save_image"), FileUse(writes=1)
    ),
    **dict.fromkeys(_in("shutil", "copy copy2 copyfile copytree"), FileUse(reads=0, writes=1)),
}
MOVES = _words("os.rename os.replace shutil.move")
MAKE_FOLDER = _words("os.mkdir os.makedirs")
OPENERS = _words(
    "builtins.open codecs.open gzip.open bz2.open lzma.open tarfile.open zipfile.ZipFile h5py.File"
)
STREAMS = _words("builtins.BytesIO builtins.StringIO")
FILE_METHODS = {
    **dict.fromkeys(
        _words(
            "to_csv to_json to_parquet to_pickle to_feather to_excel to_hdf tofile savefig save_pretrained"
        ),
        _WRITE,
    ),
    **dict.fromkeys(_words("save save_model save_to_disk"), _WRITE),
    **dict.fromkeys(_words("from_pretrained load_model load_from_checkpoint load_from_disk"), _READ),
}
PATH_READERS = _words("read_text read_bytes exists is_file is_dir stat iterdir glob rglob")
PATH_WRITERS = _words("write_text write_bytes unlink rmdir touch rename")
PATH_JOINERS = _words("os.join pathlib.Path pathlib.PurePath pathlib.PosixPath pathlib.WindowsPath")
PATH_KEEPERS = _words("builtins.str os.fspath os.abspath os.realpath os.expanduser os.normpath")
SUBPROCESSES = _in("subprocess", "run call check_call check_output Popen") | _in("os", "system popen")
PICKLERS = _words("pickle.dump pickle.dumps pickle.load pickle.loads torch.save torch.load joblib.dump")

# State outside variables

PROCESS_WIDE = (
    _in("os", "chdir putenv unsetenv umask")
    | _in("sys", "setrecursionlimit settrace setprofile")
    | _in("warnings", "catch_warnings filterwarnings simplefilter resetwarnings")
    | _in("contextlib", "redirect_stdout redirect_stderr chdir")
    | _in(
        "torch",
        """set_default_dtype set_default_tensor_type use_deterministic_algorithms set_deterministic_debug_mode
        set_detect_anomaly detect_anomaly set_float32_matmul_precision sdpa_kernel sdp_kernel flags
        set_printoptions set_num_threads set_flush_denormal enable_flash_sdp enable_math_sdp
        enable_mem_efficient_sdp set_per_process_memory_fraction profile""",
    )
    | _in("matplotlib", "use rc rc_context rcdefaults context switch_backend xkcd ion ioff")
    | _in("seaborn", "set set_theme set_style set_context set_palette")
    | _in("pandas", "set_option reset_option option_context")
    | _words("importlib.reload locale.setlocale logging.basicConfig unittest.patch IPython.capture_output")
)
GRAPH_CAPTURES = _in("torch", "graph CUDAGraph make_graphed_callables")
GRAPH_COMPILE_MODES = ("reduce-overhead", "max-autotune")
GRAPH_COMPILE_OPTIONS = ("triton.cudagraphs", "triton_cudagraphs")
PEAK_STATISTICS = _in(
    "torch",
    """max_memory_allocated max_memory_reserved max_memory_cached reset_peak_memory_stats memory_stats
    reset_max_memory_allocated reset_max_memory_cached memory_stats_as_nested_dict memory_summary""",
)
HOST_PACKAGES = _words("gpucells IPython matplotlib numpy pandas PIL scipy seaborn sklearn tqdm")
# Such streams wait by themselves for stream 0, and for no other.
OTHER_STREAMS = _words("cupy.Stream cupy.ptds numba.stream numba.per_thread_default_stream pycuda.Stream")
# These last beyond the cell, but only on the thread that calls them.
THREAD_SETTINGS = (
    _in("torch", "set_grad_enabled set_default_device set_device set_stream set_autocast_enabled")
    | _in("torch", "set_autocast_dtype set_multithreading_enabled")
    | _words("torch.set_device_index torch.set_device_idx cupy.setDevice numba.select_device")
    | _in("numpy", "seterr seterrcall set_printoptions")
    | _in("decimal", "getcontext setcontext")
    | _words("sqlite3.connect signal.signal signal.alarm asyncio.get_event_loop threading.local")
    | _words("sklearn.set_config")
)
DYNAMIC_NAMES = _in("builtins", "eval exec globals locals") | _words("pandas.eval")
DYNAMIC_WITHOUT_ARGUMENTS = _in("builtins", "dir vars")
NAMESPACE_ACCESS = _words("user_ns user_global_ns f_globals f_locals __globals__")
PYPLOT_PREFIXES = ("matplotlib.pyplot.", "seaborn.")

RECURRENT_LAYERS = _in("torch", "LSTM GRU RNN")
_TORCH = ("torch", "torch.cuda")
SEEDERS = {
    **dict.fromkeys(_in("torch", "manual_seed seed"), _TORCH),
    "torch.set_rng_state": ("torch",),
    **dict.fromkeys(_in("torch", "manual_seed_all seed_all set_rng_state_all"), ("torch.cuda",)),
    **dict.fromkeys(_in("numpy", "seed set_state"), ("numpy",)),
    **dict.fromkeys(_in("random", "seed setstate"), ("random",)),
    "cupy.seed": ("cupy",),
    **dict.fromkeys(
        _words(
            """transformers.set_seed accelerate.set_seed lightning.seed_everything
            lightning_fabric.seed_everything pytorch_lightning.seed_everything"""
        ),
        (*_TORCH, "numpy", "random"),
    ),
}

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
