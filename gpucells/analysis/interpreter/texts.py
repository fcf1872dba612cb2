"""Strings and paths that can be worked out in advance, so that cells with different files overlap."""

from __future__ import annotations

import io
import itertools
import os
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from gpucells.analysis import observations
from gpucells.analysis.interpreter.values import (
    Atom,
    DerivedText,
    Fresh,
    Library,
    Live,
    Parameter,
    Text,
    Value,
    unread,
)
from gpucells.analysis.observations import Symbol, observed
from gpucells.model.paths import WILDCARD

_MOST_PATTERNS = 32
_LONGEST = 1024
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[-+ #0-9.]*[a-zA-Z]")


def is_text(atom: Atom) -> bool:
    return isinstance(atom, Text) or (isinstance(atom, Live) and isinstance(atom.alike, str | PurePath))


def has_text(value: Value) -> bool:
    return any(map(is_text, value))


def patterns(value: Value) -> set[str]:
    return set(map(_pattern, value))


def unread_patterns(value: Value) -> set[Any]:
    """The same, to be given to observed functions."""
    return set(map(_unread_pattern, value))


def paths(value: Value) -> set[Any]:
    """Unread, of an argument that may be an open file or None instead."""
    return {_unread_pattern(atom) for atom in value if not _is_no_path(atom)}


def _is_no_path(atom: Atom) -> bool:
    if isinstance(atom, Live):
        return atom.alike is None or isinstance(atom.alike, io.IOBase)
    if isinstance(atom, Library):
        return atom.dotted in ("sys.stdout", "sys.stderr")
    return isinstance(atom, Fresh) and atom.role == "stream"


def _pattern(atom: Atom) -> str:
    if isinstance(atom, Text):
        return atom.pattern
    return _spelt(atom.thing) if isinstance(atom, Live) else WILDCARD


def _unread_pattern(atom: Atom) -> Any:
    if type(atom) is DerivedText and atom.symbol.is_open:
        return atom.symbol
    is_open = type(atom) is Parameter and atom.symbol.is_open
    return _derived(_spelt, unread(atom)) if isinstance(atom, Live) and is_open else _pattern(atom)


def _spelt(thing: object) -> str:
    if type(thing) in (str, float, bool) or isinstance(thing, PurePath):
        return text if len(text := str(thing)) <= _LONGEST else WILDCARD
    return str(thing) if type(thing) is int and thing.bit_length() < 64 else WILDCARD


@observed(symbolic=True)
def _derived(how: Callable[..., str], *pieces: Any) -> Any:
    return how(*pieces)


@observed()
def _is_too_long(text: str) -> bool:
    return len(text) > _LONGEST


def combine(how: Callable[..., str], *values: Value) -> Value:
    """Apply a function of strings to every combination of what the values may be."""
    choices = itertools.product(*(unread_patterns(value) or {WILDCARD} for value in values))
    results = [_applied(how, choice) for choice in itertools.islice(choices, _MOST_PATTERNS + 1)]
    if len(results) > _MOST_PATTERNS or any(map(_is_too_long, results)):
        results = [WILDCARD]
    return frozenset(DerivedText(each) if type(each) is Symbol else Text(each) for each in results)


def _applied(how: Callable[..., str], pieces: tuple[Any, ...]) -> Any:
    log = observations.current()
    return log.merged(_derived(how, *pieces)) if log and Symbol in map(type, pieces) else how(*pieces)


def concatenate(*pieces: str) -> str:
    return "".join(pieces)


def join_path(*pieces: str) -> str:
    return os.path.join("", *pieces) or "."


def fill_placeholders(template: str) -> str:
    return _PLACEHOLDER.sub(WILDCARD, template)


def fill_in(template: str, *values: str) -> str:
    """Where every placeholder is a bare `{}`."""
    pieces = template.split("{}")
    if len(pieces) > len(values) + 1 or {"{", "}", WILDCARD} & set("".join(pieces)):
        return fill_placeholders(template)
    return "".join(piece + value for piece, value in zip(pieces[:-1], values, strict=False)) + pieces[-1]


def parent(path: str) -> str:
    return WILDCARD if WILDCARD in os.path.basename(path) else os.path.dirname(path) or "."


METHODS: dict[str, Callable[..., str]] = {
    "joinpath": join_path,
    "format": fill_in,
    "with_suffix": lambda path, suffix=WILDCARD, *_: os.path.splitext(path)[0] + suffix,
    "with_name": lambda path, name=WILDCARD, *_: join_path(parent(path), name),
    **dict.fromkeys(("resolve", "absolute", "expanduser", "as_posix"), lambda path, *_: path),
}
