"""What differs between the compiled code of one Python release and the next."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType

GLOBAL_READS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the code inside it."""
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def is_annotate(thing: object) -> bool:
    """From Python 3.14 the compiler makes a function of a definition's annotations."""
    return type(thing) is FunctionType and thing.__code__.co_name == "__annotate__"
