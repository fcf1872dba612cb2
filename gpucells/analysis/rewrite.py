"""Changes to a cell's syntax tree that leave its meaning alone."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable

from gpucells.analysis import scopes

TEMPORARY = "<value>"  # not an identifier, so no user has it


def split_store(statement: ast.stmt) -> list[ast.stmt]:
    """Part `results[k] = train()` in two, so that only the store waits for `results`."""
    match statement:
        case ast.Assign(targets=[ast.Subscript() | ast.Attribute() as target], value=value) if any(
            isinstance(node, ast.Call) for node in ast.walk(value)
        ):
            halves: list[ast.stmt] = [
                ast.Assign([ast.Name(TEMPORARY, ast.Store())], value),
                ast.Assign([target], ast.Name(TEMPORARY, ast.Load())),
            ]
            return [ast.fix_missing_locations(ast.copy_location(half, statement)) for half in halves]
    return [statement]


def redirect_loads(
    statement: ast.stmt, lookup: Callable[[str], ast.expr], names: set[str] | None = None
) -> ast.stmt:
    """Return a copy that gets top-level variables from the expression `lookup(name)`.

    With `names`, every top-level load of those is redirected. Without, all loads from inside eager
    comprehensions are, since those would otherwise skip a private namespace and read the globals.
    """
    if names is None and not scopes.eager_scopes([statement]):
        return statement
    statement = copy.deepcopy(statement)
    eager = scopes.eager_scopes([statement])
    loads: set[ast.AST] = set()

    def collect(parts: list[ast.AST], hidden: set[str], nested: bool) -> None:
        for node in scopes.in_scope(parts):
            if node in eager:
                collect(scopes.inner_parts(node), hidden | scopes.local_names(node), True)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in hidden:
                if nested if names is None else node.id in names:
                    loads.add(node)

    class Redirect(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.copy_location(lookup(node.id), node) if node in loads else node

        def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
            return node  # a pattern must stay a dotted name

    collect([statement], set(), False)
    redirected: ast.stmt = Redirect().visit(statement)
    return ast.fix_missing_locations(redirected)


def rename_globals(statement: ast.stmt, aliases: dict[str, str]) -> ast.stmt:
    """Return a copy whose functions and classes read these globals under other names."""
    statement = copy.deepcopy(statement)

    def visit(parts: list[ast.AST], visible: set[str], inherited: set[str]) -> None:
        for node in list(scopes.in_scope(parts)):
            if isinstance(node, ast.Name) and node.id in visible:
                node.id = aliases[node.id]
            elif inner := scopes.inner_parts(node):
                around = inherited - scopes.type_parameters(node)
                inside = around - scopes.local_names(node)
                visit(inner, inside, around if isinstance(node, ast.ClassDef) else inside)

    visit([statement], set(), set(aliases))
    return statement


def announce_deletions(statement: ast.stmt, announce: Callable[[str], ast.expr], names: set[str]) -> ast.stmt:
    """Evaluate `announce(name)` wherever the top level is bound to delete one of these names."""
    holder = ast.If(ast.Constant(True), [statement], [])
    for node in list(scopes.in_scope([holder])):
        if isinstance(node, ast.ExceptHandler) and node.name in names:
            node.body.insert(0, ast.copy_location(ast.Expr(announce(node.name)), node))
        for field in ("body", "orelse", "finalbody"):
            block = getattr(node, field, None)
            if isinstance(block, list) and not isinstance(node, scopes.FunctionNode | ast.ClassDef):
                block[:] = [each for line in block for each in _with_announcements(line, announce, names)]
    if len(holder.body) == 1:
        return ast.fix_missing_locations(statement)
    return ast.fix_missing_locations(ast.copy_location(holder, statement))


def _with_announcements(
    line: ast.stmt, announce: Callable[[str], ast.expr], names: set[str]
) -> list[ast.stmt]:
    deleted = scopes.bound_names([line]) & names if isinstance(line, ast.Delete) else set()
    return [line, *(ast.copy_location(ast.Expr(announce(name)), line) for name in sorted(deleted))]
