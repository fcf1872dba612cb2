"""From a live notebook function back to its syntax tree."""

from __future__ import annotations

import ast
import functools
import linecache
from types import CodeType, FunctionType

from gpucells.analysis import rules
from gpucells.model import bytecode

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp
_Index = dict[tuple[str, int], list[Definition]]


class Sources:
    def __init__(self) -> None:
        self._task_bodies: dict[str, str] = {}

    def remember(self, filename: str, body: str) -> None:
        """The text that is kept for a task's tracebacks has the magic line, and would not parse."""
        self._task_bodies[filename] = body

    def definitions(self, code: CodeType) -> list[Definition]:
        """Lambdas on one line cannot be told apart, so there may be several."""
        source = self._task_bodies.get(code.co_filename) or "".join(linecache.getlines(code.co_filename))
        return _index(source).get((code.co_name, code.co_firstlineno), [])


@functools.lru_cache(maxsize=256)
def _index(source: str) -> _Index:
    index: _Index = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return index
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            line = min(part.lineno for part in (node, *node.decorator_list))
            index.setdefault((node.name, line), []).append(node)
        elif isinstance(node, ast.Lambda | ast.GeneratorExp):
            name = "<lambda>" if isinstance(node, ast.Lambda) else "<genexpr>"
            index.setdefault((name, node.lineno), []).append(node)
    return index


def outline(code: CodeType) -> tuple[set[str], set[str], bool]:
    """For code with no source: the globals it reads and sets, and whether it may change anything."""
    reads: set[str] = set()
    writes: set[str] = set()
    changes = False
    mutators = rules.CONTAINER_MUTATORS | rules.BUFFER_MUTATORS | rules.MODULE_MUTATORS
    for step in bytecode.instructions(code):
        if step.opname in bytecode.GLOBAL_READS:
            reads.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            writes.add(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            changes |= step.argval in mutators or step.argval.endswith("_")
        elif step.opname == "BINARY_OP":
            changes |= step.argrepr.endswith("=")
        elif step.opname.startswith(("STORE_", "DELETE_")):
            changes |= step.opname.endswith(("SUBSCR", "SLICE", "ATTR", "DEREF"))
    return reads, writes, changes


def annotate_of(member: object) -> object:
    """The function that gives a definition's lazy annotations. A class's is one of its members."""
    if type(member) in (staticmethod, classmethod, property):
        member = getattr(member, "__func__", None) or getattr(member, "fget", None)
    if bytecode.is_annotate(member):
        return member
    return getattr(member, "__annotate__", None) if type(member) is FunctionType else None


@functools.lru_cache(maxsize=1024)
def global_reads(code: CodeType) -> frozenset[str]:
    return frozenset(outline(code)[0])
