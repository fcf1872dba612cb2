"""What a cell does about earlier cells' GPU work, once their Python is no longer in its way."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from gpucells.analysis.objects.inspector import LiveInspector
from gpucells.cuda import accumulators, native
from gpucells.cuda.memory import holdings
from gpucells.model.claims import Claims
from gpucells.model.objects import Buffer
from gpucells.tensors import buffers


def shared_with_the_gpu(claims: Claims) -> str | None:
    """A variable with memory that both the host and a GPU can touch, for which the host itself must wait.

    Top to bottom, any synchronising call in between would have made it safe. Here that call may have run
    earlier, or on another stream.
    """
    for touch in (*claims.uses, *claims.changes):
        region = touch.region
        if Buffer in region.unwalked or any(native.host_and_gpu_share(start) for start, _ in region.spans):
            return touch.variable
    return None


def keep_casts_private(claims: Claims) -> None:
    """Under `--readonly`, tasks with one model would share autocast's casts of it across their streams."""
    with buffers.without_overrides():
        shared = (touch.region for touch in claims.uses)
        tensors = (each for region in shared for each in buffers.in_region(region) if buffers.is_tensor(each))
        if any(each.is_cuda and each.requires_grad for each in tensors):
            sys.modules["torch"].set_autocast_cache_enabled(False)


def leave_old_streams(
    claims: Claims, namespace: dict[str, Any], own: Iterable[Mapping[str, Any]]
) -> str | None:
    """Let the cell's backward passes stay on its stream. Return why they cannot, if that is known."""
    parameters = accumulators.in_old_graphs(touch.region for touch in claims.changes)
    if not parameters:
        return None
    variables = [pair for values in (*own, namespace.copy()) for pair in values.items()]
    variables.sort(key=lambda pair: holdings.shown_name(pair[0]) != pair[0])
    try:
        name = accumulators.renew(parameters, variables, LiveInspector(namespace))
    except RuntimeError:  # another thread changed what was being walked
        return None
    return name and (
        f"`{holdings.shown_name(name) or name}` keeps an autograd graph that may still be used, so gradients "
        "are added up on the stream where that was made, behind whatever runs there. Delete or detach it."
    )
