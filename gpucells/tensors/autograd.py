"""A stored tensor has lost its autograd graph. Gradients through it must fail, and not just go missing."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NoReturn

from gpucells.tensors import buffers

_CACHED = (
    "This tensor was restored by --cache, which stores no autograd graph. Compute it without --cache, or "
    "`.detach()` it."
)


def has_graph(tensor: Any) -> bool:
    with buffers.without_overrides():
        return tensor is not None and tensor.grad_fn is not None


def is_severed(tensor: Any) -> bool:
    return getattr(tensor.grad_fn, "_forward_cls", type).__name__ == "Severed"


def mark_severed(tensor: Any, name: str = "CachedBackward", why: str = _CACHED) -> None:
    torch = importlib.import_module("torch")
    with torch.inference_mode(False), torch.enable_grad():
        _function(name, why).apply(tensor, torch.empty(0, device="cpu", requires_grad=True))


@functools.cache
def _function(name: str, why: str) -> Any:
    def forward(context: Any, tensor: Any, anchor: Any) -> Any:
        context.mark_dirty(tensor)  # so that the very same object gets the node
        return tensor

    def backward(context: Any, gradient: Any) -> NoReturn:
        raise RuntimeError(why)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("Severed", (importlib.import_module("torch").autograd.Function,), members)
    function._backward_cls.__name__ = name  # which a tensor's text shows
    return function
