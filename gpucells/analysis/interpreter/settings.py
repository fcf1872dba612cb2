"""Claims on the settings that a `seed_everything()` changes: backend flags, and some of the environment.

The process has one of each. Cells that give one the same value before they depend on it can still overlap.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, Hashable
from typing import Any

from gpucells.analysis import rules
from gpucells.analysis.interpreter import texts, undescribed
from gpucells.analysis.interpreter.values import ANY_KEY, Arguments, Value, constant
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.descriptions import Call
from gpucells.isolation.environment import FOR_CHILDREN
from gpucells.model.claims import Certainty, Claims, Sees, Setting
from gpucells.model.paths import WILDCARD

_ENVIRON = "os.environ"


def note_assignment(
    claims: Claims, holder: str, key: Hashable, value: Value | None, certainty: Certainty
) -> bool:
    """Return False if it is not one of these settings."""
    if value and holder == _ENVIRON and key in (*FOR_CHILDREN, *rules.BACKEND_VARIABLES):
        text, *others = texts.patterns(value)
        seen_by = {Sees.ENVIRONMENT} if key in FOR_CHILDREN else set(Sees)
        name, new = f'{holder}["{key}"]', ANY_KEY if others or WILDCARD in text else text
        _note(claims, name, new, functools.partial(os.environ.get, str(key)), seen_by, certainty)
    elif value and _is_flag(name := f"{holder}.{key}"):
        _note(claims, name, constant(value), functools.partial(_look_up, name), {Sees.BACKENDS}, certainty)
    else:
        return False
    return True


def note_call(claims: Claims, getter: str, arguments: Arguments, certainty: Certainty) -> None:
    """A setter's first argument is the value. Any others make it one that the getter does not give."""
    given = [*map(constant, arguments.positional), *(constant(value) for _, value in arguments.keywords)]
    new = ANY_KEY if arguments.spread or ANY_KEY in given else given[0] if len(given) == 1 else tuple(given)
    _note(claims, getter, new, lambda: _look_up(getter)(), {Sees.BACKENDS}, certainty)


def _note(
    claims: Claims,
    name: str,
    new: object,
    read: Callable[[], object],
    seen_by: set[Sees],
    certainty: Certainty,
) -> None:
    def holds() -> bool:
        try:
            return read() == new
        except (AttributeError, KeyError, RuntimeError):  # not imported, or set through two interfaces
            return False

    claims.settings.append(Setting(name, object() if new is ANY_KEY else new, frozenset(seen_by), holds))
    if Sees.BACKENDS in seen_by:  # even if it has that value now
        claims.settings_named.add(name)
    if certainty is not Certainty.NONE and Sees.ENVIRONMENT not in seen_by & claims.sees:
        claims.presets.setdefault(name, certainty)


def note_use(claims: Claims, callee: str, calls: list[Call]) -> None:
    note_read(claims, callee)
    only_sets = any(call.seeds or call.sets for call in calls) or callee in rules.BLIND_TO_SETTINGS
    if not (only_sets or undescribed.is_on_host(callee)):
        claims.sees.add(Sees.BACKENDS)


def note_read(claims: Claims, dotted: str, as_a_step: bool = False) -> None:
    """`as_a_step` if it may be only on the way to an assignment."""
    if _is_flag(dotted):
        claims.sees.add(Sees.BACKENDS)
        claims.settings_named.add(dotted)
    elif not as_a_step and dotted.startswith(rules.READ_THE_ENVIRONMENT):
        claims.sees.add(Sees.ENVIRONMENT)
        if dotted.startswith("os."):  # the others only hand it to a program
            claims.settings_named.add(_ENVIRON)


def _is_flag(dotted: str) -> bool:
    return dotted.startswith("torch.backends.") and dotted.rpartition(".")[2] in rules.BACKEND_FLAGS


def _look_up(dotted: str) -> Any:
    package, _, path = dotted.partition(".")
    return operator.attrgetter(path)(names.imported(package))
