"""The last layer of the tracer: `def`, `class` and their decorators."""

from __future__ import annotations

import ast
from dataclasses import replace

from gpucells.analysis import rules, scopes
from gpucells.analysis.interpreter import gradients
from gpucells.analysis.interpreter.protocols import METACLASS
from gpucells.analysis.interpreter.with_blocks import WithBlocks
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog

from gpucells.analysis.interpreter.values import (  # isort: skip
    NUMBER, UNKNOWN, Arguments, Function, Library, Scope, Value,
    join, one,
)  # fmt: skip


class Definitions(WithBlocks):
    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        function = self.define(node)
        for part in scopes.outer_parts(node):
            if isinstance(part, ast.expr) and part not in node.decorator_list:
                self.evaluate(part)  # annotations read names too
        self._evaluate_annotations(node)
        self.bind(node.name, self._decorate(one(function), node.decorator_list))

    _run_AsyncFunctionDef = _run_FunctionDef

    def _decorate(self, value: Value, decorators: list[ast.expr]) -> Value:
        for node in reversed(decorators):
            decorator = self._evaluate_scoped(node)
            named = self.evaluate(node.func) if isinstance(node, ast.Call) else decorator
            library = next((atom for atom in named if isinstance(atom, Library)), None)
            if isinstance(node, ast.Attribute) and node.attr in ("setter", "deleter"):
                self.scope.names[f"{ast.unparse(node.value).rpartition('.')[2]}.{node.attr}"] = value
                value = self.evaluate(node.value)  # the property that it extends
            elif self._add_variant(node.func if isinstance(node, ast.Call) else node, value):
                continue
            elif library is None:
                value = self.call(decorator, Arguments((value,)))
            else:
                value = self._decorate_by_library(value, library, decorator)
                name = library.dotted.rpartition(".")[2]
                for atom in value:
                    if isinstance(atom, Function) and name in rules.METHOD_DECORATORS:
                        atom.decorated = name
        return value

    def _add_variant(self, decorator: ast.expr, function: Value) -> bool:
        """After `@f.register`, calling `f` may run this function."""
        match decorator:
            case ast.Attribute(value=ast.Name(id=name), attr="register"):
                if any(isinstance(atom, Function) for atom in self.load(name)):
                    self.bind(name, self.load(name) | function)
                    return True
        return False

    def _decorate_by_library(self, value: Value, library: Library, decorator: Value) -> Value:
        """The function is still followed, as if it were called directly."""
        if not catalog.function(library.dotted).calls:
            return value | self.call(decorator, Arguments((value,)))
        if self._stops_gradients(
            self.call(decorator, Arguments()) if _is_grad_mode(library, decorator) else decorator
        ):
            return frozenset(
                replace(a, stops_gradients=True) if isinstance(a, Function) else a for a in value
            )
        if library in decorator:
            self.scoped = True
            self.call(one(library), Arguments((NUMBER,)))
            self.scoped = False
        if names.described_in(library.dotted) not in rules.DECORATORS_THAT_DO_NOT_CALL:
            self.use(value)
        return value

    def _run_ClassDef(self, node: ast.ClassDef) -> None:
        cls = self.fresh(role="class")
        parts = [*node.bases, *(keyword.value for keyword in node.keywords)]
        header = self._evaluate_annotations(node) or {part: self.evaluate(part) for part in parts}
        cls.classes = join(header[base] for base in node.bases)
        # A class body reads the real globals, even of a name that it goes on to bind.
        own = scopes.local_names(node) | scopes.type_parameters(node)
        body = Scope(own, self.scope, inline=True, is_class=True)
        with self.inside(body):
            for name in own & scopes.free_names(node):
                body.names[name] = self.load_global(name) if body.parent is self.top else UNKNOWN
            self.run(node.body)
        cls.fields.update(body.names.items())
        annotated = [line for line in node.body if isinstance(line, ast.AnnAssign)]
        cls.field_names = tuple(line.target.id for line in annotated if isinstance(line.target, ast.Name))
        named = (name for line in annotated for name in scopes.annotation_names(line))
        cls.annotation_names = frozenset(named) - scopes.type_parameters(node)
        options = {str(keyword.arg): header[keyword.value] for keyword in node.keywords}
        if metaclass := options.pop("metaclass", None):
            cls.fields[METACLASS] = metaclass
        self.announce(cls, Arguments(keywords=tuple(options.items())))
        self.bind(node.name, self._decorate(one(cls), node.decorator_list))


def _is_grad_mode(library: Library, decorator: Value) -> bool:
    """Without brackets."""
    return decorator == one(library) and bool(gradients.of_calls(catalog.function(library.dotted).calls))
