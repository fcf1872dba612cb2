"""Read a package's description. docs/libraries.md has the format."""

from __future__ import annotations

import dataclasses
import fnmatch
import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpucells.model.errors import BadRequest
from gpucells.model.objects import Kind

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet

GENERATORS = ("random", "numpy", "cupy", "torch")
SELF, ALL = "self", "*"


@dataclass(frozen=True, slots=True)
class Parameter:
    position: int | None = None  # a method's first is the one after `self`
    names: tuple[str, ...] = ()  # keywords, SELF, `self.attribute` or ALL
    default: str | None = None  # the path that is used without it; in a condition, the value looked for
    spelt: bool = False  # it counts only where it is written out, and is not looked for in `**batch`


Parameters = tuple[Parameter, ...]


@dataclass(frozen=True, slots=True)
class Call:
    """What some functions or methods do. With nothing set, they read their arguments and make a new value."""

    package: str = ""
    when: Parameters = ()
    unless: Parameters = ()
    returns: str = ""
    source: Parameters = ()
    gives: str = ""
    changes: Parameters = ()
    part: str = "everything"
    keeps: Parameters = ()
    under: Parameters = ()
    reads: Parameters = ()
    may_read: Parameters = ()
    writes: Parameters = ()
    opens: Parameters = ()
    mode: Parameters = ()
    makes_folder: Parameters = ()
    adds: Parameters = ()
    runs: Parameters = ()
    draws: tuple[str, ...] = ()
    seeds: tuple[str, ...] = ()
    state: str = ""
    alone: bool = False
    thread: str = ""
    gpu: str = ""
    grad: str = ""
    looks: bool = False
    sets: str = ""
    pyplot: bool = False
    pickles: bool = False
    logs: bool = False
    ask: str = ""
    unsafe: bool = False


@dataclass(frozen=True, slots=True)
class Type:
    kind: Kind | None = None
    closed: bool = False
    stateful_unless: str = ""  # an attribute
    stateful_if: str = ""
    reads: str = ""  # the attribute that holds a path
    draws: tuple[str, ...] = ()
    when: tuple[str, ...] = ()  # attributes, none of which may be false or zero if it is to draw


@dataclass(slots=True)
class Members:
    """The calls of one module or class."""

    named: dict[str, list[Call]] = field(default_factory=dict)
    patterns: list[tuple[str, Call]] = field(default_factory=list)

    def find(self, name: str) -> list[Call]:
        """A name overrides patterns, and a pattern overrides `*`. Private names need a `_` in front."""
        if name in self.named:
            return self.named[name]
        patterns = (pair for pair in self.patterns if pair[0].startswith("_") or not name.startswith("_"))
        matching = [(text, call) for text, call in patterns if fnmatch.fnmatchcase(name, text)]
        return [call for text, call in matching if text != ALL] or [call for _, call in matching]


@dataclass(slots=True)
class Description:
    package: str
    partial: bool = False
    host: bool = False
    versions: SpecifierSet | None = None
    calls_back: frozenset[str] = frozenset()
    disturbs: dict[str, list[str]] = field(default_factory=dict)  # by package: patterns of full names
    owners: dict[str, Members] = field(default_factory=dict)  # by the name of a module or class
    types: dict[str, Type] = field(default_factory=dict)  # by name or pattern


def read(file: Path) -> Description:
    try:
        data = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        if "like" in data:  # the same code under another name
            text = file.with_name(data["like"]).read_text(encoding="utf-8-sig")
            data = tomllib.loads(re.sub(data["replacing"], data["package"], text))
        return _description(data)
    except KeyError as error:
        raise BadRequest(f"The description {file} lacks the key {error}.") from None
    except (OSError, ValueError, TypeError, AttributeError, re.error) as error:
        raise BadRequest(f"The description {file} cannot be read: {error}") from None


def _description(data: dict[str, Any]) -> Description:
    calls, types, package = data.pop("calls", []), data.pop("types", []), data.pop("package")
    disturbs = {name: text.split() for name, text in data.pop("disturbs", {}).items()}
    description = Description(
        package,
        disturbs=disturbs,
        **_fields(data, ("partial", "host", "versions", "calls_back"), _OF_PACKAGES),
    )
    for table in calls:
        owners, names = table.pop("of").split(), table.pop("names").split()
        call = Call(package, **_fields(table, _names(Call)[1:], _OF_CALLS))
        for members in (description.owners.setdefault(owner, Members()) for owner in owners):
            for name in names:
                if ALL in name or "[" in name:
                    members.patterns.append((name, call))
                else:
                    members.named.setdefault(name, []).append(call)
    for table in types:
        names = table.pop("names").split()
        description.types.update(dict.fromkeys(names, Type(**_fields(table, _names(Type), _OF_TYPES))))
    return description


def _names(cls: type) -> tuple[str, ...]:
    return tuple(each.name for each in dataclasses.fields(cls))


def _fields(table: dict[str, Any], known: tuple[str, ...], readers: dict[str, Callable[[str], Any]]) -> Any:
    for key, value in table.items():
        if key not in known:
            raise ValueError(f"`{key}` is not a key here. The keys are {', '.join(known)}.")
        if not isinstance(value, str if key in readers else bool):
            raise TypeError(f"`{key}` must be {'a string' if key in readers else 'true or false'}.")
    return {key: readers[key](value) if key in readers else value for key, value in table.items()}


def _parameters(text: str) -> Parameters:
    found = []
    for piece in text.split(","):
        places, equals, default = piece.partition("=")
        position = next((int(word) for word in places.split() if word.isdigit()), None)
        names = tuple(word.rstrip("!") for word in places.split() if not word.isdigit())
        found.append(Parameter(position, names, default.strip() if equals else None, "!" in places))
    return tuple(found)


def _one_of(choices: str) -> Callable[[str], str]:
    def read(word: str) -> str:
        if word not in choices.split():
            raise ValueError(f"'{word}' is not one of: {choices}.")
        return word

    return read


def _generators(text: str) -> tuple[str, ...]:
    return tuple(map(_one_of(" ".join((*GENERATORS, "torch.cuda"))), text.split()))


def _versions(text: str) -> SpecifierSet:
    from packaging.specifiers import SpecifierSet  # too slow to import while the extension loads

    return SpecifierSet(text)


_PARAMETER_KEYS = (
    "when unless source changes keeps under reads may_read writes opens mode makes_folder adds runs"
)
_OF_PACKAGES: dict[str, Callable[[str], Any]] = {
    "calls_back": lambda text: frozenset(text.split()),
    "versions": _versions,
}
_OF_CALLS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(_PARAMETER_KEYS.split(), _parameters),
    **dict.fromkeys(("draws", "seeds"), _generators),
    **dict.fromkeys(("gives", "state", "sets"), str),
    "returns": _one_of(
        "new anything number text path joined stream same view copy holder item items layers each"
    ),
    "part": _one_of("everything buffers containers modules mode outside"),
    "thread": _one_of("main setting"),
    "gpu": _one_of("capture compile current graphs peaks recurrent stream"),
    "grad": _one_of("off on needed"),
    "ask": _one_of("operator ufunc"),
}
_OF_TYPES: dict[str, Callable[[str], Any]] = {
    "kind": lambda word: Kind[_one_of(" ".join(kind.name.lower() for kind in Kind))(word).upper()],
    **dict.fromkeys(("stateful_unless", "stateful_if", "reads"), str),
    "draws": _generators,
    "when": lambda text: tuple(text.split()),
}
