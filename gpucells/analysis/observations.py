"""Record all that a trace finds out about the process, so that a later one can check that it still holds.

Whatever can change, the tracer reads through an `observed` function. A `Log` lists those calls, with each
object as a number and each answer as plain data. `replay` makes them again, on other objects. If all answers
are alike, a new trace would do just what the old one did.

A number or a string may be answered as a `Symbol`. A replay allows it another value, unless it has been read.
"""

from __future__ import annotations

import contextlib
import functools
import pathlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar, cast

from gpucells.model.shallow import attributes, referent
from gpucells.patching.stand_ins import StandIn

F = TypeVar("F", bound=Callable[..., Any])
_PATHS = (pathlib.PurePosixPath, pathlib.PosixPath, pathlib.PureWindowsPath, pathlib.WindowsPath)
# By id, since hashing a class may run its metaclass's code.
_SYMBOLIC = frozenset(map(id, (int, float, str, *_PATHS)))
_SCALARS = frozenset(map(id, (int, float, str, bytes, bool, complex, type(None), type(...))))
_LONGEST = 1024  # of a string that is kept


class Symbol:
    """Stands for a value that the trace has so far only passed on."""

    __slots__ = ("is_open", "is_read", "number", "value")

    def __init__(self, number: int, value: Any) -> None:
        self.number, self.value = number, value
        self.is_read = False
        self.is_open = True  # until its trace ends

    def read(self) -> Any:
        self.is_read = True
        return self.value


@dataclass(frozen=True, slots=True, eq=False)
class _Question:
    function: Callable[..., Any]
    parts: Callable[[Any], Iterable[object]]
    symbolic: bool


class _Step(NamedTuple):
    question: _Question
    arguments: tuple[int | tuple[object], ...]  # an object's number, or a constant
    answer: list[object]


class Record(NamedTuple):
    """It keeps none of the user's objects alive."""

    steps: list[_Step]
    values: list[tuple[int, object]]  # of the symbols that were read
    code: list[weakref.ref[Any]]  # classes and the like, whose ids are in the answers

    @property
    def is_outdated(self) -> bool:
        return any(each() is None for each in self.code)


class _Current(threading.local):
    log: Log | None = None


_current = _Current()


def observed(
    parts: Callable[[Any], Iterable[object]] = lambda answer: (answer,), symbolic: bool = False
) -> Callable[[F], F]:
    """`parts` lists what the caller can find in an answer. The function must take no keywords."""

    def decorate(function: F) -> F:
        question = _Question(function, parts, symbolic)

        @functools.wraps(function)
        def ask(*arguments: Any) -> Any:
            log = _current.log
            return function(*arguments) if log is None else log.ask(question, arguments)

        return cast(F, ask)

    return decorate


def current() -> Log | None:
    return _current.log


def spoil() -> None:
    """The trace depends on something that is not recorded, and so cannot be used again."""
    if log := _current.log:
        log.is_spoilt = True


def is_scalar(thing: object) -> bool:
    return id(type(thing)) in _SCALARS


def _as_data(scalar: Any) -> object:
    cls = type(scalar)
    if cls in (str, bytes) and len(scalar) > _LONGEST:
        return len(scalar), hash(scalar)
    return cls, scalar if cls in (str, int) else repr(scalar)


class _Numbering:
    """Objects are numbered as they turn up, so equal answers show that the same ones are aliases."""

    def __init__(self, objects: list[object], values: list[object]) -> None:
        self.things = [*objects, *values]
        self.numbers = {id(thing): number for number, thing in enumerate(objects)}
        self.code: list[object] = []

    def describe(self, question: _Question, answer: Any) -> list[object]:
        things, numbers = self.things, self.numbers
        if question.symbolic and id(type(answer)) in _SYMBOLIC:
            things.append(answer)
            return [type(answer)]
        found: list[object] = []
        pending: list[Any] = list(question.parts(answer))
        for thing in pending:
            if (number := numbers.get(id(thing))) is not None:
                found.append(number)
            elif id(cls := type(thing)) in _SCALARS:
                found.append(thing if cls is str and len(thing) <= _LONGEST else _as_data(thing))
            else:
                numbers[id(thing)] = len(things)
                things.append(thing)
                if is_code := issubclass(cls, _CODE):
                    self.code.append(thing)
                found.append((id(thing),) if is_code else None)
                pending.append(cls)
                if issubclass(cls, _WITH_PARTS):
                    pending += _parts(thing)
        return found


_CODE = (type, ModuleType, CodeType)  # never replaced by one that is only alike
_WITH_PARTS = (
    type, ModuleType, FunctionType, MethodType, BuiltinFunctionType, staticmethod, classmethod, property,
    functools.cached_property, functools.partial, type(functools.cache(len)), StandIn, pathlib.PurePath,
    weakref.ref, *weakref.ProxyTypes,
)  # fmt: skip


def _parts(thing: Any) -> Iterable[object]:
    """What the tracer takes out of code and its wrappers without asking."""
    cls = type(thing)
    if cls is FunctionType:
        module = thing.__globals__.get("__name__"), thing.__module__
        return thing.__code__, thing.__qualname__, thing.__name__, *module, vars(thing).get("__wrapped__")
    if issubclass(cls, type):
        return len(thing.__bases__), *thing.__bases__
    if issubclass(cls, ModuleType):
        return attributes(thing), attributes(thing).get("__name__")
    if cls is MethodType:
        return thing.__func__, thing.__self__, getattr(thing, "__name__", None)
    if cls is BuiltinFunctionType:
        return thing.__qualname__, thing.__module__, thing.__self__
    if cls in (staticmethod, classmethod):
        return (thing.__func__,)
    if cls is property:
        return thing.fget, thing.fset, thing.fdel
    if cls is functools.partial:
        keywords = thing.keywords
        return thing.func, len(thing.args), len(keywords), *thing.args, *keywords, *keywords.values()
    if issubclass(cls, pathlib.PurePath):
        return (str(thing),)
    if issubclass(cls, (weakref.ref, *weakref.ProxyTypes)):
        return (referent(thing),)
    return attributes(thing).get("__wrapped__"), attributes(thing).get("func")


class Log(_Numbering):
    """While it is open, each question is put once, so that the trace sees one state of the process."""

    def __init__(self, objects: list[object], values: list[object]) -> None:
        """`objects` and `values` are those that the trace is given. The latter become `symbols`."""
        super().__init__(objects, values)
        self.symbols = [Symbol(number, value) for number, value in enumerate(values, len(objects))]
        self.is_spoilt = False
        self._steps: list[_Step] = []
        self._answers: dict[Hashable, tuple[Any, object]] = {}  # with the arguments, which keeps their ids
        self._by_value: dict[str, Symbol] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        _current.log = self
        try:
            yield
        finally:
            _current.log = None
            for symbol in self.symbols:
                symbol.is_open = False

    def ask(self, question: _Question, arguments: tuple[Any, ...]) -> Any:
        key = (question, *[each if type(each) is str else id(each) for each in arguments])
        if known := self._answers.get(key):
            return known[0]
        _current.log = None  # a replay will put its own questions again
        try:
            answer = question.function(*[each.value if type(each) is Symbol else each for each in arguments])
            places = tuple(map(self._place, arguments))
            self._steps.append(_Step(question, places, self.describe(question, answer)))
        except BaseException:
            self.is_spoilt = True
            raise
        finally:
            _current.log = self
        if question.symbolic and id(type(answer)) in _SYMBOLIC:
            self.symbols.append(answer := Symbol(len(self.things) - 1, answer))
        self._answers[key] = answer, arguments
        return answer

    def _place(self, argument: Any) -> int | tuple[object]:
        if type(argument) is Symbol:
            return argument.number
        if (number := self.numbers.get(id(argument))) is not None:
            return number
        self.is_spoilt |= not (is_scalar(argument) or _is_ours(argument))
        return (argument,)

    def expect(self, thing: object) -> None:
        """An object that no answer has given was found by a read that is not observed."""
        self.is_spoilt |= id(thing) not in self.numbers

    def merged(self, text: Symbol) -> Symbol:
        """An earlier one that is equal, or a loop that makes the same string anew would never settle."""
        earlier = self._by_value.setdefault(text.value, text)
        return earlier if earlier is text or _are_equal(earlier, text) else text

    def record(self) -> Record:
        values = [(each.number, _as_data(each.value)) for each in self.symbols if each.is_read]
        return Record(self._steps, values, list(map(weakref.ref, self.code)))


@observed()
def _are_equal(left: object, right: object) -> bool:
    return left == right


def _is_ours(thing: object) -> bool:
    """A marker, a function or an object of the analysis itself, or the class of a scalar."""
    if type(thing) is object or id(thing) in _SCALARS or id(thing) in _SYMBOLIC:
        return True
    module = thing.__module__ if type(thing) is FunctionType else type(thing).__module__
    return str(module).startswith("gpucells.analysis.")


def replay(record: Record, objects: list[object], values: list[object]) -> list[object] | None:
    """What has each number now. None if an answer differs."""
    numbering = _Numbering(objects, values)
    things = numbering.things
    for question, places, expected in record.steps:
        answer = question.function(*[things[each] if type(each) is int else each[0] for each in places])  # type: ignore[index]
        if numbering.describe(question, answer) != expected:
            return None
    is_same = all(_as_data(things[number]) == value for number, value in record.values)
    return things if is_same and not record.is_outdated else None
