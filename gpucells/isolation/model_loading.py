"""Let transformers build and load models beside other cells.

While it does, it sets torch's default dtype, and replaces functions of torch and methods of its own. Here
each of those holds only for the thread. A lock would not shield other users of torch, and its holder may have
to wait for an earlier task's random numbers.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.isolation.default_dtype import DefaultDtype, function_mode
from gpucells.isolation.thread_patches import Function, Shared, ThreadPatch
from gpucells.patching import table
from gpucells.patching.patches import Patches


def isolate_loading(patches: Patches, tasks_run: Callable[[], bool]) -> None:
    def isolate(modeling: Any) -> None:
        torch, init = modeling.torch, modeling.init
        _separate_dtypes(patches, modeling, tasks_run)
        _separate_initialisers(patches, modeling.PreTrainedModel, init, torch)
        _share_replaced_classes(patches, modeling)
        tying = ThreadPatch(modeling.PreTrainedModel, "tie_weights")

        def linspace_on_cpu(function: Function, args: Any, kwargs: Any) -> Any:
            return function(*args, **{"device": "cpu"} | kwargs if function is torch.linspace else kwargs)

        patches.set(init, "no_tie_weights", lambda: tying.using(lambda *args, **kwargs: None))
        patches.set(init, "meta_device_safe_creation_ops", lambda: function_mode(torch, linspace_on_cpu))

    patches.when_supported(table.MODEL_LOADING, isolate)


def _separate_dtypes(patches: Patches, modeling: Any, tasks_run: Callable[[], bool]) -> None:
    default = DefaultDtype(modeling.torch)

    def local_dtype(for_process: Function, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if tasks_run() and dtype.is_floating_point:
            return default.using(dtype)
        return for_process(dtype, *args, **kwargs)

    patches.wrap(modeling, "local_torch_dtype", local_dtype)


def _separate_initialisers(patches: Patches, model: Any, init: Any, torch: Any) -> None:
    """Its versions of `torch.nn.init` skip weights that were loaded, which another cell may mean to reset."""
    guarded = [
        (ThreadPatch(module, name), getattr(init, name))
        for module in filter(None, map(sys.modules.get, init.TORCH_MODULES_TO_PATCH))
        for name in init.TORCH_INIT_FUNCTIONS
        if hasattr(module, name)
    ]

    @contextlib.contextmanager
    def guard() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for patch, function in guarded:
                stack.enter_context(patch.using(function))
            yield

    undecorated = inspect.unwrap(model.initialize_weights)
    patches.set(model, "initialize_weights", torch.no_grad()(guard()(undecorated)))


def _share_replaced_classes(patches: Patches, modeling: Any) -> None:
    """Those of `register_patch_mapping`, which are the same for every thread."""
    apply = modeling.apply_patches
    registered = Shared(apply)

    def apply_once(mapping: Any = None) -> Any:
        return registered.entered() if mapping is None else apply(mapping)

    patches.set(modeling, "apply_patches", apply_once)
