"""What an expression may evaluate to, as far as can be told before it runs."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gpucells.analysis import observations
from gpucells.analysis.observations import Symbol


class Atom:
    """One possibility. A `Value` is a set of them, and is never empty."""

    __slots__ = ()


Value = frozenset[Atom]
ANY_KEY = object()  # an item or attribute whose key is not known
ANY_SORT = "<any>"  # of an object that may be of any class, as an unpickled one
SHARED = object()  # the key under which a shallow copy has the contents of its original
KEYS = object()  # the key under which a dict has those of its keys that can change
NOTHING: Value = frozenset()
serials = itertools.count(1)


class Live(Atom):
    """An object that exists now, and the variable through which it was reached."""

    __slots__ = ("thing", "variable")
    alike: Any  # one of the same class, for a reader to whom no more matters

    def __init__(self, thing: object, variable: str = "") -> None:
        self.thing = thing
        self.variable = variable

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return type(other) is Live and other.thing is self.thing

    def through(self, variable: str) -> Live:
        return Live(self.thing, variable)


Live.alike = vars(Live)["thing"]


class Parameter(Live):
    """A number, string or path that may be another in a cell that is alike, until `thing` is read."""

    __slots__ = ("alike", "symbol")
    thing = property(lambda self: self.symbol.read())

    def __init__(self, symbol: Symbol, variable: str = "") -> None:
        self.symbol, self.variable, self.alike = symbol, variable, type(symbol.value)()

    def __hash__(self) -> int:
        return id(self.symbol)

    def __eq__(self, other: object) -> bool:
        return type(other) is Parameter and other.symbol is self.symbol

    def through(self, variable: str) -> Live:
        return Parameter(self.symbol, variable)


@dataclass(eq=False, slots=True)
class Fresh(Atom):
    """An object that a cell will make."""

    maker: object = None  # the trace that it belongs to
    fields: dict[Hashable, Value] = field(default_factory=dict)  # items and attributes
    made_from: Value = frozenset()  # what a library may have kept, or returned a view of
    classes: Value = frozenset()  # its class if the user defined it; for a class, its bases
    role: str = ""  # "class", "container", "layers", "stream" or nothing
    sorts: frozenset[str] = frozenset()  # the library classes that it may be of, or only their packages
    copy_of: Value = frozenset()  # whose methods it has
    settings: dict[str, Value] = field(default_factory=dict)  # what its constructor was told, by parameter
    serial: int = field(default_factory=serials.__next__)  # tells which of two was made first
    field_names: tuple[str, ...] = ()  # of a data class
    annotation_names: frozenset[str] = frozenset()  # that a class's lazy annotations read
    detached: bool = False  # no backward pass leads from it to what it was made from
    stops_gradients: bool = False  # it is a context manager such as `no_grad`

    @property
    def is_deep_copy(self) -> bool:
        return bool(self.copy_of) and SHARED not in self.fields

    @property
    def is_bare(self) -> bool:
        """Whether it is a library's object, of which only its sorts and contents are known."""
        return not (self.classes or self.role or self.copy_of or self.settings)


@dataclass(frozen=True, slots=True)
class Part(Atom):
    """An object, or a view of it, or anything inside it."""

    whole: Live | Fresh
    attribute: str | None = None  # the last step taken, in case it is a method that is called later
    sort: str = ""  # its class or package, if that is not the whole's
    only_tensors: bool = False  # as a state dict, it holds none of the user's objects


@dataclass(frozen=True, slots=True)
class Library(Atom):
    """A library's module, or something reached through one."""

    dotted: str


@dataclass(frozen=True, slots=True)
class Module(Atom):
    """One of the user's own modules. It has no namespace until it is imported."""

    name: str
    namespace: dict[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Method(Atom):
    """A library's method, taken from a live object to be called later."""

    receiver: Live
    name: str


@dataclass(frozen=True, slots=True)
class Text(Atom):
    """A string or path that a cell will build. Unknown stretches are wildcards."""

    pattern: str


class DerivedText(Text):
    """One that is built from a `Parameter`."""

    __slots__ = ("symbol",)
    symbol: Symbol
    pattern = property(lambda self: self.symbol.read())

    def __init__(self, symbol: Symbol) -> None:
        object.__setattr__(self, "symbol", symbol)

    def __hash__(self) -> int:
        return id(self.symbol)

    def __eq__(self, other: object) -> bool:
        return type(other) is DerivedText and other.symbol is self.symbol


@dataclass(eq=False, slots=True)
class Scope:
    own: set[str]  # names that are local here
    parent: Scope | None = None
    names: dict[str, Value] = field(default_factory=dict)
    cells: dict[str, Live] = field(default_factory=dict)  # a live function's closure
    assigned: list[tuple[str, Value]] = field(default_factory=list)  # every assignment, in order
    results: set[Atom] = field(default_factory=set)  # returned
    at_returns: set[tuple[str, Value]] = field(default_factory=set)  # what its variables held then
    yields: set[Atom] = field(default_factory=set)
    receiver: Value | None = None  # the first argument, for `super()`
    declared_global: set[str] = field(default_factory=set)
    inline: bool = False  # a comprehension or class body: it runs where it stands
    is_class: bool = False
    is_live: bool = False  # the closure of a function that exists
    module: Module | None = None  # if these are its globals
    constants: dict[str, Value] = field(default_factory=dict)  # parameters that were given a literal


@dataclass(eq=False, slots=True)
class Function(Atom):
    """A function of the user's, lambda or generator expression, with the scope that it closes over."""

    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp
    closure: Scope | None
    defaults: dict[str, Value] = field(default_factory=dict)
    decorated: str = ""  # "staticmethod", "classmethod", "property" and the like
    stops_gradients: bool = False  # it is under a decorator such as `no_grad`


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


class GlobalVariable:
    """Stands for one variable of a module in claims, which are on objects."""


class _Marker(Atom):
    __slots__ = ()


UNKNOWN: Value = frozenset({_Marker()})  # nothing that another cell can see
NUMBER: Value = frozenset({_Marker()})  # the same, and it is no path
UNBOUND: Value = frozenset({_Marker()})  # the cell may not have assigned this name


def one(atom: Atom) -> Value:
    return frozenset((atom,))


def join(values: Iterable[Value]) -> Value:
    return frozenset().union(*values)


def whole_of(atom: Atom) -> Atom:
    return atom.whole if isinstance(atom, Part) else atom


def part_of(value: Value) -> Value:
    return frozenset(Part(atom) if isinstance(atom, Live | Fresh) else atom for atom in value)


def matching(tables: Iterable[dict[Hashable, Value]], key: Hashable) -> Value:
    pairs = (pair for table in tables for pair in list(table.items()))
    return join(value for at, value in pairs if at is not KEYS and (ANY_KEY in (key, at) or at == key))


def is_scalar(atom: Atom) -> bool:
    """A number, a string or the like, known or not, which holds nothing and has none of the user's code."""
    return type(atom) is _Marker or (isinstance(atom, Live) and observations.is_scalar(atom.alike))


def only_constant(value: Value) -> Live | None:
    """If the value is one whole number or string."""
    if len(value) == 1:
        (atom,) = value
        if isinstance(atom, Live) and type(atom.alike) in (int, str, bool, type(None)):
            return atom
    return None


def constant(value: Value) -> Hashable:
    """The one number or string that a value is, else ANY_KEY."""
    return atom.thing if (atom := only_constant(value)) else ANY_KEY


def unread(atom: Live) -> Any:
    """Its object, to be given to an observed function."""
    return atom.symbol if type(atom) is Parameter and atom.symbol.is_open else atom.thing


def reachable(value: Value, through_sources: bool = False) -> set[Atom]:
    """These atoms, and all that the cell will have put into them."""
    pending, seen = list(value), set(value)
    while pending:
        atom = pending.pop()
        more: Value = frozenset()
        if isinstance(atom, Part):
            more = one(atom.whole)
        elif isinstance(atom, Method):
            more = one(atom.receiver)
        elif isinstance(atom, Fresh) and atom.role != "class":
            more = join([*atom.fields.values(), atom.made_from if through_sources else more])
        pending += more - seen
        seen |= more
    return seen
