"""Pickle annotations, type parameters and type aliases, which Python evaluates only when asked.

Stored entries name this module's functions, so those keep their names and arguments.
"""

from __future__ import annotations

import functools
import gc
import sys
import typing
from types import CellType, FunctionType
from typing import Any

_CLASS_ANNOTATE, _CLASS_ANSWER = "__annotate_func__", "__annotations_cache__"
_PARAMETER_OPTIONS = ("bound", "covariant", "contravariant", "infer_variance")
_ALIAS: Any = getattr(typing, "TypeAliasType", None)
_STARS: dict[type, str] = {typing.TypeVar: "", typing.TypeVarTuple: "*", typing.ParamSpec: "**"}


def of(function: Any) -> dict[str, Any]:
    """The attributes to set on a copy. Nothing is evaluated, since a name may not exist yet."""
    generic = (
        {"__type_params__": function.__type_params__} if getattr(function, "__type_params__", ()) else {}
    )
    if getattr(function, "__annotate__", None) and not _has_answered(function):
        return generic | {"__annotate__": function.__annotate__}
    return generic | {"__annotations__": function.__annotations__}


def _has_answered(function: Any) -> bool:
    """Only the garbage collector can see the answer without asking for it."""
    others = function.__globals__, function.__builtins__, function.__kwdefaults__, vars(function)
    tables = (each for each in gc.get_referents(function) if type(each) is dict)
    return not set(map(id, others)).issuperset(map(id, tables))


def closure(function: FunctionType) -> tuple[CellType, ...] | None:
    """An annotation in a class closes over the class's whole dict. It is given the members that it names."""
    code, cells = function.__code__, function.__closure__
    if cells is None or "__classdict__" not in code.co_freevars:
        return cells
    at = code.co_freevars.index("__classdict__")
    members = cells[at].cell_contents
    named = {name: members[name] for name in (*code.co_names, *code.co_freevars) if name in members}
    return (*cells[:at], CellType(named), *cells[at + 1 :])


def with_annotate(cls: type, reduced: Any) -> Any:
    """cloudpickle leaves a class's lazy annotations behind."""
    if isinstance(reduced, tuple) and len(reduced) > 2 and vars(cls).get(_CLASS_ANNOTATE):
        reduced[2][0][_CLASS_ANNOTATE] = vars(cls)[_CLASS_ANNOTATE]
    return reduced


def remembered_by(cls: type) -> set[str]:
    """The members that a class gains by being asked for its annotations."""
    members = vars(cls)
    if members.get(_CLASS_ANNOTATE):
        return {_CLASS_ANSWER}
    return {name for name in (_CLASS_ANNOTATE, _CLASS_ANSWER) if not members.get(name)}


def reduce(thing: Any) -> tuple[Any, ...] | None:
    """For those that would pickle by a name that the other side lacks, or with all that was in scope."""
    cls: Any = type(thing)
    if cls is typing.ForwardRef and hasattr(thing, "__owner__"):
        options = {"module": thing.__forward_module__, "is_class": thing.__forward_is_class__}
        return functools.partial(cls, **options | {"owner": thing.__owner__}), (thing.__forward_arg__,)
    if cls not in (_ALIAS, *_STARS) or _is_importable(thing):
        return None
    if cls is _ALIAS:
        functions = (each for each in gc.get_referents(thing) if type(each) is FunctionType)
        if compute := next(functions, None):
            if compute.__code__.co_freevars == ("_compute",):  # it has travelled before
                compute = compute.__closure__[0].cell_contents  # type: ignore[index]
            return _new_alias, (thing.__name__, thing.__type_params__, compute)
        make = functools.partial(cls, type_params=thing.__type_params__)
        return make, (thing.__name__, thing.__value__)
    if cls is typing.TypeVar and not getattr(thing, "__infer_variance__", False):
        return None  # cloudpickle knows the kind that is not declared in brackets
    given = {option: getattr(thing, f"__{option}__", None) for option in _PARAMETER_OPTIONS}
    options = {option: value for option, value in given.items() if value}
    if hasattr(thing, "has_default") and thing.has_default():
        options["default"] = thing.__default__
    return functools.partial(cls, **options), (thing.__name__, *getattr(thing, "__constraints__", ()))


def _is_importable(thing: Any) -> bool:
    module = sys.modules.get(thing.__module__) if thing.__module__ != "__main__" else None
    return getattr(module, thing.__name__, None) is thing


def _new_alias(name: str, parameters: tuple[Any, ...], compute: FunctionType) -> Any:
    """Only the `type` statement makes a lazy alias, and it makes its own type parameters."""
    listed = ", ".join(_STARS[type(each)] + each.__name__ for each in parameters)
    header = f"{name}[{listed}]" if listed else name
    scope: dict[str, Any] = {"__name__": "__main__"}
    exec(f"def make(_compute):\n type {header} = _compute()\n return {name}", scope)
    alias = scope.pop("make")(compute)
    renewed = {each.__name__: each for each in alias.__type_params__}
    for variable, cell in zip(compute.__code__.co_freevars, compute.__closure__ or (), strict=True):
        if variable in renewed:
            cell.cell_contents = renewed[variable]
    return alias
