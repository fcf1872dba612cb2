"""The two programs of a cell under `--map` or `--scatter`: the whole, and one item."""

from __future__ import annotations

import ast
import dataclasses

from gpucells.analysis import scopes
from gpucells.analysis.program import Program
from gpucells.model.spec import TaskSpec

ITEMS, ITEM = "<items>", "<item>"  # not identifiers, so no user has them
PRELUDE = 2  # statements of the whole that come before the body


def whole(body: Program, spec: TaskSpec) -> Program:
    """Other cells are ordered by this. Only its first statement ever runs."""
    if spec.map:
        source = ast.parse(spec.map.expression, mode="eval").body
        some_item = ast.Subscript(_listed(ast.Starred(_load(ITEMS), ast.Load())), ast.Constant(0), ast.Load())
        before = [_assign(ITEMS, source), _unpack(spec.map.target, some_item)]
    else:
        before = [_assign(ITEMS, _listed(*map(_load, spec.scatter))), _assign(ITEM, _listed(_load(ITEMS)))]
    return _surrounded(body, before, [_assign(name, _listed(_load(name))) for name in spec.collect])


def item(body: Program, spec: TaskSpec) -> Program:
    before = [_unpack(spec.map.target, _load(ITEM))] if spec.map else []
    return dataclasses.replace(_surrounded(body, before, []), timed=False)


def _surrounded(body: Program, before: list[ast.stmt], after: list[ast.stmt]) -> Program:
    added = (node for statement in (*before, *after) for node in ast.walk(statement))
    return dataclasses.replace(
        body,
        statements=(*before, *body.statements, *after),
        displayed=frozenset(index + len(before) for index in body.displayed),
        names=body.names | {node.id for node in added if isinstance(node, ast.Name)},
        bound=body.bound | scopes.bound_names(before) - {ITEMS, ITEM},
        real_globals=body.real_globals | scopes.real_globals(before),
    )


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _listed(*items: ast.expr) -> ast.expr:
    return ast.List(list(items), ast.Load())


def _assign(name: str, value: ast.expr) -> ast.stmt:
    """On line 1, which is the magic's."""
    return ast.fix_missing_locations(ast.Assign([ast.Name(name, ast.Store())], value))


def _unpack(target: str, value: ast.expr) -> ast.stmt:
    parsed = ast.parse(f"{target} = 0").body[0]
    assert isinstance(parsed, ast.Assign)
    for node in ast.walk(parsed):  # its columns are not those of the magic's line
        vars(node).update(col_offset=0, end_col_offset=0)
    return ast.fix_missing_locations(ast.Assign(parsed.targets, value))
