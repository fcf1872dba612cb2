"""Compile a task's statements, one code object each."""

from __future__ import annotations

import ast
from types import CodeType

from gpucells.analysis import loops, rewrite, scopes
from gpucells.analysis.program import Program
from gpucells.execute.namespace import Namespace

_PLACEHOLDER = "\0gpucells namespace"


class Compiler:
    def __init__(self, program: Program, aliases: dict[str, str] | None = None) -> None:
        self.aliases = aliases or {}  # see aliases.py
        self._program = program
        self._cache: dict[object, CodeType] = {}
        self._statements = [rewrite.redirect_loads(node, _from_namespace) for node in program.statements]
        self.loops = list(map(loops.as_loop, program.statements))

    def warm_up(self, shared: set[str]) -> None:
        """Compile now, which keeps it out of the time between one task's end and the next one's start."""
        for index in range(len(self._statements)):
            self._template(index, shared)

    def code(self, index: int, namespace: Namespace | None) -> CodeType:
        """With no namespace, the code is for the real globals."""
        if namespace is None:
            return self._compile(index, self._program.statements[index], frozenset())
        template = self._template(index, namespace.shared)
        return (
            template
            if self._statements[index] is self._program.statements[index]
            else _bind(template, namespace)
        )

    def loop_code(self, index: int, namespace: Namespace, missing: frozenset[str]) -> CodeType:
        """For a plain dict that lacks these names. They are asked of the namespace."""
        if not missing:
            return self.code(index, namespace)
        key = index, self._program.names & namespace.shared, missing
        if key not in self._cache:
            statement = rewrite.redirect_loads(self._statements[index], _from_namespace, set(missing))
            self._cache[key] = self._compile(index, statement, key[1])
        return _bind(self._cache[key], namespace)

    def _template(self, index: int, shared: set[str]) -> CodeType:
        key = index, self._program.names & shared
        if key not in self._cache:
            self._cache[key] = self._compile(index, self._statements[index], key[1])
        return self._cache[key]

    def _compile(self, index: int, statement: ast.stmt, shared: frozenset[str]) -> CodeType:
        program = self._program
        if aliases := {name: alias for name, alias in self.aliases.items() if name not in shared}:
            statement = rewrite.rename_globals(statement, aliases)
        if index in program.displayed:
            assert isinstance(statement, ast.Expr)
            store = ast.Assign([ast.Name(rewrite.TEMPORARY, ast.Store())], statement.value)
            statement = ast.fix_missing_locations(ast.copy_location(store, statement))
        body = [statement]
        if names := shared and shared - scopes.declared(body, ast.Global):
            body.insert(0, ast.copy_location(ast.Global(sorted(names)), statement))
        flags = program.flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: CodeType = compile(ast.Module(body, []), program.filename, "exec", flags, dont_inherit=True)
        return code


def _from_namespace(name: str) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Constant(_PLACEHOLDER), "load", ast.Load()), [ast.Constant(name)], [])


def _bind(code: CodeType, namespace: Namespace) -> CodeType:
    """A nested scope can reach only the globals and its constants, so the namespace becomes one."""

    def replaced(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _bind(constant, namespace)
        return namespace if isinstance(constant, str) and constant == _PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))
