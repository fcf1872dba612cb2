"""From a live function of the user's back to its syntax tree, and from a module's name to its file."""

from __future__ import annotations

import ast
import functools
import importlib.machinery
import linecache
import os
import re
import sys
import tokenize
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from gpucells.model import bytecode
from gpucells.model.objects import Inspector

_MAY_CHANGE = re.compile(r"CALL(_KW|_FUNCTION_EX)?|IMPORT_.*|(STORE|DELETE)_(ATTR|DEREF|GLOBAL|SLICE|SUBSCR)")
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.GeneratorExp
_Index = dict[tuple[str, int], list[Definition]]


class Sources:
    def __init__(self) -> None:
        self._task_bodies: dict[str, str] = {}
        self._of_modules: dict[CodeType, list[Definition]] = {}

    def remember(self, filename: str, body: str) -> None:
        """The text that is kept for a task's tracebacks has the magic line, and would not parse."""
        self._task_bodies[filename] = body

    def definitions(self, code: CodeType) -> list[Definition]:
        """Lambdas on one line cannot be told apart, so there may be several."""
        source = self._task_bodies.get(code.co_filename) or "".join(linecache.getlines(code.co_filename))
        return _index(source).get((code.co_name, code.co_firstlineno), [])

    def in_module(self, code: CodeType) -> list[Definition]:
        """The file may have been edited since it was imported, so its code is compared."""
        if code not in self._of_modules:
            texts = _text(code.co_filename), "".join(linecache.getlines(code.co_filename))
            matches = (
                _index(text).get((code.co_name, other.co_firstlineno), [])
                for text in texts
                for other in _compiled(text).get(code.co_qualname, ())
                if _gist(other) == _gist(code)
            )
            self._of_modules[code] = next(matches, [])
        return self._of_modules[code]


class Source(NamedTuple):
    file: str
    folders: list[str]  # of its submodules


def find(name: str, inspector: Inspector) -> Source | None:
    """Where one of the user's own modules would be imported from."""
    parent = name.rpartition(".")[0]
    folders = None
    if parent:
        module, above = sys.modules.get(parent), None if parent in sys.modules else find(parent, inspector)
        folders = list(above.folders if above else getattr(module, "__dict__", {}).get("__path__", ()))
    try:
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
    except (ImportError, KeyError):  # the latter for a namespace package in one that is not imported
        return None
    inside = list(spec.submodule_search_locations or ()) if spec else []
    file = spec and (spec.origin or next((os.path.join(each, "__init__.py") for each in inside), None))
    if not file or name in sys.builtin_module_names:
        return None
    return Source(file, inside) if inspector.is_own_module({"__name__": name, "__file__": file}) else None


def statements(file: str) -> list[ast.stmt]:
    return _tree(_text(file)).body


def _text(file: str) -> str:
    try:
        with tokenize.open(file) as source:
            return source.read()
    except (OSError, SyntaxError, ValueError):
        return ""


@functools.lru_cache(maxsize=256)
def _tree(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> dict[str, list[CodeType]]:
    found: dict[str, list[CodeType]] = {}
    try:
        pending = [compile(_tree(source), "", "exec", dont_inherit=True)]
    except SyntaxError:
        return found
    for code in pending:
        found.setdefault(code.co_qualname, []).append(code)
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
    return found


def _gist(code: CodeType) -> Any:
    """All but where it stands in its file."""
    constants = [_gist(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, constants


@functools.lru_cache(maxsize=256)
def _index(source: str) -> _Index:
    index: _Index = {}
    for node in ast.walk(_tree(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            line = min(part.lineno for part in (node, *node.decorator_list))
            index.setdefault((node.name, line), []).append(node)
        elif isinstance(node, ast.Lambda | ast.GeneratorExp):
            name = "<lambda>" if isinstance(node, ast.Lambda) else "<genexpr>"
            index.setdefault((name, node.lineno), []).append(node)
    return index


def outline(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """For code with no source: the globals that it reads and sets, and its strings."""
    reads: set[str] = set()
    writes: set[str] = set()
    strings: set[str] = set()
    for step in bytecode.instructions(code):
        if step.opname in bytecode.GLOBAL_READS:
            reads.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            writes.add(step.argval)
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            strings.add(step.argval)
    return reads, writes, strings


def only_reads(code: CodeType) -> bool:
    """Whether it neither calls nor changes anything, as is usual for the value of a type alias."""
    return not any(
        _MAY_CHANGE.fullmatch(step.opname) or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in bytecode.instructions(code)
    )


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
