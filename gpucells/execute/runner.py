"""Run one statement of a task."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

from gpucells.analysis.program import Program
from gpucells.analysis.rewrite import TEMPORARY
from gpucells.execute import aliases, event_loops
from gpucells.execute.compiler import Compiler
from gpucells.execute.interrupter import Interrupter
from gpucells.execute.namespace import Namespace


class Runner:
    def __init__(
        self, program: Program, compiler: Compiler, real: dict[str, Any], namespace: Namespace | None
    ):
        """With no namespace, the statements run in the real globals."""
        self._program = program
        self._compiler = compiler
        self._real = real
        self._namespace = namespace
        self._locals = real if namespace is None else namespace
        self._aliases = dict(compiler.aliases)
        self._loop: event_loops.OwnLoop | event_loops.NotebooksLoop | None = None

    def run(self, index: int, interrupter: Interrupter, ready: Iterable[str] = ()) -> object:
        """Return the statement's value if the cell displays it. `ready` are inputs that it has waited for."""
        self._withdraw(self._namespace.shared if self._aliases and self._namespace is not None else set())
        if self._program.awaits:
            self._run_on_loop(self._compiler.code(index, self._namespace), interrupter)
        elif not self._run_plainly(index, interrupter, ready):
            code = self._compiler.code(index, self._namespace)
            interrupter.exposed(lambda: exec(code, self._real, self._locals))
        if alias := self._aliases.get(name := getattr(self._program.statements[index], "name", "")):
            self._real[alias] = self._locals[name]
        return self._locals.pop(TEMPORARY, None) if index in self._program.displayed else None

    def _run_plainly(self, index: int, interrupter: Interrupter, ready: Iterable[str]) -> bool:
        """A loop, at the speed that it has in a plain cell. Return False if that cannot be done."""
        namespace, loop = self._namespace, self._compiler.loops[index]
        if namespace is None or loop is None:
            return False
        namespace.prefetch(loop.reads.intersection(ready) - namespace.shared)
        missing = loop.reads.difference(namespace, namespace.shared)
        if missing & loop.updates:
            return False
        code = self._compiler.loop_code(index, namespace, missing)
        namespace.run_plainly(lambda plain: interrupter.exposed(lambda: exec(code, self._real, plain)))
        return True

    def _run_on_loop(self, code: CodeType, interrupter: Interrupter) -> None:
        loop = self._loop = self._loop or event_loops.choose(foreground=self._namespace is None)
        interrupter.wake = lambda: loop.loop.call_soon_threadsafe(int)
        try:
            interrupter.exposed(lambda: loop.run(self._evaluate(code)))
        finally:
            interrupter.wake = None

    async def _evaluate(self, code: CodeType) -> None:
        outcome = eval(code, self._real, self._locals)
        if code.co_flags & inspect.CO_COROUTINE:
            await outcome

    def _withdraw(self, names: set[str]) -> None:
        if ended := {name: self._aliases.pop(name) for name in names & self._aliases.keys()}:
            aliases.withdraw(ended, self._real)

    def close(self) -> None:
        self._withdraw(set(self._aliases))
        self._locals.pop(TEMPORARY, None)
        if self._loop is not None:
            self._loop.close()
