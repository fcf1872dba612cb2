"""Objects of training libraries whose own pickles, being meant for files, would not be the same object."""

from __future__ import annotations

import copyreg
import pickle
import sys
from collections.abc import Callable
from typing import Any

from gpucells.isolation import accelerate_state

_LIGHTNING = ("lightning.pytorch.core.module", "pytorch_lightning.core.module")


def reduce(thing: Any, can_go: Callable[[object], bool]) -> tuple[Any, ...] | None:
    """None for any other object."""
    cls = type(thing)
    if accelerate_state.is_instance(thing):
        return accelerate_state.reduce(thing)
    if _is_a(cls, "accelerate.utils.operations", "ConvertOutputsToFp32"):  # a model in mixed precision
        return copyreg.__newobj__, (cls,), {**vars(thing)}  # type: ignore[attr-defined]
    if _is_a(cls, "accelerate.optimizer", "AcceleratedOptimizer"):  # which is an optimizer only in name
        return thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # type: ignore[no-any-return]
    if (trainer := trainer_of(thing)) is not None and can_go(trainer):
        make, arguments, state, *rest = thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return make, arguments, state | {"_trainer": trainer} if type(state) is dict else state, *rest
    return None


def trainer_of(thing: object) -> Any:
    """Of a LightningModule."""
    is_module = any(_is_a(type(thing), module, "LightningModule") for module in _LIGHTNING)
    return vars(thing).get("_trainer") if is_module else None


def _is_a(cls: type, module: str, name: str) -> bool:
    return module in sys.modules and vars(sys.modules[module]).get(name) in cls.__mro__
