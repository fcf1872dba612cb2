"""What a debugger needs of a failure, taken before its frames are cleared."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from dataclasses import dataclass, field
from enum import Enum, auto
from types import TracebackType
from typing import Any

from gpucells.execute import frames
from gpucells.execute.namespace import ABSENT
from gpucells.model import tracebacks
from gpucells.model.errors import describe
from gpucells.tensors import buffers, summaries

_MOST_CHAINED = 20  # errors


class Keep(Enum):
    """Which variables stay the very objects. The others are summarised."""

    NOTHING = auto()
    ALL_BUT_TENSORS = auto()
    EVERYTHING = auto()


@dataclass(slots=True)
class Frame:
    filename: str
    name: str
    first_line: int
    line: int
    module: str
    arguments: tuple[str, ...] | None  # None at the top level of a cell, module or class
    summaries: dict[str, Any] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict)
    weak: dict[str, weakref.ref[Any]] = field(
        default_factory=dict
    )  # those that the notebook may go on having


@dataclass(slots=True)
class Raised:
    description: str
    frames: list[Frame]  # outermost first


@dataclass(slots=True)
class PostMortem:
    chain: list[Raised]  # each was caused by the next
    keep: Keep
    in_worker: bool = False

    def let_go(self) -> None:
        self.keep = Keep.NOTHING
        for frame in (frame for raised in self.chain for frame in raised.frames):
            frame.kept, frame.weak = {}, {}


def take(error: BaseException, filename: str, visible: dict[str, Any], keep: Keep) -> PostMortem | None:
    """`visible` are variables of the cell that its frame may lack. With `Keep.NOTHING` it can be pickled."""
    entries = tracebacks.from_cell(error, filename)
    if not entries:
        return None
    recorder, chain = _Recorder(filename, visible, keep), list[Raised]()
    seen, each = set[int](), error
    while id(each) not in seen and len(chain) < _MOST_CHAINED:
        seen.add(id(each))
        # Innermost first, which matter most if the limits are reached.
        chain.append(Raised(describe(each), [*map(recorder.frame, reversed(entries))][::-1]))
        cause = each.__cause__ if each.__suppress_context__ else each.__context__
        each = each if cause is None else cause
        entries = [entry for entry in tracebacks.entries(each) if not tracebacks.is_ours(entry.tb_frame)]
    return PostMortem(chain, keep)


class _Recorder:
    def __init__(self, filename: str, visible: dict[str, Any], keep: Keep) -> None:
        self._filename = filename
        self._visible = visible
        self._keep = keep
        self._summariser = summaries.Summariser(100_000 if keep is Keep.ALL_BUT_TENSORS else 2_000)
        self._done: dict[int, tuple[object, Any, Any]] = {}  # by id: the value, its summary, and what is kept

    def frame(self, entry: TracebackType) -> Frame:
        live, code = entry.tb_frame, entry.tb_frame.f_code
        line = max(entry.tb_lineno or 0, code.co_firstlineno)
        module = str(live.f_globals.get("__name__"))
        frame = Frame(code.co_filename, code.co_name, code.co_firstlineno, line, module, None)
        is_cell = (code.co_filename, code.co_name) == (self._filename, "<module>")
        if frames.is_function(live):
            variables = frames.variables(live)
            stars = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
            frame.arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]
        else:
            own = {} if live.f_locals is live.f_globals else live.f_locals
            both = {**self._visible, **own} if is_cell else {**own}
            variables = {k: v for k, v in both.items() if str(k).isidentifier() and v is not ABSENT}
        for name, value in variables.items():
            summary, kept = self._record(value)
            if not (is_cell and summaries.is_code(value)):  # the notebook's would be hidden for nothing
                frame.summaries[name] = summary
            if kept is not ABSENT:
                frame.kept[name] = kept
            # torch 2.11 frees a stream or event without clearing its weak references.
            elif is_cell and self._keep is not Keep.NOTHING and not buffers.is_stream_or_event(type(value)):
                with contextlib.suppress(TypeError):
                    frame.weak[name] = weakref.ref(value)
        return frame

    def _record(self, value: Any) -> tuple[Any, Any]:
        if id(value) not in self._done:
            summary, is_free_of_tensors = self._summariser.summarise(value)
            kept = value if self._keep is Keep.EVERYTHING else ABSENT
            if self._keep is Keep.ALL_BUT_TENSORS and is_free_of_tensors:
                # A later cell may put tensors in it.
                kept = value.copy() if any(type(value) is cls for cls in (list, dict, set)) else value
            self._done[id(value)] = value, summary, kept
        return self._done[id(value)][1:]
