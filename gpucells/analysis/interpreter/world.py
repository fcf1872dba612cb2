"""The tracer's view of the notebook, and what it reports."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from gpucells.analysis.interpreter.sources import Sources
from gpucells.analysis.interpreter.values import UNBOUND, Value
from gpucells.model.claims import Claims
from gpucells.model.objects import Inspector, Survey

Stores = dict[int, dict[Hashable, Value]]  # by the id of a live object: what will be put into it


@dataclass(slots=True)
class Notebook:
    namespace: dict[str, Any]
    inspector: Inspector
    to_python: Callable[[str], str]  # turns IPython's syntax into calls
    sources: Sources = field(default_factory=Sources)
    count_of: Callable[[str], int | None] = lambda filename: None  # the execution count of a cell's code
    traces: tuple[Any, ...] = ()  # that `reuse` keeps, the latest first


@dataclass(slots=True)
class World:
    """The notebook as one cell will find it."""

    notebook: Notebook
    # The objects that a name may hold by then, and what unfinished tasks may bind it to.
    lookup: Callable[[str], tuple[list[object], Value]]
    stores: list[Stores] = field(default_factory=list)  # of the unfinished earlier tasks
    surveys: dict[int, tuple[object, Survey]] = field(default_factory=dict)
    attributes: dict[tuple[int, str], list[object]] = field(default_factory=dict)  # within surveyed objects


@dataclass(slots=True)
class Trace:
    steps: list[Claims]  # for each top-level statement, what it adds to those before it
    total: Claims
    outputs: dict[str, Value]
    stores: Stores
    doubtful: set[str]  # names that it reads from outside only if its own assignment is not reached
    deleted: set[str]  # names that it may delete, as the end of an `except ... as` block does
    unimported: set[str] = field(default_factory=set)  # modules of which more can be seen once they are there
    calls: list[tuple[str, Value]] = field(default_factory=list)  # library calls, and what each only reads

    def certainly_binds(self, name: str) -> bool:
        return self.outputs.get(name, UNBOUND).isdisjoint(UNBOUND)


class Unanalysable(Exception):
    """The cell is too large or too dynamic to follow."""
