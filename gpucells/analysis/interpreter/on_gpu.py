"""Claims that hold only where there is a GPU: state that CUDA or torch keeps per device or per thread."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from gpucells.analysis import rules
from gpucells.analysis.interpreter.arguments import Given
from gpucells.analysis.interpreter.world import Stores
from gpucells.analysis.libraries.descriptions import Call
from gpucells.analysis.observations import observed
from gpucells.isolation import compiled
from gpucells.model.claims import HIDDEN_GRAPH, Claims
from gpucells.model.objects import Survey
from gpucells.tensors import buffers

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, Arguments, Atom, Bound, Fresh, Function, Live, Value, constant, join, one, reachable,
    whole_of,
)  # fmt: skip

_NONE = one(Live(None))
_RECURRENT_DROPOUT = "it uses a recurrent layer with dropout, whose random state cuDNN keeps once per device"
_GRAPH_MAKERS = (".CUDAGraph", ".make_graphed_callables")
_LEFT = object()  # the maker of what stands for a graph that an unfinished task will leave behind
_graphs_are_shared = observed()(compiled.graphs_are_shared)
is_compiled_to_capture = observed()(compiled.is_compiled_to_capture)


def claim_for_call(claims: Claims, name: str, call: Call, given: Given) -> None:
    match call.gpu:
        case "graphs":
            _uses_graphs(claims, "it captures CUDA graphs")
        case "capture":
            _claim_capturing(claims, given)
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
        uses_graph_in(claims, variable)
    claims.compiled_graphs |= found.compiled_graphs
    if found.other_stream:
        _exclusive(claims, f"`{variable}` holds a stream that would not be ordered with a task's")


def claim_for_result(claims: Claims, made: Fresh) -> None:
    if made.maker is _LEFT:
        claims.draws.add("torch")
        claims.replays = True
        _exclusive(claims, f"it may replay an earlier task's {HIDDEN_GRAPH}")


def mark_graphs(calls: Iterable[tuple[str, Value]], outputs: dict[str, Value], stores: Stores) -> None:
    """A cell claims what its own graphs touch. Later ones cannot, so they must know where those may be."""
    made = [
        (name, given) for name, given in calls if name.startswith("torch.") and name.endswith(_GRAPH_MAKERS)
    ]
    if not made:
        return
    given = reachable(join(given for name, given in made if name.endswith(_GRAPH_MAKERS[1])))
    graphed = {
        atom for atom in given if isinstance(atom, Fresh) or (isinstance(atom, Live) and callable(atom.thing))
    }
    left = one(Fresh(_LEFT, sorts=frozenset({"torch.cuda.CUDAGraph"})))

    def may_replay(atom: Atom) -> bool:
        return atom in graphed or isinstance(atom, Function | Bound) or _is_graph(atom)

    tables: list[dict[Any, Value]] = [outputs, *stores.values()]
    for table in tables:
        for key, value in list(table.items()):
            if any(map(may_replay, reachable(value, through_sources=True))):
                table[key] = value | left
    for atom in given:  # a module is graphed in place, and may be one of several
        if isinstance(atom, Live) and not (
            buffers.is_tensor(atom.thing) or constant(one(atom)) is not ANY_KEY
        ):
            table = stores.setdefault(id(atom.thing), {})
            table[ANY_KEY] = table.get(ANY_KEY, NOTHING) | left


def _is_graph(atom: Atom) -> bool:
    return isinstance(atom, Fresh) and any(sort.endswith(_GRAPH_MAKERS[0]) for sort in atom.sorts)


def _claim_capturing(claims: Claims, given: Given) -> None:
    """The captured code is traced as any other, so a graph that the cell itself makes needs no more."""
    if not all(_is_made(atom) for atom in given.receiver - _NONE):
        _uses_graphs(claims, f"it uses an earlier cell's {HIDDEN_GRAPH}")
    shared = join(given.named.get(name, NOTHING) for name in ("pool", "stream")) | given.arguments.spread
    if not all(_is_made(atom) for atom in shared - _NONE):
        _exclusive(
            claims, "it captures a CUDA graph with a pool or stream that other cells' graphs may share"
        )


def _is_made(atom: Atom) -> bool:
    """What an unfinished task makes is judged again once it exists, before this cell can use it."""
    return isinstance(whole_of(atom), Fresh)


def uses_graph_in(claims: Claims, variable: str) -> None:
    _uses_graphs(claims, f"`{variable}` captures or replays a {HIDDEN_GRAPH}")


def _uses_graphs(claims: Claims, reason: str) -> None:
    """For graphs whose capture the cell does not show, and which may draw from the notebook's generator."""
    claims.foreground_on_gpu, claims.replays = reason, True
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
    if not (True in answers or None in answers or arguments.spread):
        return
    if not _graphs_are_shared():
        claims.compiled_graphs = True
    elif True in answers:
        _uses_graphs(claims, "it compiles code that captures CUDA graphs, which here all cells would share")
    else:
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
