"""What an expression may evaluate to, as far as can be told before it runs."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field


class Atom:
    """One possibility. A `Value` is a set of them, and is never empty."""

    __slots__ = ()


Value = frozenset[Atom]
ANY_KEY = object()  # an item or attribute whose key is not known


class Live(Atom):
    """An object that exists now, and the variable through which it was reached."""

    __slots__ = ("thing", "variable")

    def __init__(self, thing: object, variable: str = "") -> None:
        self.thing = thing
        self.variable = variable

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Live) and other.thing is self.thing


@dataclass(eq=False, slots=True)
class Fresh(Atom):
    """An object that a cell will make."""

    maker: object = None  # the trace that it belongs to
    fields: dict[Hashable, Value] = field(default_factory=dict)  # items and attributes
    made_from: Value = frozenset()  # what a library may have kept, or returned a view of
    classes: Value = frozenset()  # its class if the notebook defined it; for a class, its bases
    role: str = ""  # "class", "container", "stream" or nothing
    field_names: tuple[str, ...] = ()  # of a data class
    annotation_names: frozenset[str] = frozenset()  # that a class's lazy annotations read


@dataclass(frozen=True, slots=True)
class Part(Atom):
    """An object, or a view of it, or anything inside it."""

    whole: Live | Fresh
    attribute: str | None = None  # the last step taken, in case it is a method that is called later


@dataclass(frozen=True, slots=True)
class Library(Atom):
    """A module, or something reached through one."""

    dotted: str

    @property
    def key(self) -> str:
        """Package and last name, which stay the same however it was imported."""
        package = self.dotted.partition(".")[0].lstrip("_")
        return f"{_PACKAGES.get(package, package)}.{self.dotted.rpartition('.')[2]}"


_PACKAGES = {
    "posix": "os",
    "nt": "os",
    "posixpath": "os",
    "ntpath": "os",
    "genericpath": "os",
    "io": "builtins",
}


@dataclass(frozen=True, slots=True)
class Text(Atom):
    """A string or path that a cell will build. Unknown stretches are wildcards."""

    pattern: str


@dataclass(eq=False, slots=True)
class Scope:
    own: set[str]  # names that are local here
    parent: Scope | None = None
    names: dict[str, Value] = field(default_factory=dict)
    cells: dict[str, Live] = field(default_factory=dict)  # a live function's closure
    assigned: list[tuple[str, Value]] = field(default_factory=list)  # every assignment, in order
    results: set[Atom] = field(default_factory=set)  # returned
    yields: set[Atom] = field(default_factory=set)
    receiver: Value | None = None  # the first argument, for `super()`
    declared_global: set[str] = field(default_factory=set)
    inline: bool = False  # a comprehension or class body: it runs where it stands
    is_class: bool = False


@dataclass(eq=False, slots=True)
class Function(Atom):
    """A notebook function, lambda or generator expression, with the scope that it closes over."""

    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp
    closure: Scope | None
    defaults: dict[str, Value] = field(default_factory=dict)
    decorated: str = ""  # "staticmethod", "classmethod", "property" and the like


@dataclass(frozen=True, slots=True)
class Arguments:
    positional: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()
    spread: Value = frozenset()  # may land in any parameter

    def all(self) -> Value:
        return join([*self.positional, *(value for _, value in self.keywords), self.spread])

    def get(self, position: int | None, *names: str) -> Value | None:
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return next((value for name, value in self.keywords if name in names), None)

    def then(self, more: Arguments) -> Arguments:
        keywords = tuple({**dict(self.keywords), **dict(more.keywords)}.items())
        return Arguments(self.positional + more.positional, keywords, self.spread | more.spread)


@dataclass(frozen=True, slots=True)
class Bound(Atom):
    """A callable with some arguments filled in: a method, or a `functools.partial`."""

    callee: Value
    arguments: Arguments


class _Marker(Atom):
    __slots__ = ()


UNKNOWN: Value = frozenset({_Marker()})  # nothing that another cell can see
UNBOUND: Value = frozenset({_Marker()})  # the cell may not have assigned this name


def one(atom: Atom) -> Value:
    return frozenset((atom,))


def join(values: Iterable[Value]) -> Value:
    return frozenset().union(*values)


def constant(value: Value) -> Hashable:
    """The one number or string that a value is, else ANY_KEY."""
    if len(value) == 1:
        (atom,) = value
        if isinstance(atom, Live) and type(atom.thing) in (int, str, bool, type(None)):
            return atom.thing
    return ANY_KEY
