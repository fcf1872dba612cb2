"""Claims that hold only where there is a GPU: state that CUDA or torch keeps per device or per thread."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from typing import Any

from gpucells.analysis import rules
from gpucells.analysis.interpreter.arguments import Given
from gpucells.analysis.interpreter.values import ANY_KEY, Arguments, Fresh, Live, Value, constant, one
from gpucells.analysis.libraries.descriptions import Call
from gpucells.model.claims import Claims
from gpucells.model.objects import Survey
from gpucells.tensors import buffers

_NONE = one(Live(None))
_RECURRENT_DROPOUT = "it uses a recurrent layer with dropout, whose random state cuDNN keeps once per device"


def claim_for_call(claims: Claims, name: str, call: Call, given: Given) -> None:
    match call.gpu:
        case "graphs":
            uses_graphs(claims, "it captures CUDA graphs")
        case "compile":
            _claim_compiling(claims, given.arguments)
        case "peaks":
            _exclusive(claims, f"it calls `{name}`, whose peaks are those of the whole device")
        case "stream":
            _exclusive(claims, f"it makes a stream with `{name}`, which would not be ordered with a task's")
        case "recurrent" if constant(given.arguments.get(5, "dropout") or one(Live(0))) != 0:
            claims.foreground_on_gpu = _RECURRENT_DROPOUT
        case "current":
            last = name.rpartition(".")[2]
            claims.foreground_on_gpu = f"it calls `.{last}()`, which holds only for the thread that calls it"


def claim_for_objects(claims: Claims, variable: str, found: Survey) -> None:
    claims.may_use_gpu |= found.tensors or bool(found.stateful or found.buffers.unwalked)
    if found.recurrent_dropout:
        claims.foreground_on_gpu = _RECURRENT_DROPOUT
    if found.cuda_graphs:
        uses_graphs(claims, f"`{variable}` captures or replays CUDA graphs")
    if found.other_stream:
        _exclusive(claims, f"`{variable}` holds a stream that would not be ordered with a task's")


def uses_graphs(claims: Claims, reason: str) -> None:
    """A graph hides what it reads and writes, and draws from the notebook's own generator."""
    claims.foreground_on_gpu = reason
    _exclusive(claims, reason)


def _exclusive(claims: Claims, reason: str) -> None:
    claims.exclusive = claims.exclusive or reason


def _claim_compiling(claims: Claims, arguments: Arguments) -> None:
    mode, backend, options = (arguments.get(None, name) or _NONE for name in ("mode", "backend", "options"))
    answers = (
        _holds(mode, lambda text: text in rules.GRAPH_COMPILE_MODES),
        _holds(backend, lambda text: text == "cudagraphs"),
        *map(_asks_for_graphs, options),
    )
    if True in answers:
        uses_graphs(claims, "it compiles code that captures CUDA graphs")
    elif None in answers or arguments.spread:
        _exclusive(claims, "it compiles with settings that may capture CUDA graphs")


def _holds(value: Value, test: Callable[[Hashable], bool]) -> bool | None:
    """Whether it is sure to pass the test. None if it may."""
    known = [constant(one(atom)) for atom in value]
    if all(each is not ANY_KEY and test(each) for each in known):
        return True
    return None if any(each is ANY_KEY or test(each) for each in known) else False


def _asks_for_graphs(options: object) -> bool | None:
    if isinstance(options, Live):
        given = options.thing if isinstance(options.thing, dict) else {}
        return any(given.get(name) for name in rules.GRAPH_COMPILE_OPTIONS)
    if not isinstance(options, Fresh) or options.role != "container" or ANY_KEY in options.fields:
        return None
    value = next(filter(None, map(options.fields.get, rules.GRAPH_COMPILE_OPTIONS)), _NONE)
    return _holds(value, bool)


def is_on(model: Survey, device: object) -> bool:
    """Whether moving it there leaves every tensor as it is. Recurrent layers lay theirs out anew."""
    torch = sys.modules["torch"]
    if type(device) not in (str, torch.device) or model.modules.unwalked:
        return False
    name = str(device)
    parts: list[Any] = list(model.modules.objects.values())
    with buffers.without_overrides():
        places = {str(each.device) for each in parts if buffers.is_tensor(each)}
    if name == "cuda" and places == {"cuda:0"} and torch.cuda.device_count() == 1:
        name = "cuda:0"
    return places == {name} and not any(isinstance(each, torch.nn.RNNBase) for each in parts)
