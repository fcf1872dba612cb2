"""A layer of the tracer: what a described call returns."""

from __future__ import annotations

from dataclasses import replace

from gpucells.analysis.interpreter import gradients, texts
from gpucells.analysis.interpreter.arguments import Given
from gpucells.analysis.interpreter.builtin_calls import BuiltinCalls
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee
from gpucells.analysis.libraries.descriptions import Call
from gpucells.model.paths import WILDCARD

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, ANY_SORT, NOTHING, NUMBER, UNKNOWN, Atom, Bound, Fresh, Library, Live, Part, Text, Value, join,
    one, reachable,
)  # fmt: skip

_FROM_ALL = ("holder", "joined", "layers")
_WITH_OBJECT_ARRAYS = ("numpy", "pandas")  # whose copies of those hold the very same objects
_FILE = "io.TextIOWrapper"


class Results(BuiltinCalls):
    def result_of(self, callee: Callee, call: Call, given: Given, from_callbacks: Value) -> Value:
        how, arguments = call.returns, given.arguments
        source = (
            given.all_of(call.source) if call.source else arguments.all() if how in _FROM_ALL else given.first
        )
        if how in ("number", "text"):
            return NUMBER if how == "number" else one(Text(WILDCARD))
        if how == "path":
            return texts.combine(str, source or UNKNOWN)
        if how == "joined":
            pieces = [given.receiver, *arguments.positional, arguments.spread]
            return texts.combine(texts.join_path, *filter(None, pieces))
        if how == "same":
            return source
        if how == "each":
            made = views(arguments.all()) if arguments.spread else self.row(arguments.positional)
            return arguments.all() if len(arguments.positional) == 1 and not arguments.spread else made
        if how == "view":
            data = source - self.functions_in(source) - {a for a in source if isinstance(a, Library | Bound)}
            if call.part == "buffers" and not call.changes:
                return frozenset(
                    replace(a, only_tensors=True) if isinstance(a, Part) else a for a in views(data)
                )
            return views(data or source, call.gives) | from_callbacks
        if how == "copy":
            return self.copied(source)
        if how == "item":
            return self.elements(source or UNKNOWN) | join(arguments.positional[not given.receiver :])
        return one(self._made(callee, call, given, source, from_callbacks))

    def _made(self, callee: Callee, call: Call, given: Given, source: Value, from_callbacks: Value) -> Fresh:
        how, arguments = call.returns, given.arguments
        constructs = _is_constructor(callee)
        detached = not (self.recording or constructs) and how in ("", "new")
        sources = arguments.all() | given.receiver
        made = self.made_from(self.copied(sources) if call.looks else sources, detached)
        otherwise = callee.name if constructs else _FILE if how == "stream" else call.package
        made.sorts = frozenset([ANY_SORT if how == "anything" else call.gives or otherwise])
        if constructs:
            made.stops_gradients = gradients.of_calls(filter(given.applies, callee.calls)) == "off"
            made.settings = {name: self._as_setting(value) for name, value in given.named.items()}
        held = from_callbacks
        if call.package in _WITH_OBJECT_ARRAYS:
            held |= frozenset(filter(self._holds_objects, made.made_from))
        if how == "items":
            made.role = "container"
            if given.receiver or arguments.all():  # or it starts empty
                is_mapping = constructs and names.has(callee.thing, "keys")
                if is_mapping and source == arguments.all() and (entries := self.entries(source)):
                    made.fields.update(entries)
                    held |= entries.get(ANY_KEY, NOTHING)
                else:
                    held |= (self.items if is_mapping else self.elements)(source or UNKNOWN)
            if made.sorts == {names.PYTHON}:
                made.sorts = frozenset()
        elif how == "layers":
            made.role = "layers"
            made.fields.update(enumerate(self._layers(given)))
        elif how == "holder":
            attributes = (pair for pair in arguments.keywords if not names.has(callee.thing, pair[0]))
            made.fields.update(attributes if constructs and not call.source else ())
            held |= source - join(made.fields.values())
        elif how == "stream":
            made.role = "stream"
        if held := held if made.role or how == "holder" else held - UNKNOWN - NUMBER:
            made.fields[ANY_KEY] = held
        return made

    def _holds_objects(self, atom: Atom) -> bool:
        for each in reachable(one(atom)):
            if isinstance(each, Live) and not self.is_immutable(each):
                found = self.survey(each)
                if found.object_arrays or (type(each.thing) is list and (found.instances or found.modules)):
                    return True
        return False

    def _as_setting(self, value: Value) -> Value:
        return frozenset(atom for atom in value if self.is_immutable(atom)) or NUMBER

    def _layers(self, given: Given) -> list[Value]:
        """In order. Those from a list are taken in the order in which they were made."""
        listed = NOTHING
        layers = []
        for value in (*given.arguments.positional, *(value for _, value in given.arguments.keywords)):
            if any(map(self.is_collection, value)):
                listed |= self.items(value)
            else:
                layers.append(value)
        rest = sorted(
            (listed | given.arguments.spread) - UNKNOWN, key=lambda atom: getattr(atom, "serial", 0)
        )
        return layers + [one(atom) for atom in rest]


def views(value: Value, sort: str = "") -> Value:
    return frozenset(_view(atom, sort) for atom in value)


def _view(atom: Atom, sort: str) -> Atom:
    if isinstance(atom, Part):
        return Part(atom.whole, sort=sort or atom.sort)
    return Part(atom, sort=sort) if isinstance(atom, Live | Fresh) and not texts.is_text(atom) else atom


def _is_constructor(callee: Callee) -> bool:
    if callee.thing is names.MISSING:
        return not callee.is_method and callee.name.rpartition(".")[2][:1].isupper()
    return names.is_class(callee.thing)
