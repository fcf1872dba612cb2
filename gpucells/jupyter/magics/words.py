"""The words of a magic's line, as people type and paste them."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpucells.model.spec import Mapping

# An apostrophe inside a word opens no quotation. Backslashes escape nothing: Windows paths have them.
_QUOTED = re.compile(r""""[^"]*"|(?<!\w)'[^']*'""")
_WORD = re.compile(rf"(?:{_QUOTED.pattern}|\S)+")
_QUOTE = re.compile(rf"""({_QUOTED.pattern})|"|(?<!\w)'""")
_MAP = re.compile(r"--map(?:\s*=\s*|\s+)(?=[^\s#-])")
_END_OF_VALUE = re.compile(r"\s*(\Z|#|--|-h\b)")

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_STRAIGHT = str.maketrans("\u2018\u2019\u201a\u201c\u201d\u201e", "'''\"\"\"")
_PASTED = re.compile(
    rf"(?P<kept>{_QUOTED.pattern}|(?<=\w)\u2019(?=\w))|(?P<space>\s)"
    r"|(?P<dash>(?<!\S)[\u2013\u2014\u2212]+-?(?=[a-z]))|[\u2018-\u201e]"
)


class Word(NamedTuple):
    start: int
    typed: str
    is_python: bool = False  # the value of --map, which is neither expanded nor unquoted


def tidy(line: str) -> str:
    """Undo what chats, slides and web pages do to quotes, spaces and dashes."""

    def plain(found: re.Match[str]) -> str:
        return found["kept"] or {"space": " ", "dash": "--"}.get(
            found.lastgroup or "", found[0].translate(_STRAIGHT)
        )

    return _PASTED.sub(plain, line.translate(_INVISIBLE))


def split(line: str) -> Iterator[Word]:
    """Up to a comment."""
    at = 0
    while (found := _WORD.search(line, at)) and not found[0].startswith("#"):
        if option := _MAP.match(line, found.start()):
            value = _mapping_at_start(line[option.end() :])
            yield from (Word(found.start(), "--map"), Word(option.end(), value, is_python=True))
            at = option.end() + len(value)
        else:
            yield Word(found.start(), found[0])
            at = found.end()


def parts(line: str) -> list[str]:
    """The line without its comment. Every second part is the value of a --map."""
    cuts, end = [0], 0
    for word in split(line):
        end = word.start + len(word.typed)
        cuts += [word.start, end] if word.is_python else []
    return [line[start:stop] for start, stop in zip(cuts, [*cuts[1:], end], strict=True)]


def unquoted(typed: str) -> str:
    def inside(found: re.Match[str]) -> str:
        if not found[1]:
            raise ValueError(f"the quote in {typed} is not closed.")
        return found[1][1:-1]

    return _QUOTE.sub(inside, typed)


def _mapping_at_start(text: str) -> str:
    """Python decides where the value ends, since it may hold spaces, quotes, `#` and `-`."""
    ends = [word.end() for word in re.finditer(r"\S+", text)]
    complete = [end for end in ends if _END_OF_VALUE.match(text, end)]
    complete[1:] = [end for end in complete[1:] if text[end - 1] in ")]}'\""]
    before_a_name = [end for end in reversed(ends) if end < complete[0]]
    for end in (*complete, *before_a_name):
        try:
            mapping(text[:end])
        except ValueError:
            continue
        return text[:end]
    return text[: complete[0]]


def mapping(typed: str) -> Mapping:
    form = "Write v=EXPR, such as --map lr=[0.1, 0.01] or --map lr,bs=zip(rates, sizes)."
    text = typed[1:-1] if typed[:1] in ("'", '"') and typed.endswith(typed[0]) else typed
    before, _, expression = (part.strip() for part in text.partition("="))
    target, variables = _target(before)
    if not variables:
        raise ValueError(f"'{text}' does not start with a variable. {form}")
    for name in variables:
        if name != "_" and variables.count(name) > 1:
            raise ValueError(f"'{before}' names `{name}` twice. Give each part of an item its own name.")
    if (tree := _parsed(expression)) is None:
        tree = _parsed(expression := tidy(expression.translate(_STRAIGHT)))
    if tree is None:
        raise ValueError(f"'{expression}' is not a Python expression. {form}")
    if text is not typed or not (isinstance(tree, ast.Constant) and isinstance(tree.value, str)):
        return Mapping(target, variables, expression)
    if isinstance(_parsed(inside := tree.value.strip()), ast.Name | ast.Constant | None):
        raise ValueError(
            f"{expression} could be a string or quoted code. For its characters, write "
            f"{target}=list({expression}); for code, leave out the quotes."
        )
    return Mapping(target, variables, inside)  # quoted as in a shell: v="[1, 2]"


def _target(typed: str) -> tuple[str, tuple[str, ...]]:
    """Its plain form, and its variables. It has none unless it is made of variables alone."""
    loop = _parsed(f"[0 for {typed} in ()]") if re.fullmatch(r"[^#]+", typed) else None
    if not isinstance(loop, ast.ListComp) or ast.unparse(loop.generators[0].iter) != "()":
        return typed, ()
    target = loop.generators[0].target
    nodes = list(ast.walk(target))
    if not all(isinstance(node, ast.Name | ast.Tuple | ast.List | ast.Starred | ast.Store) for node in nodes):
        return typed, ()
    text = ast.unparse(target)
    variables = tuple(node.id for node in nodes if isinstance(node, ast.Name))
    return text[1:-1] if isinstance(target, ast.Tuple) else text, variables


def _parsed(expression: str) -> ast.expr | None:
    try:
        tree = ast.parse(expression, mode="eval")
        compile(tree, "--map", "eval", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    return tree.body
