"""The libraries that a worker may import for a task before that task begins."""

from __future__ import annotations

import ast
import itertools
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType

from gpucells.analysis.libraries.catalog import catalog
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.model.modules import own_file
from gpucells.model.shallow import attributes


def of(core: Core, task: Task) -> list[str]:
    """Under the lock. Each is a module, or `module:attribute`.

    Only described packages, of which it is known that importing them does nothing that a cell could miss.
    """
    assert task.body is not None
    inputs, seen = task.cell.inputs, set[str]()
    values = (inputs[n].value if n in inputs else core.namespace.get(n) for n in task.cell.claims.reads)
    found = {name for value in values for name in _behind(value, seen)}
    found |= task.cell.claims.libraries & sys.modules.copy().keys()
    # An earlier cell may yet set a variable that a library reads when it is imported.
    may_be_first = not any(each.claims.alone for each in core.dependencies.earlier(task.cell))
    found |= {name for name in _leading_imports(task) if may_be_first or _package(name) in sys.modules}
    return sorted(
        name for name in found if _package(name) not in sys.stdlib_module_names and _is_known(_package(name))
    )


def packages(names: list[str]) -> list[str]:
    return sorted(set(map(_package, names)))


def _package(name: str) -> str:
    return name.partition(":")[0].partition(".")[0]


def _is_known(package: str) -> bool:
    is_ours = package == "gpucells" or own_file(sys.modules.get(package))
    return not is_ours and catalog.description(package) is not None


def _behind(value: object, seen: set[str]) -> Iterator[str]:
    """The modules that unpickling it imports, as far as that can be told at a glance."""
    cls = type(value)
    if issubclass(cls, ModuleType):
        names = [attributes(value).get("__name__")]
    elif cls is FunctionType:
        names = [value.__module__]
    else:
        classes = value.__mro__ if issubclass(cls, type) else cls.__mro__  # type: ignore[attr-defined]
        names = [vars(each).get("__module__") for each in classes]
    for name in names:
        if isinstance(name, str) and name in sys.modules and name not in seen and name != "__main__":
            seen.add(name)
            yield name
            if own_file(module := sys.modules[name]):
                for member in list(attributes(module).values()):
                    yield from _behind(member, seen)


def _leading_imports(task: Task) -> Iterator[str]:
    assert task.body is not None
    statements = task.body.source.statements
    for node in itertools.takewhile(lambda each: isinstance(each, ast.Import | ast.ImportFrom), statements):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}:{alias.name}" for alias in node.names)
