"""Ask a library what one of its calls does, where it can tell."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from gpucells.analysis.libraries.descriptions import SELF, Call, Parameter
from gpucells.patching.patches import loaded


def answer(call: Call, name: str, thing: Any, is_method: bool) -> list[Call]:
    """Nothing if the library does not know, which leaves the name undescribed."""
    if call.ask == "operator":
        return _operator(call, name, is_method) if loaded("torch") else []
    if type(thing).__name__ != "ufunc":
        return []
    outputs = tuple(Parameter(position) for position in range(thing.nin, thing.nin + thing.nout))
    return [call, dataclasses.replace(call, when=outputs, changes=outputs, returns="same", source=outputs)]


@functools.cache
def _operator(call: Call, name: str, is_method: bool) -> list[Call]:
    torch = loaded("torch")
    packet: Any = getattr(torch.ops.aten, name, None)
    if type(packet).__name__ != "OpOverloadPacket":
        return []
    changed: set[Parameter] = set()
    viewed: set[Parameter] = set()
    draws = False
    for overload in (getattr(packet, each) for each in packet.overloads()):
        arguments = overload._schema.arguments
        # TorchScript has operators of the same names for lists, dicts and strings.
        if not torch._C._dispatch_has_kernel(overload.name()):
            continue
        draws |= torch.Tag.nondeterministic_seeded in overload.tags
        for position, argument in enumerate(arguments):
            if argument.alias_info and not argument.kwarg_only:  # `out` is known by its name
                found = changed if argument.alias_info.is_write else viewed
                found.add(_parameter(position - is_method, argument.name))
    sources = tuple(changed or viewed)
    return [
        dataclasses.replace(
            call,
            changes=tuple(changed),
            part="buffers",
            returns="view" if sources else call.returns,
            source=sources,
            draws=("torch",) if draws else call.draws,
        )
    ]


def _parameter(position: int, name: str) -> Parameter:
    if position < 0:
        return Parameter(None, (SELF,))
    return Parameter(position, ("input",) if name == SELF else (name,))
