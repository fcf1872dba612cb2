"""A library call's arguments, by the names that its description uses."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from gpucells.analysis.interpreter import texts
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee
from gpucells.analysis.libraries.descriptions import ALL, SELF, Call, Parameter, Parameters
from gpucells.analysis.observations import observed

from gpucells.analysis.interpreter.values import (  # isort: skip
    NOTHING, UNKNOWN, Arguments, Atom, Fresh, Live, Value, constant, join, one, unread,
)  # fmt: skip

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_USUAL_FIRST = ("input", "tensor", "x", "a")
_SETTING = (bool, int, float, str, type(None))


class Given:
    def __init__(
        self,
        callee: Callee,
        receiver: Value,
        arguments: Arguments,
        attribute: Callable[[Atom, str, bool], Value],
    ) -> None:
        self.receiver = receiver
        self.arguments = arguments
        self._attribute = attribute
        self._signature = (
            names.signature(callee.thing, callee.is_method) if _is_callable(callee.thing) else None
        )
        declared = self._signature.parameters.values() if self._signature else ()
        self._order = [each.name for each in declared if each.kind in _BY_POSITION]
        self.named = dict(zip(self._order, arguments.positional, strict=False)) | dict(arguments.keywords)

    @property
    def fits(self) -> bool:
        """Whether the call could succeed."""
        if self._signature is None:
            return True
        bind = self._signature.bind_partial if self.arguments.spread else self._signature.bind
        try:
            bind(*self.arguments.positional, **dict(self.arguments.keywords))
        except TypeError:
            return False
        return True

    @property
    def first(self) -> Value:
        return self.receiver or self.find(Parameter(0, _USUAL_FIRST)) or self.arguments.spread or UNKNOWN

    def find(self, parameter: Parameter) -> Value:
        """Nothing if it is not given, or perhaps only through `*args` or `**kwargs`."""
        position, positional = parameter.position, self.arguments.positional
        if parameter.names and "." in parameter.names[0]:
            holder, *steps = parameter.names[0].split(".")
            found = self.find(Parameter(position, (holder,)))
            for step in steps:
                found = self._step(found, step, deep=parameter.default is not None)
            return found
        if position is not None and position < len(positional):
            return positional[position]
        for name in (
            *parameter.names,
            *(self._order[position : position + 1] if position is not None else ()),
        ):
            if found := self._named(name):
                return found
        return NOTHING

    def _step(self, holders: Value, step: str, deep: bool) -> Value:
        """An attribute, or several that are joined as a path."""
        values = [join(self._attribute(atom, name, deep) for atom in holders) for name in step.split("/")]
        return texts.combine(texts.join_path, *values) if values[0] and values[1:] else values[0]

    def _named(self, name: str) -> Value:
        if name == SELF:
            return self.receiver
        if name == ALL:
            return self.arguments.all()
        return self.named.get(name, NOTHING)

    def all_of(self, parameters: Parameters) -> Value:
        return join(self.find(each) or self._spread(each) for each in parameters)

    def _spread(self, parameter: Parameter) -> Value:
        is_apart = parameter.spelt or any(name.startswith(SELF) for name in parameter.names)
        return NOTHING if is_apart else self.arguments.spread

    def paths(self, parameters: Parameters) -> Value:
        defaults = (
            UNKNOWN if each.default is None else one(Live(each.default or None)) for each in parameters
        )
        return join(
            self.find(each) or (default | self._spread(each))
            for each, default in zip(parameters, defaults, strict=True)
        )

    def applies(self, call: Call) -> bool:
        if any(self._is_surely_given(each) for each in call.unless):
            return False
        return not call.when or any(map(self._may_hold, call.when))

    def _is_surely_given(self, parameter: Parameter) -> bool:
        value = self.find(parameter)
        if parameter.default:
            return str(constant(value or UNKNOWN)) == parameter.default
        return bool(value) and all(
            isinstance(atom, Fresh) or (isinstance(atom, Live) and atom.alike is not None) for atom in value
        )

    def _may_hold(self, parameter: Parameter) -> bool:
        return may_be(self.all_of((parameter,)), parameter.default)


def may_be(value: Value, wanted: str | None) -> bool:
    """Whether it may be spelt like that. With None, whether it may be true."""
    for atom in value:
        if isinstance(atom, Live) and type(atom.alike) in _SETTING:
            if _is_spelt(unread(atom), wanted):
                return True
        elif wanted is None or not isinstance(atom, Live):
            return True
    return False


@observed()
def _is_spelt(setting: object, wanted: str | None) -> bool:
    return bool(setting) if wanted is None else str(setting) == wanted


def _is_callable(thing: object) -> bool:
    return thing is not names.MISSING and (callable(thing) or isinstance(thing, classmethod))
