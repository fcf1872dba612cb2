"""A layer of the tracer: imports, and the globals of the user's own modules."""

from __future__ import annotations

import ast
import builtins
import functools
import importlib.util
import math
import sys
from collections.abc import Hashable
from typing import Any

from gpucells.analysis import observations, scopes
from gpucells.analysis.interpreter import reads, sources
from gpucells.analysis.interpreter.protocols import Protocols
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.observations import observed
from gpucells.model import paths
from gpucells.model.claims import Touch
from gpucells.model.objects import Region

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, UNBOUND, UNKNOWN, Arguments, Fresh, GlobalVariable, Library, Live, Module, Scope,
    Value, join, matching, one, serials,
)  # fmt: skip


@functools.cache
def _global(module: str, name: Hashable) -> GlobalVariable:
    return GlobalVariable()


_real_path = observed()(paths.normalise)


@observed(lambda source: reads.listed(source and (source.file, *source.folders)))
def _find(world: World, name: str) -> sources.Source | None:
    return sources.find(name, world.notebook.inspector)


@observed(reads.listed)
def _places_to_come(package: str) -> list[str]:
    """Of one that cannot be imported, and that a task may yet fetch."""
    is_missing = package not in sys.modules and importlib.util.find_spec(package) is None
    return list(map(paths.normalise, (package, f"{package}.py"))) if is_missing else []


class OwnModules(Protocols):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.unimported: set[str] = set()
        self._from_source: dict[str, Scope] = {}
        self._made_on_import: list[tuple[range, str]] = []  # serials, and the module that will hold them
        self._starred: dict[str, Value] = {}

    def import_module(self, name: str) -> Value:
        if (module := names.imported(name)) is not None:
            found = self.wrap(module, name)
            return found if isinstance(next(iter(found)), Module) else one(Library(name))
        if names.described_in(name) != names.PYTHON or _find(self.world, name):
            self.unimported.add(name)
        if (source := _find(self.world, name)) is None:
            top = name.partition(".")[0]
            self.claims.files_imported.update(_places_to_come(top))
            return one(Library(name))
        self.claims.files_imported.add(_real_path(source.file))
        if package := name.rpartition(".")[0]:
            self.import_module(package)
        self.scope_of(Module(name))
        return one(Module(name))

    def import_from(self, node: ast.ImportFrom, scope: Scope | None) -> str:
        """The full name of the module."""
        while scope and not scope.module:
            scope = scope.parent
        if not (node.level and scope and scope.module):
            return node.module or ""
        package = scope.names.get("__package__") or self.module_attribute(scope.module, "__package__")
        (inside,) = (str(atom.thing) for atom in package if isinstance(atom, Live))
        return importlib.util.resolve_name("." * node.level + (node.module or ""), inside)

    def import_everything(self, module: Module, source: Value) -> None:
        self._starred[module.name] = self._starred.get(module.name, NOTHING) | source

    def scope_of(self, module: Module) -> Scope:
        """One that has yet to be imported is traced as it will run."""
        namespace = module.namespace
        if namespace is None and (imported := names.imported(module.name)) is not None:
            namespace = names.members(imported)
        self.claims.modules.add(module.name)
        self.claims.packages.add(module.name)
        if namespace is not None:
            return Scope(set(), module=Module(module.name, namespace))
        self.unimported.add(module.name)
        if module.name not in self._from_source:
            self._run_source(module)
        return self._from_source[module.name]

    def _run_source(self, module: Module) -> None:
        observations.spoil()
        source = _find(self.world, module.name)
        statements = sources.statements(source.file) if source else []
        scope = self._from_source[module.name] = Scope(scopes.bound_names(statements), module=module)
        package = module.name if source and source.folders else module.name.rpartition(".")[0]
        given = {"__name__": module.name, "__package__": package, "__file__": source and source.file}
        scope.names.update({name: one(Live(value)) for name, value in given.items()})
        scope.constants["__name__"] = scope.names["__name__"]
        first = next(serials)
        self.run_in(scope, statements)
        self.forget_uses()  # from now on, using what it made counts
        self._made_on_import.append((range(first, next(serials)), module.name))

    def note_change(self, made: Fresh | Scope | None) -> None:
        """An object or a closure may belong to a module that has yet to be imported."""
        while isinstance(made, Scope):
            if made.module and made.module.namespace is None:
                self._need_alone(made.module.name)
            made = made.parent
        for made_then, module in self._made_on_import:
            if made and made.serial in made_then:
                self._need_alone(module)

    def _need_alone(self, module: str) -> None:
        """Until it is imported, its globals cannot be told apart."""
        self.claims.states.setdefault(module, "")

    def module_attribute(self, module: Module, name: Hashable) -> Value:
        if name == "__dict__":
            return one(module)
        found = self.module_global(scope := self.scope_of(module), name)
        if not found and isinstance(name, str) and _find(self.world, f"{module.name}.{name}"):
            return self.import_module(f"{module.name}.{name}")
        if (not found or name is ANY_KEY) and (
            hook := self.functions_in(self.module_global(scope, "__getattr__"))
        ):
            found |= self.call(hook, Arguments((UNKNOWN if name is ANY_KEY else one(Live(name)),)))
        return found or UNKNOWN

    def module_global(self, scope: Scope, name: Hashable) -> Value:
        """Nothing if the module has no such variable."""
        assert scope.module is not None
        module, namespace = scope.module.name, scope.module.namespace
        if namespace is None:
            found = matching([scope.names], name) - UNBOUND  # type: ignore[list-item]
            starred = self._starred.get(module)
            if starred and not found and isinstance(name, str) and name not in vars(builtins):
                return self.attribute(starred, name)
            return found
        keys = [name]
        if name is ANY_KEY:
            keys = [key for key in reads.keys(namespace, math.inf) or () if not key.startswith("__")]
        present = (self._read(module, namespace, key) for key in keys)
        return join(present) | matching(self.stored(namespace), name)

    def _read(self, module: str, namespace: dict[str, Any], name: Any) -> Value:
        variable = f"{module}.{name}"
        if self.first_time("global", variable):
            self.claims.uses.append(Touch(variable, _region(module, name, ANY_KEY)))
        thing = reads.item(namespace, name)
        return NOTHING if thing is names.MISSING else self.wrap(thing, variable)

    def set_module_attribute(self, module: Module, name: Hashable, value: Value) -> None:
        scope = self.scope_of(module)
        assert scope.module is not None
        if (namespace := scope.module.namespace) is None:
            self._need_alone(module.name)
            self.add_to(scope.names, name, value, 0)
            return
        if self.first_time("set global", module.name, name):
            variable = module.name if name is ANY_KEY else f"{module.name}.{name}"
            self.claims.changes.append(Touch(variable, _region(module.name, name)))
        self.add_to(self.stores.setdefault(id(namespace), {}), name, value, 0)


def _region(module: str, *variables: Hashable) -> Region:
    return Region({id(each): each for each in (_global(module, name) for name in variables)})
