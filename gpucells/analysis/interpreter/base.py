"""The first layer of the tracer: its claims, its limits, and what a layer may ask of a later one."""

from __future__ import annotations

import abc
import ast
import time
from collections.abc import Hashable

from gpucells.analysis.interpreter.values import Arguments, Atom, Fresh, Function, Module, Scope, Value
from gpucells.analysis.interpreter.world import Unanalysable, World
from gpucells.model.claims import Claims

STEP_LIMIT = 200_000
TIME_LIMIT = 5.0  # seconds of this thread's, since a step over large values can be slow


class Base(abc.ABC):
    def __init__(self, world: World) -> None:
        self.world = world
        self.inspector = world.notebook.inspector
        self.claims = Claims()  # of the statement being traced
        self.identity = object()
        self._done: set[Hashable] = set()
        self._steps = 0
        self._deadline = time.thread_time() + TIME_LIMIT

    def tick(self) -> None:
        self._steps += 1
        if self._steps > STEP_LIMIT or (not self._steps % 256 and time.thread_time() > self._deadline):
            raise Unanalysable("it reaches too much code to follow")

    def first_time(self, *key: Hashable) -> bool:
        """Claims last until the cell ends, so only the first statement that needs one makes it."""
        if key in self._done:
            return False
        self._done.add(key)
        return True

    def looks_up_any_name(self, reason: str) -> None:
        self.claims.any_name = True
        self.run_alone(reason)

    def run_alone(self, reason: str) -> None:
        self.claims.alone = self.claims.alone or reason

    # Code calls code, so these are needed before the layers that define them.

    @abc.abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value: ...

    @abc.abstractmethod
    def methods(self, classes: Value) -> dict[str, Value]: ...

    @abc.abstractmethod
    def called_by_libraries(self, classes: Value) -> dict[str, Value]: ...

    @abc.abstractmethod
    def module_attribute(self, module: Module, name: Hashable) -> Value: ...

    @abc.abstractmethod
    def set_module_attribute(self, module: Module, name: Hashable, value: Value) -> None: ...

    @abc.abstractmethod
    def note_change(self, made: Fresh | Scope | None) -> None: ...

    @abc.abstractmethod
    def read_annotations(self, value: Value) -> None: ...

    @abc.abstractmethod
    def call_method(self, receiver: Value, name: str, arguments: Arguments) -> Value: ...

    @abc.abstractmethod
    def own_methods_within(self, atom: Atom, name: str) -> Value: ...

    @abc.abstractmethod
    def instantiate(self, cls: Atom, arguments: Arguments) -> Value: ...

    @abc.abstractmethod
    def run_function(self, function: Function, scope: Scope) -> Value: ...

    @abc.abstractmethod
    def load_global(self, name: str) -> Value: ...

    @abc.abstractmethod
    def bind_global(self, name: str, value: Value) -> None: ...

    @abc.abstractmethod
    def scope_of(self, module: Module) -> Scope: ...

    @abc.abstractmethod
    def import_module(self, name: str) -> Value: ...

    @abc.abstractmethod
    def run_in(self, scope: Scope, statements: list[ast.stmt]) -> None: ...

    @abc.abstractmethod
    def run(self, statements: list[ast.stmt]) -> bool: ...
