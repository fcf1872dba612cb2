"""Autograd's node that adds to a parameter's gradient keeps the stream that it was made on.

It lives while any graph leads to it, so a leftover `loss` would put the next cell's backward passes on
another cell's stream. The parameter is given a new node, unless the old one may still be needed.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from gpucells.model.objects import Inspector, Region
from gpucells.patching import table
from gpucells.patching.patches import Patches
from gpucells.tensors import buffers

_MOST_NODES = 50_000


def silence_warning(torch: Any, patches: Patches) -> None:
    """torch would tell the user off for streams that gpucells chose."""
    if table.GRADIENT_WARNING.holds():
        switch = torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch
        patches.on_undo(functools.partial(switch, torch._C._warn_on_accumulate_grad_stream_mismatch()))
        switch(False)


def in_old_graphs(regions: Iterable[Region]) -> list[Any]:
    """The parameters on a GPU that something in torch's C++ holds, as such a node does."""
    with buffers.without_overrides():
        tensors = (
            each for region in regions for each in buffers.in_region(region) if buffers.is_tensor(each)
        )
        found = (t for t in tensors if t.is_cuda and t.requires_grad and t.is_leaf and t._use_count() > 1)
        return list({id(each): each for each in found}.values())


def renew(parameters: list[Any], variables: Iterable[tuple[str, Any]], inspector: Inspector) -> str | None:
    """Return the name of a variable whose graph prevented it, if one did."""
    torch = sys.modules["torch"]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return None  # DDP and FSDP hook these nodes from C++
    with buffers.without_overrides(), torch.inference_mode(False), torch.enable_grad():
        nodes = {torch.autograd.graph.get_gradient_edge(each).node: each for each in parameters}
        spent: set[Any] = set()
        usable: dict[Any, str] = {}  # `autograd.grad` on these graphs looks for the parameter's present node
        for name, value in variables:
            roots = (each.grad_fn for each in _tensors(value, inspector) if each.grad_fn is not None)
            for node, is_spent in _walk(roots, spent, usable):
                spent.add(node) if is_spent else usable.setdefault(node, name)
                if len(spent) + len(usable) > _MOST_NODES:
                    return name
        for node, parameter in nodes.items():
            if node in spent and node not in usable and not _has_hooks(node):
                _forget_node(torch, parameter)
        return next((usable[node] for node in nodes if node in usable), None)


def _tensors(value: object, inspector: Inspector) -> Iterator[Any]:
    return filter(buffers.is_tensor, buffers.in_region(inspector.survey(value).everything))


def _walk(roots: Iterable[Any], spent: set[Any], usable: dict[Any, str]) -> Iterator[tuple[Any, bool]]:
    """Each new node, and whether a backward pass would fail before it has got through it."""
    pending = [(root, False) for root in roots]
    while pending:
        node, is_spent = pending.pop()
        if node is None or node in usable or (is_spent and node in spent):
            continue
        is_spent = is_spent or _has_been_freed(node)
        yield node, is_spent
        pending += [(following, is_spent) for following, _ in node.next_functions]


def _has_been_freed(node: Any) -> bool:
    try:
        for name in dir(node):
            # Unpacking what is still there could run the user's hooks.
            if name.startswith("_raw_saved_") and getattr(getattr(node, name), "data", name) is None:
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError as error:
        return "second time" in str(error)
    return False


def _has_hooks(node: Any) -> bool:
    for register in (node.register_hook, node.register_prehook):
        with register(print) as handle:  # which gives away the table of them
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def _forget_node(torch: Any, parameter: Any) -> None:
    """torch does so when the data changes its type."""
    if type(parameter) in (torch.Tensor, torch.nn.Parameter) and parameter.layout is torch.strided:
        data, other = parameter.data, torch.float64 if parameter.dtype != torch.float64 else torch.float32
        try:
            parameter.data = data.new_empty(0, dtype=other)
        finally:
            parameter.data = data
