"""Every change that gpucells makes to Python or another library, and every private name that it uses.

Code that has a fallback asks its row first. Rows without one are held to their probes by the tests, which
also fail for a patch or a private name that is not here. docs/patches.md is made from this file.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections import OrderedDict
from types import MethodType

from gpucells.patching.rows import Row

_AFTER_TASKS = "When no task is left"
_AFTER_CACHED = "When no cached task runs"
_NEVER = "Never"
_IMMUTABLE_TYPE = 1 << 8  # among a type's flags


def _is_before(package: str, *release: int) -> bool:
    parts = sys.modules[package].__version__.split(".")[:2]
    return tuple(int(part) for part in parts if part.isdigit()) < release


def _methods_begin_with_their_function() -> bool:
    method = MethodType(print, object())
    return ctypes.c_void_p.from_address(id(method) + object.__basicsize__).value == id(print)


# ---- IPython and Jupyter

SHELL = Row(
    "Seeing each cell's tree and which statement runs, and forgetting failures at `%reset`",
    replaces={"<shell>": "transform_ast run_code reset"},
    also="Adds magics, event callbacks, an input transformer, a completer, an exit handler and one builtin. "
    "Keeps the builtins `get_ipython`, `exit` and `quit` as they are during a cell",
)
DEBUGGER = Row(
    "Opening a failed task's frames in `%debug`",
    replaces={"<shell>": "showtraceback debugger"},
    needs={"sys": "_getframe"},
)
SHELL_RECORDS = Row(
    "`Out`, seeds in earlier cells, and tracebacks (an error's `_render_traceback_`)",
    needs={"<namespace>": "_ih _oh"},
)
CELL_NUMBERS = Row(
    "Cell numbers in a worker's tracebacks",
    needs={"<shell>": "compile._filename_map"},
    fallback="They are left out",
    versions="ipython>=8",
)
LATE_OUTPUT = Row(
    "Sending a task's displays and widget messages to its own cell",
    replaces={
        "<shell>": "parent_header displayhook.parent_header display_pub.parent_header display_pub.publish "
        "display_pub.clear_output kernel.get_parent"
    },
    fallback="`%%gputask` blocks",
)
LATE_PRINTS = Row(
    "Sending what a task prints to its own cell",
    replaces={"<stream>": "parent_header write"},
    fallback="`%%gputask` blocks",
)
PRINT_BUFFERS = Row(
    "One buffer for each cell",
    replaces={"<stream>": "_buffer _flush_buffer"},
    needs={"<stream>": "_buffer_lock"},
    fallback="ipykernel's buffers are used",
    versions="ipykernel<6.18",
)
PRINT_LOCK = Row(
    "Forking while another task prints",
    needs={"<stream>": "_buffer_lock"},
    fallback="A child can find the lock taken",
)
TERMINAL_PRINTS = Row("Holding a task's output back in a terminal", replaces={"builtins": "print"})
KERNEL_PROMPTS = Row(
    "Refusing a task's prompt. The kernel installs one of each pair during a cell, and the other in between",
    replaces={"<shell>": "kernel.raw_input kernel._sys_raw_input kernel.getpass kernel._save_getpass"},
    fallback="The prompt is left to ipykernel",
)
PROMPTS = Row(
    "Refusing a task's `breakpoint()`, and its prompts in a terminal or a worker",
    replaces={"sys": "breakpointhook", "builtins": "input", "getpass": "getpass"},
)
IDLE_STOP = Row(
    "Stop while no cell runs",
    replaces={"<shell>": "kernel.saved_sigint_handler"},
    fallback="It is ignored; use `%gpucancel --all`",
)
MESSAGE_DATES = Row(
    "Dating messages without a deprecation warning, which a task could catch",
    replaces={"jupyter_client.session": "utcnow", "ipykernel.kernelbase": "now"},
    check=lambda: "utcnow" in sys.modules["jupyter_client.session"].utcnow.__code__.co_names,
    fallback="Jupyter dates them",
    versions="jupyter-client<8",
)
SHELL_COMMANDS = Row(
    "Cancelling a `!` command in a function that a task calls, which sets `_exit_code`",
    replaces={"<shell>": "system getoutput"},
)
TIME_FORMAT = Row("What `%time` prints in a task", needs={"IPython.core.magics.execution": "_format_time"})
TIMERS = Row(
    "Keeping `%timeit` from turning the garbage collector off while tasks run",
    replaces={"IPython.core.magics.execution": "Timer.timeit"},
)
LAB_REQUESTS = Row(
    "Keeping the lab extension's requests from becoming the parent of output",
    replaces={"<shell>": "set_parent"},
    needs={"<comm>": "_closed"},
)
LAB_REPLAY = Row(
    "Recording output for a page that reloads",
    replaces={"<shell>": "kernel.session.send"},
    undo="When recording stops",
)
WIDGET_VIEWS = Row("Sampling only while a dashboard is on show", needs={"<widget>": "_view_count"})
AUTORELOAD = Row(
    "Holding reloads back from running tasks",
    replaces={"<autoreload>": "_reloader.check"},
    fallback="Running tasks get the new code",
)

# ---- Python

IMPORTS = Row(
    "Patching a library when it is imported, and not before",
    needs={"json": "__spec__._initializing"},
    also="Adds a finder to `sys.meta_path`",
)
THREADS = Row(
    "Making a task's threads, and the work that it gives to a pool, part of the task",
    replaces={"threading": "Thread.start", "concurrent.futures.thread": "ThreadPoolExecutor.submit"},
)
LOCKS = Row(
    "Knowing which locks a thread holds, and freeing the others' in a forked child",
    needs={"<rlock>": "_is_owned _at_fork_reinit"},
    also="Adds fork handlers, which also close gpucells' pipes and renew torch's `_initialization_lock`",
    undo=_NEVER,
)
FORK = Row(
    "Forking one thread at a time, with the cell's generators, and freeing no CUDA object in the child",
    replaces={"os": "fork"},
    fallback="The system cannot fork, so there is nothing to guard",
)
CHILD_PROCESSES = Row(
    "Keeping a task's processes from a Stop that is meant for another cell, and showing their output",
    replaces={
        "subprocess": "Popen.__init__ Popen.wait",
        "os": "system posix_spawn posix_spawnp fork",
        "_posixsubprocess": "fork_exec",
    },
    check=lambda: os.path.exists("/bin/sh"),
    fallback="Stop reaches them, and their output goes to the latest cell",
)
SIGNALS = Row(
    "Signal handlers for each task",
    replaces={"_signal": "signal getsignal", "signal": "raise_signal alarm setitimer"},
    needs={"signal": "SIGURG"},
    also="Handles SIGURG",
    fallback="`signal.signal` fails in tasks",
)
WARNING_FILTERS = Row(
    "Undoing filters in any order, through a block's `_filters`, `_showwarning` and `_showwarnmsg_impl`",
    replaces={"warnings": "catch_warnings.__enter__ catch_warnings.__exit__"},
)
SUSPENDING = Row(
    "Holding a thread, so that cells take turns with the GIL, unless `sys._is_gil_enabled` denies one",
    needs={"ctypes": "pythonapi.PyThreadState_Get", "sys": "_current_frames"},
    also="Takes a `sys.monitoring` tool id. In Python 3.11, sets a tracer with `_PyEval_SetTrace`",
    check=lambda: hasattr(sys, "monitoring") or hasattr(ctypes.pythonapi, "_PyEval_SetTrace"),
    fallback="Cells that fight over the GIL do not take turns",
    undo="When the thread goes on. The tool id stays",
)
EVENT_LOOP = Row(
    "`await` in a foreground task",
    replaces={"<loop>": "_ready"},
    needs={"<loop>": "_run_once", "asyncio": "_enter_task _leave_task _get_running_loop Handle._context"},
    undo="When the statement ends",
)
GRADIENTS = Row(
    "Reading a gradient only while no thread is clearing one",
    needs={"sys": "_current_frames"},
    also="Without the GIL, stops all threads for this and the next, with `_PyEval_StopTheWorld`",
)
LOCALS = Row(
    "Reading a running function's locals",
    needs={"sys": "_current_frames"},
    also="In Python 3.11, reads them from the frame's memory",
)
ENVIRONMENT = Row(
    "Keeping the latest cell's `PYTHONHASHSEED` and its like", replaces={"os": "_Environ.__setitem__"}
)
FILE_ACCESS = Row(
    "Seeing which files a task opens, and which programs it starts",
    needs={"sys": "addaudithook _getframe"},
    also="Adds audit hooks when a task first needs them",
    undo="Never, as Python cannot remove them",
)
LOOKUPS = Row(
    "Seeing what a cached task asks about files, the environment and modules",
    replaces={
        "os": "stat lstat fstat access readlink getcwd _Environ.__getitem__ _Environ.__iter__",
        "importlib": "_bootstrap._gcd_import",
    },
    also="Adds the replacements to `os.supports_fd` and its like",
    undo=_AFTER_CACHED,
)
FOLDER_ENTRIES = Row(
    "Seeing which entries of a folder a cached task asks about",
    replaces={"os": "DirEntry.stat"},
    check=lambda: not os.DirEntry.__flags__ & _IMMUTABLE_TYPE,
    fallback="`os.scandir` is watched, and every entry counts",
    undo=_AFTER_CACHED,
)
FOLDERS = Row("The fallback of the row above", replaces={"os": "scandir"}, undo=_AFTER_CACHED)
PYTHON_OBJECTS = Row(
    "Following, comparing and sending objects, and what an `lru_cache` remembers",
    needs={
        "functools": "_lru_cache_wrapper",
        "collections": "_tuplegetter",
        "copyreg": "_slotnames",
        "abc": "ABC._abc_impl",
        "enum": "Enum._member_map_",
        "<namespace_path>": "_path",
    },
)
ARGUMENTS = Row(
    "Parsing options", needs={"argparse": "_ExtendAction", "<parser>": "_negative_number_matcher"}
)
WORKER_PROCESS = Row(
    "Giving a worker the kernel's modules and settings, and the kernel its output",
    also="In a worker only: replaces the standard streams, adds import hooks, hears `putenv` and copies "
    "the settings",
    undo="When the task or the worker ends",
)
WORKER_NOTEBOOK = Row(
    "Letting libraries in a worker find the notebook, and show widgets in it",
    also="In a worker only: renames the shell, and replaces `get_ipython`, `create_comm` and `Comm`",
    needs={"<widget>": "_model_name _model_module _model_module_version"},
    undo="When the worker ends",
)
ACCELERATE_STATE = Row(
    "Carrying Accelerate's settings to and from workers, in the order of cells",
    replaces={"accelerate": "Accelerator.__init__"},
    needs={
        "accelerate.state": "PartialState._shared_state AcceleratorState._shared_state "
        "GradientState._shared_state"
    },
    fallback="An `Accelerator` that has travelled has a copy of them",
)
MODULE_TRAINER = Row(
    "Keeping a LightningModule's trainer when it travels",
    also="Looks for `_trainer`, and sets it in the copy",
    undo=_NEVER,
)
LOG_VERSIONS = Row(
    "Numbering Lightning's `version_N` folders in the order of cells",
    replaces={
        "lightning.pytorch": "trainer.call._call_setup_hook loggers.TensorBoardLogger._get_next_version",
        "lightning.fabric.loggers": "TensorBoardLogger._get_next_version CSVLogger._get_next_version",
    },
    fallback="They are numbered in the order in which fits begin",
)
PL_LOG_VERSIONS = Row(
    "The same under the name `pytorch_lightning`",
    replaces={
        "pytorch_lightning": "trainer.call._call_setup_hook loggers.TensorBoardLogger._get_next_version",
        "lightning_fabric.loggers": "TensorBoardLogger._get_next_version CSVLogger._get_next_version",
    },
    fallback="They are numbered in the order in which fits begin",
)

# ---- Random numbers

_IN_TURN = "Tasks run in turn, in the foreground"

PYTHON_GENERATOR = Row(
    "A `random` generator for each task",
    replaces={"random": "_inst.getstate _inst.setstate"},
    also="Redirects the module's functions, wherever a module or the notebook holds them",
    fallback=_IN_TURN,
    undo=f"{_AFTER_TASKS}; those that seed, at unload",
)
BOUND_METHODS = Row(
    "Redirecting a draw in place, whoever holds the method",
    needs={"ctypes": "pythonapi.Py_IncRef pythonapi.Py_DecRef"},
    also="Writes to a bound method's slot for its function",
    check=_methods_begin_with_their_function,
    fallback="Names are rebound",
    undo=f"{_AFTER_TASKS}; those that seed, at unload",
)
NUMPY_GENERATOR = Row(
    "A `numpy.random` generator for each task. Its `_seed_seq` tells whether it was seeded",
    replaces={"numpy.random.mtrand": "_rand"},
    needs={"numpy.random.mtrand": "_rand._bit_generator"},
    also="Redirects the module's functions likewise, and registers a reducer with `copyreg`",
    fallback=_IN_TURN,
    undo=f"{_AFTER_TASKS}; those that seed, at unload",
)
SCIPY_GENERATOR = Row(
    "Redirecting distributions, which took numpy's generator when they were imported",
    needs={
        "scipy.stats._distn_infrastructure": "rv_generic",
        "scipy.stats._multivariate": "multi_rv_generic",
    },
    also="Gives those classes a property `_random_state`",
    fallback="A task that draws from one fails, and says why",
    undo=_AFTER_TASKS,
)
CUPY_GENERATOR = Row(
    "A `cupy.random` generator for each task. Its `_rk_seed` stands for its state",
    replaces={"cupy.random": "_generator._random_states RandomState.seed"},
    also="Redirects `cupy.random.seed` likewise",
    fallback=_IN_TURN,
    undo=f"{_AFTER_TASKS}; the method, at unload",
)
TORCH_GENERATORS = Row(
    "torch generators for each task",
    replaces={"torch": "random.default_generator cuda.default_generators"},
    needs={
        "torch": "default_generator._cdata library.Library._destroy ops.aten.rand.default._op",
        "torch._C": "_parse_dispatch_key _dispatch_tls_set_dispatch_key_included "
        "_dispatch_tls_is_dispatch_key_included _dispatch_get_all_op_names _get_operation_overload "
        "_dispatch_has_kernel_for_dispatch_key _ExcludeDispatchKeyGuard _is_tracing _get_dispatch_mode "
        "_TorchDispatchModeKey _is_torch_function_mode_enabled _VariableFunctions TensorBase",
    },
    also="Registers a kernel for each random operator on the unused dispatch key `DeferredInit`",
    fallback=_IN_TURN,
    undo=f"{_AFTER_TASKS}; the kernels, at unload",
)
QUICK_DROPOUT = Row(
    "Dropout without the cost of a Python kernel",
    replaces={"torch.nn.functional": "_VF"},
    needs={
        "torch": "_VF.dropout jit._builtins._get_builtin_table",
        "torch._C": "_dispatch_tls_is_dispatch_key_excluded _are_functorch_transforms_active",
    },
    also="Tells TorchScript which operator the replacement is",
    fallback="It goes through the kernels, as other draws do",
    undo=f"{_AFTER_TASKS}; TorchScript's entry, at unload",
)
WAITING_SEEDS = Row("Seeds set before CUDA starts", needs={"torch.cuda": "_lazy_call _lazy_seed_tracker"})
UNTRACED_DRAWS = Row(
    "Keeping Dynamo from tracing a redirected draw",
    needs={"torch._dynamo": "trace_rules.add"},
    also="Adds gpucells to the packages that Dynamo skips",
    fallback="Dynamo's own rules apply",
    undo=_NEVER,
)
IMPORT_LOCKS = Row(
    "A draw during an import that another task waits for",
    needs={"importlib._bootstrap": "_blocking_on _find_and_load"},
    fallback="Two tasks that import that module can hang",
)

# ---- torch

TENSORS = Row(
    "Finding what changed a tensor, storing it, and filling in one that is still in a worker",
    needs={
        "torch": "Tensor._version Tensor._use_count Tensor._backward_hooks Tensor._make_subclass "
        "Tensor._indices Tensor._values optim.Optimizer._patch_step_function _tensor_str.PRINT_OPTS",
        "torch._C": "DisableTorchFunction _DisableTorchDispatch _disabled_torch_function_impl "
        "_swap_tensor_impl",
        "<function>": "_backward_cls._forward_cls",
        "<storage>": "_untyped_storage",
    },
)
SAVED_TENSORS = Row(
    "Telling whether an old graph has been freed, by its nodes' `_raw_saved_` attributes",
    needs={"torch._C": "_functions.MulBackward0._raw_saved_self _functions.MulBackward0._saved_self"},
)
MODULES_AND_OPERATORS = Row(
    "Judging what a call reads and changes",
    needs={
        "torch": "ops.aten.rand.default._schema _C._dispatch_has_kernel",
        "<lstm>": "_parameters _buffers _modules _forward_hooks _forward_pre_hooks _flat_weights",
        "<lazy>": "_initialize_hook",
        "<compiled>": "_torchdynamo_orig_callable",
        "<backend>": "_torchdynamo_orig_backend",
    },
)
THREAD_MODES = Row(
    "Running in the foreground under a profiler or a dispatch mode",
    needs={"torch": "autograd._profiler_enabled _C._len_torch_dispatch_stack"},
)
AUTOCAST = Row(
    "Sharing the one cache of cast weights",
    replaces={"torch": "autocast.__enter__ autocast.__exit__"},
    needs={"<autocast>": "_enabled _cache_enabled"},
)
GRAD_MODES = Row(
    "Knowing whether an autocast block has recorded gradients",
    replaces={
        "torch": "set_grad_enabled.__init__ enable_grad.__enter__ enable_grad.__exit__ "
        "inference_mode.__enter__ inference_mode.__exit__ set_grad_enabled.__enter__ "
        "set_grad_enabled.__exit__"
    },
    needs={"torch": "autograd._get_sequence_nr"},
)
LOADER_WORKERS = Row(
    "Failing only the cell that uses a dead worker",
    replaces={
        "torch.utils.data": "dataloader._MultiProcessingDataLoaderIter.__init__ "
        "dataloader._MultiProcessingDataLoaderIter._try_get_data "
        "_utils.signal_handling._error_if_any_worker_fails"
    },
    fallback="It raises in the running plain cell",
)
UNCOMPILED_WRAPPERS = Row(
    "Keeping Dynamo from compiling gpucells' wrappers after a graph break",
    needs={
        "torch._C": "_dynamo.eval_frame.set_code_exec_strategy _dynamo.eval_frame._FrameExecStrategy "
        "_dynamo.eval_frame._FrameAction.SKIP"
    },
    fallback="Dynamo's own rules apply",
)
COMPILER_LOCK = Row(
    "Letting the compiler enter `autocast` without waiting",
    needs={"torch._dynamo.convert_frame": "compile_lock._is_owned"},
    fallback="It waits as a cell does",
)
FX_PATCHER = Row(
    "Keeping FX from tracing other threads' modules",
    replaces={"torch.fx._symbolic_trace": "_Patcher.patch_method"},
    fallback="A task that compiles can fail the others",
)
FX_FLAG = Row(
    "Calling a compiled function while another thread traces",
    replaces={"torch.fx._symbolic_trace": "is_fx_symbolic_tracing"},
    needs={"torch.fx._symbolic_trace": "_is_fx_tracing_flag"},
    fallback="torch's own is used",
    versions="torch<2.12",
)
COMPILED_OBJECTS = Row(
    "Each task's own streams and events in compiled code",
    replaces={"torch._dynamo.graph_bytecode_inputs": "index_to_external_object_weakref keep_alive"},
    also="Replaces the first in AOTAutograd's `runtime_wrappers` too",
    fallback="Compiled code may fail, or get another task's streams and events",
)
FAKE_DEVICE = Row(
    "Compiling in several threads without a GPU",
    replaces={"torch._C": "_ensureCUDADeviceGuardSet"},
    check=lambda: _is_before("torch", 2, 14),
    fallback="torch's own is used",
    undo="At unload. The thread that keeps the device stays",
    versions="torch<2.14",
)
GRAPH_TREES = Row(
    "`reduce-overhead` on any thread",
    replaces={"torch._inductor.cudagraph_trees": "get_obj"},
    needs={"torch._C": "_is_key_in_tls _stash_obj_in_tls"},
    check=lambda: not hasattr(sys.modules["torch._inductor.cudagraph_trees"], "_initialize_tls"),
    fallback="torch's own is used",
    versions="torch<2.12",
)

# ---- CUDA

CAPTURES = Row(
    "Guarding a graph's capture from other cells",
    replaces={"torch.cuda": "CUDAGraph.capture_begin CUDAGraph.capture_end"},
)
REPLAYS = Row(
    "Replaying a graph with the cell's own random numbers",
    replaces={"torch.cuda": "CUDAGraph.replay"},
    needs={"torch._C": "_cuda_getCurrentRawStream"},
    undo="At unload, when each graph that may draw gets a subclass that keeps doing this",
)
GRAPH_ENDS = Row(
    "Freeing a graph only after its last replay",
    replaces={"torch.cuda": "CUDAGraph.__del__ CUDAGraph.reset"},
    fallback="It is freed at once",
    versions="torch>=2.14",
)
OWN_STREAMS = Row(
    "Side and capture streams that no other cell has",
    replaces={"torch.cuda": "Stream.__new__ graph.__init__"},
)
TASK_TREES = Row(
    "Each task's own graphs for `reduce-overhead`",
    replaces={
        "torch._inductor.cudagraph_trees": "get_obj cudagraphify_impl GenerationTracker MarkStepBox",
        "torch._dynamo.eval_frame": "install_generation_tagging_init RunOnlyContext.__init__",
        "torch._C": "_cuda_clearCublasWorkspaces",
    },
    needs={
        "torch._inductor.cudagraph_trees": "local CUDAGraphTreeManager.shutdown "
        "CUDAGraphNode.path_live_weakrefs CUDAWarmupNode.path_live_weakrefs StorageWeakRefWrapper.expired"
    },
    check=lambda: sys.modules["torch"].__version__ >= "2.14",
    fallback="Such cells get the GPU to themselves",
    versions="torch>=2.14",
)
CALL_COUNT = Row(
    "Counting each task's calls of compiled code",
    replaces={"torch._dynamo.eval_frame": "GenerationTracker"},
    fallback="They are counted in `install_generation_tagging_init`",
    versions="torch>=2.16",
)
DEVICE_WAITS = Row(
    "Keeping waits for a whole device out of a capture",
    replaces={
        "torch._C": "_cuda_synchronize _cuda_emptyCache _host_emptyCache _accelerator_synchronizeDevice"
    },
    fallback="Such a call can spoil another cell's capture",
)
SIDE_STREAMS = Row(
    "Noticing the streams that a cell switches to",
    replaces={"torch.cuda": "_set_stream_by_id Stream.__enter__", "torch._C": "_accelerator_setStream"},
    fallback="Later cells do not wait for work on them",
)
CONTEXTS = Row(
    "Leaving alone the devices that have no context",
    needs={"torch._C": "_cuda_hasPrimaryContext"},
    fallback="Every device gets streams, and the allocator's totals are not read",
)
GRADIENT_WARNING = Row(
    "No warning about streams that gpucells chose",
    needs={
        "torch": "autograd.graph.set_warn_on_accumulate_grad_stream_mismatch "
        "_C._warn_on_accumulate_grad_stream_mismatch"
    },
    also="Turns that warning off",
    fallback="torch may warn",
)
MEMORY_STATISTICS = Row(
    "Totals, and statistics for each task",
    replaces={"torch._C": "_cuda_memoryStats _cuda_resetPeakMemoryStats"},
)
ALLOCATOR_LOG = Row(
    "Memory by task, without walking all live tensors",
    replaces={"torch.cuda": "memory._record_memory_history"},
    needs={"torch._C": "_cuda_isHistoryEnabled _cuda_memorySnapshot _cuda_record_memory_history"},
    also="Turns the log on",
    fallback="Peaks come from snapshots alone",
    undo="At unload. The log also when the user asks for it",
)
OUT_OF_MEMORY = Row(
    "Making room when torch has run out",
    needs={"torch._C": "_cuda_attach_out_of_memory_observer"},
    also="Adds an observer",
    fallback="A plain cell that runs out frees no other cache",
    undo="Never, as torch cannot remove it",
)
SPILLING = Row(
    "Moving a storage's bytes to the host and back, once all of its holders are known",
    needs={
        "torch": "Tensor._base UntypedStorage._cdata UntypedStorage._swap_data_ptr_",
        "torch._C": "_has_Standard_Deleter _set_storage_data_ptr_access_error_msg _storage_Use_Count",
    },
    also="Gives the tensors a subclass meanwhile",
    fallback="`GPUCells.spill` moves nothing",
    undo="When they come back",
    versions="torch>=2.14",
)
STREAM_WORKSPACES = Row(
    "Releasing one stream's cuBLAS workspaces",
    needs={"<libtorch>": "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st"},
    fallback="They go only when no task is left",
    versions="torch>=2.14",
)
ALL_WORKSPACES = Row(
    "Releasing all cuBLAS workspaces",
    needs={"torch._C": "_cuda_clearCublasWorkspaces"},
    fallback="They stay",
)
CUPY_ALLOCATOR = Row(
    "Making room when CuPy's pool runs out",
    needs={"cupy": "cuda.get_allocator cuda.set_allocator"},
    also="Sets an allocator around the default pool's",
)

# ---- Other libraries

FIGURES = Row(
    "pyplot figures for each task",
    replaces={"matplotlib._pylab_helpers": "Gcf.figs"},
    check=lambda: isinstance(sys.modules["matplotlib._pylab_helpers"].Gcf.figs, OrderedDict),
    fallback="Cells that use pyplot are ordered",
)
DRAWING = Row(
    "Drawing in several cells",
    replaces={"matplotlib.figure": "Figure._render_lock"},
    fallback="Only saving is locked",
)
SAVING = Row(
    "Saving figures in several cells", replaces={"matplotlib.backend_bases": "FigureCanvasBase.print_figure"}
)
MATHTEXT_CACHE = Row(
    "Formulas in several cells, each with its thread's fonts",
    replaces={"matplotlib.mathtext": "MathTextParser._parse_cached"},
    needs={"matplotlib.mathtext": "MathTextParser._parse_cached.__wrapped__"},
    fallback="The public `parse` is locked",
)
MATHTEXT = Row("The fallback of the row above", replaces={"matplotlib.mathtext": "MathTextParser.parse"})
BACKEND_START = Row(
    "Starting matplotlib's backend once",
    replaces={"matplotlib.pyplot": "_get_backend_mod"},
    fallback="One of two first figures can miss the backend's settings",
)
PLOTLY_TEMPLATES = Row(
    "Reading plotly's default template in several cells",
    replaces={"plotly.express": "_core.apply_default_cascade"},
    fallback="One of two first figures can fail",
)
SEABORN_GRIDS = Row(
    "Making figures while seaborn has `figure.autolayout` off",
    replaces={"seaborn.axisgrid": "_disable_autolayout", "matplotlib.figure": "Figure.__init__"},
    fallback="Another cell's figure can miss that setting",
)
TQDM_BARS = Row(
    "tqdm's positions for each cell",
    replaces={"tqdm.std": "tqdm._instances tqdm.refresh TMonitor.__init__"},
    needs={"tqdm.std": "TqdmDefaultWriteLock.th_lock"},
    fallback="Bars of different cells count as nested",
)
RICH_DISPLAYS = Row(
    "rich's live displays for each cell, by their `_redirect_stdout`, `_redirect_stderr` and `_nested`",
    replaces={
        "rich.live": "Live.start Live.stop Live.refresh Live._enable_redirect_io Live._disable_redirect_io"
    },
    also="Gives `Console` the properties `_live`, `_live_stack` and `_render_hooks`. "
    "While a display is live, replaces `sys.stdout` and `sys.stderr` in rich's place",
    fallback="Displays on one console are shown in one cell",
)
SVM_SOLVERS = Row(
    "Fitting SVMs in several cells",
    replaces={"sklearn.svm._base": "liblinear.train_wrap libsvm.fit libsvm_sparse.libsvm_sparse_train"},
    fallback="Seeded SVMs can differ",
)
BLAS_LIMIT = Row(
    "Giving BLAS its threads back when the last of several fits ends",
    replaces={"sklearn.utils.parallel": "ThreadpoolController _threadpool_controller"},
    fallback="BLAS can stay on one thread",
)
JOBLIB_POOLS = Row(
    "A pool of processes for each task",
    replaces={"joblib._parallel_backends": "get_memmapping_executor"},
    needs={"joblib.executor": "_executor_args", "joblib.externals.loky.reusable_executor": "_executor"},
    fallback="Tasks share one pool",
)
JOBLIB_WORKERS = Row(
    "Keeping the pool's processes from a Stop that is meant for another cell",
    replaces={"joblib.externals.loky.process_executor": "ProcessPoolExecutor._adjust_process_count"},
    fallback="Stop reaches those that a plain cell started",
)
XGBOOST_CACHES = Row(
    "Sharing a `DMatrix` or a booster",
    replaces={
        "xgboost.core": "_LIB.XGBoosterUpdateOneIter _LIB.XGBoosterTrainOneIter _LIB.XGBoosterEvalOneIter "
        "_LIB.XGBoosterTrainOneIterWithSplitGrad _LIB.XGBoosterPredictFromDMatrix "
        "_LIB.XGDMatrixSliceDMatrixEx _LIB.XGDMatrixGetQuantileCut _LIB.XGDMatrixGetDataAsCSR "
        "_LIB.XGDMatrixGetInfoRef _LIB.XGDMatrixSaveBinary",
        "xgboost": "train",
        "xgboost.training": "train",
    },
    fallback="Two trainings on one matrix can differ or crash",
)
LIGHTNING_SEEDS = Row(
    "Keeping a later cell's `seed_everything` from a running fit",
    replaces={
        f"{package}.utilities.{module}": "os"
        for package in ("lightning.fabric", "lightning_fabric")
        for module in ("seed", "data")
    },
    fallback="A loader's workers can be seeded as that cell asks",
)
LIGHTNING_MEMORY = Row(
    "Keeping other cells' cuBLAS workspaces when a fit starts or ends",
    replaces={
        f"{package}.accelerators.cuda": "_clear_cuda_memory"
        for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
    },
    fallback="Lightning frees them",
)
SUMMARY_FOLDERS = Row(
    "A folder for each `SummaryWriter` that is given none",
    replaces={"torch.utils.tensorboard.writer": "SummaryWriter.__init__"},
    fallback="Those that start in one second share a folder",
)
INDEX_TABLES = Row(
    "Reading one index in several cells",
    replaces={"pandas": "Index._engine MultiIndex._engine"},
    check=lambda: (
        _is_before("pandas", 3, 1) and hasattr(vars(sys.modules["pandas"].Index).get("_engine"), "fget")
    ),
    fallback="pandas' own is used",
    versions="pandas<3.1",
)
LAZY_MODULES = Row(
    "Importing transformers in several cells",
    replaces={"transformers.utils.import_utils": "_LazyModule.__init__"},
    fallback="One of two first imports can fail",
)
MODEL_LOADING = Row(
    "Loading a model beside other cells",
    replaces={
        "transformers.modeling_utils": "local_torch_dtype apply_patches PreTrainedModel.initialize_weights",
        "transformers.initialization": "no_tie_weights meta_device_safe_creation_ops",
    },
    needs={"transformers.initialization": "TORCH_MODULES_TO_PATCH TORCH_INIT_FUNCTIONS"},
    also="During a load: `tie_weights`, `torch.nn.init`, `get_default_dtype` and a tensor's `__init__`",
    fallback="A load can change other cells' dtypes and initial weights",
)
TOKENIZER_CALLS = Row(
    "Calling one tokenizer in several cells",
    replaces={
        "transformers.tokenization_utils_base": "PreTrainedTokenizerBase.__call__ "
        "PreTrainedTokenizerBase.encode PreTrainedTokenizerBase.save_pretrained"
    },
    also="Looks for `_switch_to_target_mode`",
    fallback="A call can get another's padding",
)
FAST_TOKENIZER_CALLS = Row(
    "The same for its `tokenize`",
    replaces={"transformers.tokenization_utils_tokenizers": "TokenizersBackend._encode_plus"},
    fallback="A call can lose its padding",
)
TOKENIZER_HASHES = Row(
    "Mapping a data set with a tokenizer that other cells call",
    replaces={"datasets.fingerprint": "dumps"},
    fallback="A call can lose its padding",
)
PANDAS_OPTIONS = Row(
    "Options in the cache's key",
    needs={"pandas": "_config.config._global_config"},
    fallback="Nothing is cached",
)
CACHED_MODELS = Row(
    "Leaving transformers' `_output_capturing_hooks_installed`, `_original_object_hash` and the settings of "
    "`_tokenizer` out of the cache's key, where they exist",
)
ARRAYS_AND_FRAMES = Row(
    "Recognising numpy's functions, finding what changed a frame, and giving a worker pandas' options",
    needs={
        "numpy": "_core._multiarray_umath._ArrayFunctionDispatcher",
        "pandas": "DataFrame._iter_column_arrays Series._values _config.config._registered_options "
        "_config.config._deprecated_options",
    },
)
RAY_NODES = Row(
    "What is free on each node of a cluster", needs={"ray._private.state": "available_resources_per_node"}
)

ROWS = {name: row for name, row in globals().items() if isinstance(row, Row)}
