"""The names in libraries that the user's code spells out, in any cell so far or in any of its modules.

A library's globals also record what it has set up in its own process, and a copy of that would break it in
another. So only what the user's code can have changed is carried over.
"""

from __future__ import annotations

import functools
import linecache
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from gpucells.execute.file_access import stamp
from gpucells.model.shallow import attributes
from gpucells.workers.modules.code import is_own_source

MUTATORS = "append add clear discard extend insert pop popitem remove setdefault sort update".split()
_CHAIN = r"(?<![\w.])([^\W\d]\w*(?:\.\w+)*)"
_ASSIGN = r"\s*(?:[-+*/%|&^]|//|\*\*)?=(?!=)"
_ASSIGNED = [
    re.compile(rf"{_CHAIN}\.(\w+)(?=(?:\s*,\s*[\w.]+)*{_ASSIGN})"),
    re.compile(rf"""(?:setattr|\.object)\(\s*{_CHAIN}\s*,\s*["'](\w+)"""),
    re.compile(rf"""patch\(\s*["']{_CHAIN}\.(\w+)"""),
]
_MUTATED = re.compile(rf"{_CHAIN}(?:(?:\[[^\]\n]*\])+{_ASSIGN}|\.(?:{'|'.join(MUTATORS)})\()")
_IMPORT = re.compile(r"(?:\bfrom\s+([\w.]+)\s+)?\bimport\s+(\([^)]*\)|[^\n;#]+)")


@dataclass(frozen=True, slots=True)
class Mentions:
    """The first three hold whole dotted names, such as `torch.nn.functional.relu`."""

    named: frozenset[str]
    assigned: frozenset[str]
    mutated: frozenset[str]
    words: frozenset[str]
    aliases: dict[str, set[str]]  # by a name that imports bind: the whole names that it may stand for


_parsed: dict[object, Mentions] = {}  # a module's earlier versions stay


def gather(namespace: dict[str, Any]) -> Mentions:
    for name, entry in linecache.cache.copy().items():
        if name not in _parsed and len(entry) == 4 and entry[1] is None and not name.startswith("<eval"):
            _parsed[name] = _parse("".join(entry[2]))  # a cell has no time of modification
    for module in filter(is_own_source, list(sys.modules.values())):
        path = attributes(module)["__file__"]
        if (version := (path, stamp(path))) not in _parsed and version[1]:
            with open(path, errors="replace") as file:
                _parsed[version] = _parse(file.read())
    held = {(name, target) for name, value in namespace.copy().items() if (target := _dotted(value))}
    return _combine(len(_parsed), frozenset(held))


def _dotted(value: Any) -> str | None:
    if issubclass(type(value), type):
        return f"{value.__module__}.{value.__qualname__}"
    return attributes(value).get("__name__") if issubclass(type(value), ModuleType) else None


def _parse(text: str) -> Mentions:
    aliases = defaultdict(set)
    for package, listed in _IMPORT.findall(text):
        for name, alias in re.findall(r"([\w.]+)(?:\s+as\s+(\w+))?", listed):
            if not alias and not package:
                name = name.partition(".")[0]
            aliases[alias or name].add(f"{package}.{name}" if package else name)
    assigned = {".".join(found) for pattern in _ASSIGNED for found in pattern.findall(text)}
    named, mutated, words = (frozenset(re.findall(each, text)) for each in (_CHAIN, _MUTATED, r"\w+"))
    return Mentions(named, frozenset(assigned), mutated, words, aliases)


@functools.lru_cache(maxsize=1)
def _combine(count: int, held: frozenset[tuple[str, str]]) -> Mentions:
    parsed = list(_parsed.values())
    targets = defaultdict(set)
    for alias, target in held:
        targets[alias].add(target)
    for alias, names in (pair for each in parsed for pair in each.aliases.items()):
        targets[alias] |= names

    def whole(field: str) -> frozenset[str]:
        chains = (chain.partition(".") for each in parsed for chain in getattr(each, field))
        starts = ((start, dot + rest) for head, dot, rest in chains for start in targets.get(head, [head]))
        return frozenset(start + rest for start, rest in starts)

    words = frozenset[str]().union(*(each.words for each in parsed))
    return Mentions(whole("named"), whole("assigned"), whole("mutated"), words, dict(targets))
