"""A task's body, parted into the top-level statements that wait and run one at a time."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import get_args

from gpucells.analysis import rewrite, scopes

_SCOPES_AND_AWAITS = frozenset(
    get_args(scopes.FunctionNode | scopes.Comprehension | ast.ClassDef | ast.Global)
    + get_args(ast.Await | ast.AsyncFor | ast.AsyncWith)
    + scopes.TYPE_ALIAS
)


@dataclass(frozen=True, slots=True)
class Program:
    statements: tuple[ast.stmt, ...]
    displayed: frozenset[int]  # statements whose value the cell shows
    filename: str
    flags: int  # for compile()
    timed: bool
    awaits: bool  # at its top level
    names: frozenset[str]  # every variable that it mentions
    bound: frozenset[str]  # those that its top level sets
    real_globals: frozenset[str]  # those that cannot be private
    definitions: frozenset[str] = frozenset()  # functions and classes among those that can, under an alias


def program(
    tree: ast.Module, filename: str, flags: int = 0, show: str = "last_expr", timed: bool = False
) -> Program:
    """`show` is one of IPython's `ast_node_interactivity` settings."""
    body = list(tree.body)
    match body[-1:]:
        case [ast.Assign(targets=[ast.Name(id=name)]) as last] if show == "last_expr_or_assign":
            echo = ast.Expr(ast.Name(name, ast.Load()))
            body.append(ast.fix_missing_locations(ast.copy_location(echo, last)))
    statements = tuple(half for statement in body for half in rewrite.split_store(statement))
    first_shown = {"all": 0, "none": len(statements)}.get(show, len(statements) - 1)
    displayed = (i for i, node in enumerate(statements) if i >= first_shown and isinstance(node, ast.Expr))
    bound = frozenset(scopes.bound_by_cell(statements)) - {rewrite.TEMPORARY}
    nodes = list(ast.walk(tree))
    is_flat = _SCOPES_AND_AWAITS.isdisjoint(map(type, nodes))  # as most are, which spares more walks
    return Program(
        statements,
        frozenset(displayed),
        filename,
        flags,
        timed,
        not is_flat and any(map(_awaits, scopes.in_scope(body))),
        frozenset(node.id for node in nodes if isinstance(node, ast.Name)) | bound,
        bound,
        frozenset(() if is_flat else scopes.real_globals(body)),
        frozenset(() if is_flat else scopes.definitions(body)),
    )


def _awaits(node: ast.AST) -> bool:
    if isinstance(node, scopes.Comprehension):
        inside = scopes.in_scope(scopes.inner_parts(node))
        return any(generator.is_async for generator in node.generators) or any(map(_awaits, inside))
    return isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith)
