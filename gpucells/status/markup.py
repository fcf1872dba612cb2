"""HTML in which every string is text unless it was made here."""

from __future__ import annotations

import re
from collections.abc import Iterable

from markupsafe import Markup as Markup
from markupsafe import escape

from gpucells.status.wording import plain

Child = str | None | Iterable["Child"]


def join(*children: Child) -> Markup:
    return Markup().join(map(_flattened, children))


def _flattened(child: Child) -> str:
    if isinstance(child, str):
        return child if isinstance(child, Markup) else plain(child)
    return join(*child or ())


def tag(name: str, classes: str, /, *children: Child, **attributes: str | float | None) -> Markup:
    """Each class gets the prefix `gc-`, and an underscore in an attribute's name becomes a hyphen."""
    attributes["class"] = " ".join(f"gc-{each}" for each in classes.split()) or None
    written = "".join(
        f' {key.replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def _attribute(value: str | float) -> str:
    return escape(plain(value)) if isinstance(value, str) else _number(value)


def _number(value: float) -> str:
    return f"{round(value, 1):g}"


def percent(part: float, whole: float) -> str:
    return f"{_number(100 * min(1, max(0, part / whole)))}%"


def clipped(classes: str, text: str) -> Markup:
    """One line that may be cut short, with the rest in its tooltip."""
    return tag("span", f"clip {classes}", text, title=text or None)


def task_name(text: str) -> Markup:
    """A line may break after each underscore."""
    pieces = (join(piece) for piece in re.split(r"(?<=_)", text))
    return tag("span", "name", Markup("<wbr/>").join(pieces), title=text)


def note(text: str) -> Markup:
    return tag("div", "note", text)


def heading(title: str, *keys: Child) -> Markup:
    return tag("div", "heading", tag("b", "", title, role="heading", aria_level=4), tag("span", "keys", keys))


def key(pattern: str, *label: Child, title: str | None = None) -> Markup:
    return tag("span", "key", tag("i", f"swatch {pattern}"), label, title=title)
