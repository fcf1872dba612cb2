"""Accelerate's settings. All the instances of each of its state classes have one `__dict__` in a process."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from gpucells.patching import table
from gpucells.patching.patches import Patches, loaded

MODULE = "accelerate.state"
_GRADIENTS, _ACCELERATOR = "GradientState", "AcceleratorState"
_CLASSES = ("PartialState", _ACCELERATOR, _GRADIENTS)

State = dict[str, dict[str, Any]]  # by class, for those that have been set up


def read() -> State:
    if not (loaded(MODULE) and table.ACCELERATE_STATE.holds()):
        return {}
    state = {name: shared for name in _CLASSES if (shared := _shared(name).copy())}
    if _GRADIENTS in state:  # the rest says where a loop is, which may be another cell's
        state[_GRADIENTS] = {"plugin_kwargs": dict(state[_GRADIENTS].get("plugin_kwargs", {}))}
    return state


def has_accelerator(state: State) -> bool:
    return _ACCELERATOR in state


def write(state: State) -> None:
    """It is never empty meanwhile, since another thread may be using it."""
    for name, values in state.items():
        shared = _shared(name)
        if name == _GRADIENTS:
            getattr(loaded(MODULE), name)()  # which sets up the rest
        shared.update(values)
        for key in shared.keys() - values.keys() if name != _GRADIENTS else ():
            del shared[key]


def clear() -> None:
    for name in read():
        _shared(name).clear()


def around_new_accelerators(patches: Patches, around: Callable[..., None]) -> None:
    patches.when_supported(
        table.ACCELERATE_STATE, lambda module: patches.wrap(module.Accelerator, "__init__", around)
    )


def is_instance(thing: object) -> bool:
    cls = type(thing)
    return cls.__module__ == MODULE and cls.__name__ in _CLASSES and table.ACCELERATE_STATE.holds()


def reduce(thing: object) -> tuple[Any, ...]:
    """A plain copy would have settings of its own, and miss what its loaders and optimizers are told."""
    name = type(thing).__name__
    return _attached, (name, read().get(name))


def _attached(name: str, values: dict[str, Any] | None) -> object:
    if values and not _shared(name):
        write({name: values})
    shared = _shared(name)
    instance: object = object.__new__(getattr(loaded(MODULE), name))
    instance.__dict__ = shared
    return instance


def _shared(name: str) -> Any:
    return getattr(importlib.import_module(MODULE), name)._shared_state
