"""`torch.compile` in several threads, and which objects work with CUDA graphs."""

from __future__ import annotations

import _thread
import functools
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable
from importlib import metadata
from types import FunctionType
from typing import Any, TypeVar

from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

F = TypeVar("F", bound=Callable[..., Any])
_DIVIDED = (
    "2.14.",
    "2.15.",
    "2.16.",
)  # releases for which the probe is known to hold, before it can be asked


def graphs_are_shared() -> bool:
    """Whether tasks would share the graphs of compiled code. See `cuda/graph_trees.py`."""
    if trees := loaded("torch._inductor.cudagraph_trees"):
        return type(getattr(trees, "MarkStepBox", type)) is type  # ours has a metaclass
    torch = loaded("torch")
    release = (
        str(torch.__version__)
        if torch
        else next((d.version for d in metadata.distributions(name="torch")), "")
    )
    return not release.startswith(_DIVIDED)


def captures_graphs(function: FunctionType) -> bool:
    """Whether it is from `make_graphed_callables`, or was compiled to capture graphs that tasks share."""
    if function.__code__.co_qualname.startswith("make_graphed_callables."):
        return True
    return is_compiled_to_capture(function) and graphs_are_shared()


def is_compiled_to_capture(function: FunctionType) -> bool:
    if "_torchdynamo_orig_callable" not in vars(function):
        return False
    for cell in function.__closure__ or ():
        if type(backend := cell.cell_contents).__name__ == "CatchErrorsWrapper":
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend
            name, config = getattr(backend, "compiler_name", None), getattr(backend, "config", {})
            if name == "inductor":
                settings = loaded("torch._inductor.config")
                return bool(config.get("triton.cudagraphs", settings and settings.triton.cudagraphs))
            return name == "cudagraphs"
    return False


def never_compiled(function: F) -> F:
    """For our wrappers of torch's calls. After a graph break Dynamo would compile them, and all they call."""
    if table.UNCOMPILED_WRAPPERS.holds():
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_compiling_here() -> bool:
    return table.COMPILER_LOCK.holds() and sys.modules["torch._dynamo.convert_frame"].compile_lock._is_owned()


def allow_threads(patches: Patches) -> None:
    patches.when_supported(table.FX_PATCHER, functools.partial(_trace_one_thread, patches))
    patches.when_supported(table.FX_FLAG, functools.partial(_notice_own_tracing, patches))
    patches.when_imported("torch._subclasses.fake_tensor", lambda _: _keep_fake_device(patches))
    patches.when_supported(table.GRAPH_TREES, functools.partial(_trees_anywhere, patches))


def _trace_one_thread(patches: Patches, fx: Any) -> None:
    """While it compiles, FX replaces `Module.__call__`, and would take other threads' modules for its own."""
    patch = fx._Patcher.patch_method

    def patch_method(patcher: Any, cls: type, name: str, new: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is not sys.modules["torch"].nn.Module:
            return patch(patcher, cls, name, new, *args, **kwargs)
        thread, old = threading.get_ident(), getattr(cls, name)

        @functools.wraps(new)
        def by_thread(*args: Any, **kwargs: Any) -> Any:
            return (new if threading.get_ident() == thread else old)(*args, **kwargs)

        return patch(patcher, cls, name, by_thread, *args, **kwargs)

    patches.set(fx._Patcher, "patch_method", patch_method)


def _notice_own_tracing(patches: Patches, fx: Any) -> None:
    """torch 2.11 refuses to call a compiled function while any thread is tracing."""
    anyone = fx.is_fx_symbolic_tracing

    def this_thread() -> bool:
        return bool(anyone()) and any(
            frame.f_code.co_filename == fx.__file__ for frame, _ in traceback.walk_stack(sys._getframe())
        )

    patches.set(fx, "is_fx_symbolic_tracing", this_thread)


def _keep_fake_device(patches: Patches) -> None:
    """With no GPU, torch 2.11 compiles against a pretend one, which it frees with the thread that made it.

    The next compilation then crashes. So it is made on a thread that never ends.
    """
    if not table.FAKE_DEVICE.holds():
        return
    torch = sys.modules["torch"]
    ensure = torch._C._ensureCUDADeviceGuardSet

    def ensure_for_good() -> None:
        if not forks.in_child():
            _on_a_lasting_thread(ensure)
        ensure()

    patches.set(torch._C, "_ensureCUDADeviceGuardSet", ensure_for_good)


@functools.cache
def _on_a_lasting_thread(work: Callable[[], object]) -> None:
    done = threading.Event()

    def work_and_stay() -> None:
        try:
            work()
        finally:
            done.set()
        threading.Event().wait()

    _thread.start_new_thread(work_and_stay, ())
    done.wait()


def _trees_anywhere(patches: Patches, trees: Any) -> None:
    """torch 2.11 sets up `reduce-overhead` only for the thread that imports it, which may be a task's."""
    get, state = trees.get_obj, sys.modules["torch"]._C

    def get_obj(local: Any, name: str) -> Any:
        if not (hasattr(local, name) or state._is_key_in_tls(name)):
            local.tree_manager_containers, local.tree_manager_locks = {}, defaultdict(forks.lock)
            for key, value in vars(local).items():
                state._stash_obj_in_tls(key, value)  # for autograd's threads
        return get(local, name)

    patches.set(trees, "get_obj", get_obj)
