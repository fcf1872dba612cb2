"""Which names a piece of code binds and which it takes from outside, by Python's scoping rules.

`symtable` cannot do this. It takes only the text of a whole module, while these are pieces of trees, some
with names that would not parse. From Python 3.12 it also merges a comprehension's names into its function's.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
LAZY_ANNOTATIONS = sys.version_info >= (3, 14)
TYPE_ALIAS: tuple[type[ast.AST], ...] = (ast.TypeAlias,) if hasattr(ast, "TypeAlias") else ()
_LEAVES = frozenset({ast.Name, ast.Constant, ast.Load, ast.Store})

# These have finished with a generator expression or a `key=` function by the time they return.
_CONSUMERS = frozenset(
    "all any dict extend frozenset fromiter join list max mean min next prod set sort sorted sum tuple "
    "update Counter OrderedDict deque fsum".split()
)


def _declared_parameters(function: FunctionNode) -> list[ast.arg]:
    spec = function.args
    return list(filter(None, (*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg)))


def parameters(function: FunctionNode) -> list[str]:
    return [each.arg for each in _declared_parameters(function)]


def body_of(function: FunctionNode) -> list[ast.stmt]:
    return [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body


def type_parameters(node: ast.AST) -> set[str]:
    return {parameter.name for parameter in getattr(node, "type_params", ())}


def _annotations(function: FunctionNode) -> list[ast.expr]:
    parts = [each.annotation for each in _declared_parameters(function)]
    return [part for part in (*parts, getattr(function, "returns", None)) if part]


def annotation_parts(node: ast.AST) -> list[ast.expr]:
    """The children that run in an annotation scope: a hidden function, which may be called much later."""
    generic = getattr(node, "type_params", ())
    parts = [bound for each in generic for bound in ast.iter_child_nodes(each) if isinstance(bound, ast.expr)]
    if isinstance(node, TYPE_ALIAS):
        parts.append(vars(node)["value"])
    elif isinstance(node, ast.ClassDef) and generic:
        parts += [*node.bases, *(keyword.value for keyword in node.keywords)]
    elif isinstance(node, FunctionNode) and (generic or LAZY_ANNOTATIONS):
        parts += _annotations(node)
    elif isinstance(node, ast.AnnAssign) and LAZY_ANNOTATIONS:
        parts.append(node.annotation)
    return parts


def annotation_names(node: ast.AST) -> set[str]:
    """The names that the node's annotation scopes take from outside."""
    parts = annotation_parts(node)
    names = {each.id for part in parts for each in ast.walk(part) if isinstance(each, ast.Name)}
    return names - type_parameters(node) if names else names


def outer_parts(node: ast.AST) -> list[ast.AST]:
    """The children that run in the scope that the node itself is in."""
    if type(node) in _LEAVES:
        return []
    if isinstance(node, FunctionNode):
        spec = node.args
        parts = [*getattr(node, "decorator_list", ()), *spec.defaults, *spec.kw_defaults]
        if not (LAZY_ANNOTATIONS or type_parameters(node)):
            parts += _annotations(node)
        return [part for part in parts if part]
    if isinstance(node, ast.ClassDef):
        return [*node.decorator_list, *(() if type_parameters(node) else (*node.bases, *node.keywords))]
    if isinstance(node, Comprehension):
        return [node.generators[0].iter]
    if isinstance(node, TYPE_ALIAS):
        return [vars(node)["name"]]
    if isinstance(node, ast.AnnAssign) and LAZY_ANNOTATIONS:
        return [part for part in (node.target, node.value) if part]
    return list(ast.iter_child_nodes(node))


def inner_parts(node: ast.AST) -> list[ast.AST]:
    """The children that run in the scope that the node opens, if it opens one."""
    if isinstance(node, FunctionNode):
        return list(body_of(node))
    if isinstance(node, ast.ClassDef):
        return list(node.body)
    if isinstance(node, Comprehension):
        first, *rest = node.generators
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        return [first.target, *first.ifs, *rest, *results]
    return []


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        pending += outer_parts(node)


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """Names that are assigned or deleted in this scope."""
    names: set[str] = set()
    for node in in_scope(nodes):
        match node:
            case ast.Name(id=name, ctx=ast.Store() | ast.Del()):
                names.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                names.add(node.name)
            case ast.alias(name=name, asname=alias) if name != "*":
                names.add(alias or name.partition(".")[0])
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                names.add(name)
            case ast.MatchStar(name=str(name)) | ast.MatchMapping(rest=str(name)):
                names.add(name)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                names |= walrus_targets(node)
    return names


def bound_by_cell(statements: Iterable[ast.stmt]) -> set[str]:
    """Remembered on each statement, since a task is traced again between its input's end and its start."""
    names: set[str] = set()
    for statement in statements:
        if (known := vars(statement).get("_binds")) is None:
            known = vars(statement)["_binds"] = bound_names([statement])
        names |= known
    return names


def walrus_targets(comprehension: ast.AST) -> set[str]:
    return {node.target.id for node in ast.walk(comprehension) if isinstance(node, ast.NamedExpr)}


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in in_scope(nodes) if isinstance(node, kind) for name in node.names}


def local_names(node: ast.AST) -> set[str]:
    """The names that belong to the scope that this node opens."""
    if isinstance(node, Comprehension):
        return bound_names(generator.target for generator in node.generators)
    body = inner_parts(node)
    names = bound_names(body) - declared(body, ast.Global) - declared(body, ast.Nonlocal)
    return names.union(parameters(node)) if isinstance(node, FunctionNode) else names


def free_names(node: ast.AST) -> set[str]:
    """The names that the scope opened by this node, or one inside it, takes from outside."""
    direct: set[str] = set()
    nested: set[str] = set()
    for child in in_scope(inner_parts(node)):
        if isinstance(child, ast.Name):
            direct.add(child.id)
        elif isinstance(child, ast.Global):
            nested.update(child.names)
        elif isinstance(child, FunctionNode | ast.ClassDef | Comprehension):
            nested |= free_names(child)
        if isinstance(child, ast.stmt):
            nested |= annotation_names(child)
    if isinstance(node, ast.ClassDef):  # its names are hidden from its methods, and may be read unbound
        loads = in_scope(node.body)
        nested |= {n.id for n in loads if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        return nested - type_parameters(node)
    return (direct | nested) - local_names(node) - type_parameters(node)


def eager_scopes(nodes: Iterable[ast.AST]) -> set[ast.AST]:
    """Nested scopes that have run to their end before the expression around them is done."""
    eager: set[ast.AST] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if type(node) in _LEAVES:
            continue
        if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp):
            eager.add(node)
        elif isinstance(node, ast.Starred) and isinstance(node.value, ast.GeneratorExp):
            eager.add(node.value)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.GeneratorExp):
            if all(isinstance(target, ast.Tuple | ast.List) for target in node.targets):
                eager.add(node.value)
        elif isinstance(node, ast.Call) and _called_name(node) in _CONSUMERS:
            eager.update(arg for arg in node.args[:1] if isinstance(arg, ast.GeneratorExp))
            if _called_name(node) in ("sorted", "sort", "min", "max"):
                eager.update(k.value for k in node.keywords if isinstance(k.value, ast.Lambda))
        pending += outer_parts(node)
        if node in eager:
            pending += inner_parts(node)
    return eager


def _called_name(call: ast.Call) -> str | None:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def real_globals(nodes: list[ast.stmt]) -> set[str]:
    """Names that top-level code reaches in ways that bypass a private namespace."""
    eager = eager_scopes(nodes)
    names = declared(nodes, ast.Global)

    def visit(parts: Iterable[ast.AST], hidden: set[str]) -> None:
        for node in in_scope(parts):
            if isinstance(node, Comprehension):
                names.update(walrus_targets(node))
            if not isinstance(node, ast.AnnAssign):  # only the module's own attributes would evaluate that
                names.update(annotation_names(node))
            if node in eager:
                visit(inner_parts(node), hidden | local_names(node))
            elif isinstance(node, FunctionNode | ast.ClassDef | Comprehension):
                names.update(free_names(node) - hidden)
                names.update([node.name] if hasattr(node, "name") else [])  # pickle looks them up

    visit(nodes, set())
    return names


def definitions(statements: list[ast.stmt]) -> set[str]:
    """The names that one `def` or `class` at the top binds, and that no suspended code could read later."""
    bound = Counter(name for each in statements for name in bound_names([each]))
    defined = (each.name for each in statements if isinstance(each, ast.FunctionDef | ast.ClassDef))
    names = {name for name in defined if bound[name] == 1}
    nodes = [node for each in statements for node in ast.walk(each)] if names else []
    consumed = eager_scopes(node for node in nodes if isinstance(node, ast.Call))
    for node in nodes:
        names -= annotation_names(node).union(node.names if isinstance(node, ast.Global) else ())
        for part in filter(None, (getattr(node, "annotation", None), getattr(node, "returns", None))):
            names -= {
                each.id for each in ast.walk(part) if isinstance(each, ast.Name)
            }  # it may be kept as text
        if _is_suspendable(node) and node not in consumed:
            names -= free_names(node)
    return names


def _is_suspendable(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef):
        return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in in_scope(node.body))
    return isinstance(node, ast.GeneratorExp | ast.AsyncFunctionDef)


@functools.lru_cache(maxsize=1024)
def names_of(function: ast.AST) -> tuple[set[str], set[str]]:
    """A function's local names and those that it declares global. Not to be changed."""
    return local_names(function), declared(inner_parts(function), ast.Global)


@functools.lru_cache(maxsize=1024)
def fixed_parameters(function: FunctionNode) -> set[str]:
    """Those that nothing assigns to."""
    body = inner_parts(function)
    inside = (node for statement in body for node in ast.walk(statement))
    shared = {name for node in inside if isinstance(node, ast.Nonlocal) for name in node.names}
    return set(parameters(function)) - bound_names(body) - shared
