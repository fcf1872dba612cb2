"""The first layer of the tracer: its claims, its limits, and what a layer may ask of a later one."""

from __future__ import annotations

import abc
import ast
import contextlib
import math
import time
from collections.abc import Hashable, Iterator

from gpucells.analysis import observations
from gpucells.analysis.interpreter.values import Arguments, Atom, Fresh, Function, Module, Scope, Value
from gpucells.analysis.interpreter.world import Unanalysable, World
from gpucells.model.claims import Certainty, Claims, Sees, Touch

STEP_LIMIT = 200_000
TIME_LIMIT = 5.0  # seconds of this thread's, since a step over large values can be slow


class OutOfSteps(Exception):
    """The trace is a long one."""


class Base(abc.ABC):
    def __init__(self, world: World) -> None:
        self.world = world
        self.inspector = world.notebook.inspector
        self.claims = Claims()  # of the statement being traced
        self.identity = object()
        self.recording = True  # autograd may be recording, so that a backward pass can follow
        self.only_evaluated: list[Touch] | None = []  # trainable tensors; None once `no_grad` proves nothing
        self.unsure = 0  # above 0 in code that may not run
        self.if_gpu = 0  # how much of that is for `if torch.cuda.is_available()`
        self.may_have_returned = False
        self.seen: set[Sees] = set()  # by earlier statements
        self.private: frozenset[str] = frozenset()  # see `Program.definitions`
        self._done: dict[Hashable, bool] = {}  # and whether it was while recording
        self.log = observations.current()
        self.symbols: dict[str | ast.AST, observations.Symbol] = {}  # for the cell's names and constants
        self.most_steps = math.inf
        self._steps = 0
        self._deadline = time.thread_time() + TIME_LIMIT

    def tick(self) -> None:
        self._steps += 1
        if self._steps > self.most_steps:
            raise OutOfSteps
        if self._steps > STEP_LIMIT or (not self._steps % 256 and time.thread_time() > self._deadline):
            raise Unanalysable("it reaches too much code to follow")

    def first_time(self, *key: Hashable) -> bool:
        """Claims last until the cell ends, so only the first statement that needs one makes it."""
        if key in self._done and self._done[key] >= self.recording:
            return False
        self._done[key] = self.recording
        return True

    @contextlib.contextmanager
    def gradients(self, recorded: bool) -> Iterator[None]:
        before, self.recording = self.recording, recorded
        try:
            yield
        finally:
            self.recording = before

    def use_trainable(self, touch: Touch) -> None:
        if self.recording or self.only_evaluated is None:
            self.claims.changes.append(touch)
        else:
            self.only_evaluated.append(touch)

    def may_record_anywhere(self) -> None:
        """The cell can turn gradients on again, in ways that are not followed."""
        self.claims.changes += self.only_evaluated or ()
        self.only_evaluated = None

    @contextlib.contextmanager
    def perhaps(self) -> Iterator[None]:
        self.unsure += 1
        try:
            yield
        finally:
            self.unsure -= 1

    @property
    def certainty(self) -> Certainty:
        """That the code being traced runs, and that the cell has yet to do work that a setting affects."""
        if (
            self.unsure > self.if_gpu
            or self.may_have_returned
            or Sees.BACKENDS in self.claims.sees | self.seen
        ):
            return Certainty.NONE
        return Certainty.WITH_A_GPU if self.if_gpu else Certainty.SURE

    def looks_up_any_name(self, reason: str) -> None:
        self.claims.any_name = True
        self.run_alone(reason)

    def run_alone(self, reason: str) -> None:
        self.claims.alone = self.claims.alone or reason

    # Code calls code, so these are needed before the layers that define them.

    @abc.abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value: ...

    @abc.abstractmethod
    def copied(self, value: Value) -> Value: ...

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
