"""A stored tensor has lost its autograd graph. Gradients through it must fail, and not just go missing."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NoReturn

from gpucells.adapters import buffers


def has_graph(tensor: Any) -> bool:
    with buffers.without_overrides():
        return tensor is not None and tensor.grad_fn is not None


def mark_severed(tensor: Any) -> None:
    torch = importlib.import_module("torch")
    with torch.inference_mode(False), torch.enable_grad():
        _function().apply(tensor, torch.empty(0, device="cpu", requires_grad=True))


@functools.cache
def _function() -> Any:
    def forward(context: Any, tensor: Any, anchor: Any) -> Any:
        context.mark_dirty(tensor)  # so that the very same object gets the node
        return tensor

    def backward(context: Any, gradient: Any) -> NoReturn:
        raise RuntimeError(
            "This tensor was restored by --cache, which stores no autograd graph. Compute it without "
            "--cache, or `.detach()` it."
        )

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Cached", (importlib.import_module("torch").autograd.Function,), members)
