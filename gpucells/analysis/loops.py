"""Which top-level loops can run on a plain dict, and which names they must be given first."""

from __future__ import annotations

import ast
from typing import NamedTuple

from gpucells.analysis import scopes

_SEE_THE_NAMESPACE = frozenset("dir eval exec get_ipython locals vars".split())
_NEED_THE_NAMESPACE = ast.Delete | ast.AnnAssign | ast.Match


class Loop(NamedTuple):
    reads: frozenset[str]  # names that it may read before it has bound them
    updates: frozenset[str]  # by `+=` and the like


def as_loop(statement: ast.stmt) -> Loop | None:
    nodes = list(scopes.in_scope([statement])) if hasattr(statement, "body") else []
    if not any(isinstance(node, ast.For | ast.While) for node in nodes):
        return None
    for node in nodes:
        if isinstance(node, _NEED_THE_NAMESPACE) or getattr(node, "id", None) in _SEE_THE_NAMESPACE:
            return None
        if isinstance(node, ast.ExceptHandler) and node.name:  # which is deleted afterwards
            return None
    reads: set[str] = set()
    _walk([statement], set(), reads)
    return Loop(frozenset(reads), frozenset(filter(None, map(_updated, nodes))))


def _updated(node: ast.AST) -> str | None:
    return node.target.id if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name) else None


def _walk(block: list[ast.stmt], bound: set[str], reads: set[str]) -> set[str]:
    """Return the names that are sure to be bound at the end of the block."""

    def note(*parts: ast.AST) -> None:
        for node in scopes.in_scope(parts):
            name = (
                node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) else _updated(node)
            )
            if name and name not in bound:
                reads.add(name)

    for statement in block:
        match statement:
            case ast.For(target=target, iter=source, body=body, orelse=otherwise):
                note(source, target)
                _walk(body, bound | _targets([target]), reads)
                _walk(otherwise, bound, reads)
            case ast.While(test=test, body=body, orelse=otherwise) | ast.If(test, body, otherwise):
                note(test)
                both = _walk(body, bound, reads) & _walk(otherwise, bound, reads)
                bound = both if isinstance(statement, ast.If) else bound
            case ast.With(items=items, body=body):  # which may swallow an error part-way
                note(*items)
                _walk(body, bound | _targets([v for item in items if (v := item.optional_vars)]), reads)
            case _:
                note(statement)
                bound = bound | _targets(statement.targets if isinstance(statement, ast.Assign) else [])
    return bound


def _targets(targets: list[ast.expr]) -> set[str]:
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    return names.union(*(_targets(each.elts) for each in targets if isinstance(each, ast.Tuple | ast.List)))
