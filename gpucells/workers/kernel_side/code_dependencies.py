"""What must go with a task's code for it to work elsewhere: its source, and the modules that it reaches."""

from __future__ import annotations

import ast
import contextlib
import importlib
import linecache
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType

from gpucells.analysis.program import Program
from gpucells.core.state import Core
from gpucells.workers.modules.code import is_own_source
from gpucells.workers.packer import LivePacker

Source = dict[str, tuple[list[str], int | None]]
_OF_THE_PROCESS = ("sys", "os", "time", "tempfile", "builtins")


class CodeDependencies:
    def __init__(self, core: Core, program: Program) -> None:
        self._core = core
        self._nodes = [node for statement in program.statements for node in ast.walk(statement)]
        self._attributes = {node.attr for node in self._nodes if isinstance(node, ast.Attribute)}
        self._modules: set[ModuleType] = set()
        self._files: set[str] = set()
        self._set_up: set[str] = set()

    def source(self, filenames: Iterable[str]) -> Source:
        new = set(filenames) - self._files
        self._files |= new
        return {name: (linecache.getlines(name), self._core.notebook.count_of(name)) for name in new}

    def of(
        self, packer: LivePacker, local: bool
    ) -> tuple[Source, dict[str, str], dict[str, dict[str, object]]]:
        """The source of its functions, the modules among their globals, and modules to set up."""
        names = {name for code in packer.codes for name in _names(code)}
        namespace = self._core.namespace
        modules = {name: value for name in names if _is_imported(value := namespace.get(name))}
        self._attributes |= names
        self._modules |= {*packer.modules, *modules.values()}  # type: ignore[arg-type]
        submodules = {name for module in self._modules for name in self._submodules(module)}
        reached = submodules | {module.__name__ for module in self._modules if _is_imported(module)}
        constants = {name: _constants(name) for name in sorted(reached - self._set_up)}
        self._set_up |= reached
        source = self.source([*(code.co_filename for code in packer.codes), *(() if local else packer.files)])
        return (
            source,
            {name: vars(module)["__name__"] for name, module in modules.items()},
            constants,
        )

    def _submodules(self, module: ModuleType) -> Iterator[str]:
        """After `import sklearn.metrics`, only `sklearn` is a variable."""
        for attribute in self._attributes & vars(module).copy().keys():
            inner, name = vars(module)[attribute], f"{module.__name__}.{attribute}"
            if _is_imported(inner) and inner.__name__ == name:
                yield name
                yield from self._submodules(inner)

    def import_here(self, bound: Iterable[str]) -> None:
        """The same, for the cells that come after the task."""
        names = (alias.name for node in self._nodes if isinstance(node, ast.Import) for alias in node.names)
        for name in names:
            if "." in name and name.partition(".")[0] in bound:
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)


def _constants(name: str) -> dict[str, object]:
    """The notebook may have set these, also by names that it does not spell out."""
    if name.partition(".")[0] in _OF_THE_PROCESS or is_own_source(sys.modules[name]):
        return {}
    members = vars(sys.modules[name]).copy().items()
    return {key: value for key, value in members if key[0] != "_" and type(value) in (bool, int, float, str)}


def _is_imported(thing: object) -> bool:
    if not isinstance(thing, ModuleType) or getattr(thing, "__spec__", None) is None:
        return False
    return sys.modules.get(thing.__name__) is thing and thing.__name__ != "__main__"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
