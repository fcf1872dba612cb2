"""At most how many Lightning trainers a cell makes. It goes by names, so any definition of a name counts."""

from __future__ import annotations

import ast
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

_KNOWN = {"Trainer": 1, "Fabric": math.inf}  # the latter never says when its loggers are ready
_REPEATING = (
    *(ast.For, ast.AsyncFor, ast.While, ast.Lambda),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IMPLICIT = (".__call__", ".__enter__", ".__iter__", ".__next__", ".__getitem__")


def most_trainers(statements: Iterable[ast.stmt], sources: Iterable[ast.AST]) -> float:
    """`sources` are all the user's code. Infinite if there is no telling."""
    counter = _Counter(sources)
    return math.inf if any(map(counter.of_name, _IMPLICIT)) else counter.of_all(statements)


class _Counter:
    def __init__(self, sources: Iterable[ast.AST]) -> None:
        self._definitions: defaultdict[str, list[ast.AST]] = defaultdict(list)
        self._counts: dict[str, float] = {}
        self._open: set[str] = set()
        self._recursive: set[str] = set()
        nodes = [node for source in sources for node in ast.walk(source)]
        aliases = [node for node in nodes if isinstance(node, ast.alias)]
        self._imported = {each.asname or each.name.rpartition(".")[2] for each in aliases}
        methods = {each for node in nodes if isinstance(node, ast.ClassDef) for each in node.body}
        for node in nodes:
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                self._definitions["." * (node in methods) + node.name].append(node)
            elif isinstance(node, ast.alias) and node.asname:
                self._definitions[node.asname].append(ast.Name(node.name))
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                for name in filter(None, (self._name(each) for one in targets for each in ast.walk(one))):
                    self._definitions["." * (node in methods) + name].append(node.value)

    def of_name(self, name: str) -> float:
        """For one call of it."""
        if name in self._open:
            self._recursive.add(name)
            return 0
        if name not in self._counts:
            self._open.add(name)
            count = max(
                [_KNOWN.get(name.lstrip("."), 0), *map(self._of_definition, self._definitions.get(name, ()))]
            )
            self._open.remove(name)
            self._counts[name] = math.inf if count and name in self._recursive else count
        return self._counts[name]

    def _of_definition(self, node: ast.AST) -> float:
        if isinstance(node, _FUNCTIONS):
            return self.of_all(node.body)
        if isinstance(node, ast.ClassDef):
            makers = (each for each in node.body if getattr(each, "name", "").endswith("init__"))
            bases = filter(None, map(self._name, node.bases))
            return sum(map(self._of_definition, makers)) + sum(map(self.of_name, bases))
        if name := self._name(node):
            return self.of_name(name)
        return math.inf if any(map(self.of_name, self._held(node))) else 0

    def of_all(self, nodes: Iterable[ast.AST]) -> float:
        return sum(map(self._of_code, nodes))

    def _of_code(self, node: ast.AST) -> float:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            return 0
        if isinstance(node, ast.Call) and (name := self._name(node.func)):
            parts = [*ast.iter_child_nodes(node.func), *node.args, *node.keywords]
            return self.of_name(name) + self.of_all(parts)
        count = self.of_all(ast.iter_child_nodes(node))
        is_passed_on = isinstance(getattr(node, "ctx", None), ast.Load) and self.of_name(self._name(node))
        return math.inf if is_passed_on or (count and isinstance(node, _REPEATING)) else count

    def _name(self, node: ast.AST) -> str:
        """With a dot for an object's attribute, so that `trainer.fit` is not the function `fit`."""
        if isinstance(node, ast.Attribute):
            return "." * (self._name(node.value).lstrip(".") not in self._imported) + node.attr
        return node.id if isinstance(node, ast.Name) else ""

    def _held(self, node: ast.AST) -> Iterator[str]:
        """The names in an expression, less those that it calls on the spot."""
        if isinstance(node, ast.Lambda):
            yield from filter(None, map(self._name, ast.walk(node)))
            return
        if name := self._name(node):
            yield name
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.Call) and child is node.func):
                yield from self._held(child)
