"""Whether a call, a context manager or a decorator turns the recording of gradients "on" or "off"."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType, MethodType

from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.descriptions import Call
from gpucells.analysis.observations import observed
from gpucells.model.shallow import attributes

_MANAGERS = {"torch.no_grad": "off", "torch.enable_grad": "on"}


def of_calls(calls: Iterable[Call]) -> str:
    said = {call.grad for call in calls}
    return next((word for word in ("on", "needed", "off") if word in said), "")


@observed()
def of_manager(thing: object) -> str:
    name = names.qualified(type(thing))
    if name in ("torch.inference_mode", "torch.set_grad_enabled"):
        return "off" if attributes(thing).get("mode") is (name == "torch.inference_mode") else "on"
    return _MANAGERS.get(name, "")


def of_wrapper(function: object) -> str:
    if (
        type(function) is not FunctionType
        or function.__globals__.get("__name__") != "torch.utils._contextlib"
    ):
        return ""
    return _of_decorator(function)


@observed()
def _of_decorator(function: FunctionType) -> str:
    """torch's keep a method of the manager, which makes another like it for each call."""
    held = (cell.cell_contents for cell in function.__closure__ or ())
    return next((of_manager(each.__self__) for each in held if type(each) is MethodType), "")
