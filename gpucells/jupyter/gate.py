"""Make a plain cell wait for the tasks that it conflicts with.

Transforming its tree is the one step that can refuse a cell, for `await` cells too, and still answer Stop.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from IPython.core.error import InputRejected

from gpucells.analysis import rewrite
from gpucells.core.plain import PlainCell, look_up
from gpucells.core.task import Task
from gpucells.jupyter.client import Request
from gpucells.jupyter.features import FullRuntime
from gpucells.jupyter.interrupts import stop_deferred
from gpucells.jupyter.status_lines import StatusLines
from gpucells.jupyter.trees import visit_trees
from gpucells.model import errors
from gpucells.model.context import current_task
from gpucells.model.spec import Hints
from gpucells.patching.patches import Patches

_HANDLE = "__gpucells_gate__"  # how a rewritten cell reaches the gate


class TaskFailed(errors.TaskFailed, InputRejected):
    """InputRejected is the only error that IPython expects from transforming a tree."""


class VariableLost(errors.VariableLost, InputRejected):
    pass


class CannotPlace(errors.CannotPlace, InputRejected):
    pass


class Interrupted(errors.GPUCellsError, InputRejected):
    pass


@dataclass(slots=True)
class _Level:
    """A cell that is running. Magics such as `%%capture` run one inside another."""

    statements: list[ast.stmt] = field(default_factory=list)  # as written
    code: CodeType | None = None  # of the top-level statement that it is at
    cell: PlainCell | None = None
    has_submitted: bool = False

    def current_statements(self) -> list[ast.stmt]:
        lines = {line for _, _, line in self.code.co_lines() if line} if self.code else set()
        return [each for each in self.statements if not lines.isdisjoint(_lines(each))]


class _Running(threading.local):
    def __init__(self) -> None:
        self.levels: list[_Level] = []
        self.failure: errors.HiddenChange | None = None  # of the cell that has just ended
        self.expected = False  # magics such as `%time` call the transformers too


class Gate:
    def __init__(self, shell: Any, runtime: FullRuntime, status_lines: StatusLines, patches: Patches) -> None:
        self._shell = shell
        self._runtime = runtime
        self._status_lines = status_lines
        self._running = _Running()
        self.plain_cells: dict[PlainCell, str | None] = {}  # of every thread, with the front end's ids
        visit_trees(shell, patches, self.visit)
        patches.listen(shell.events, "pre_execute", self._before)
        patches.listen(shell.events, "post_execute", self._after)
        patches.listen(shell.events, "post_run_cell", self._report)
        patches.set(builtins, _HANDLE, self)
        patches.set(shell, "run_code", self._by_statement(shell.run_code))
        patches.on_undo(self._end_all)

    @property
    def cell(self) -> PlainCell | None:
        return self._running.levels[-1].cell if self._running.levels else None

    def _before(self) -> None:
        self._running.levels.append(_Level())
        self._running.expected = True

    def _after(self) -> None:
        running = self._running
        running.expected = False
        if running.levels:  # widget messages end without having begun
            self._end(running.levels.pop())
        if not running.levels and not current_task():
            self._runtime.core.autocast.end_plain_cell()

    def _end(self, level: _Level) -> None:
        cell, level.cell = level.cell, None
        if cell:
            with stop_deferred():
                self.plain_cells.pop(cell, None)
                try:
                    cell.check()
                except errors.HiddenChange as failure:
                    self._running.failure = failure.with_traceback(None)
                finally:
                    cell.end()
            self._status_lines.clear_finished()

    def _report(self, result: Any) -> None:
        failure, self._running.failure = self._running.failure, None
        if failure and result is not None and result.success:
            result.error_in_exec = failure
            self._shell.showtraceback((type(failure), failure, None), exception_only=True)

    def _end_all(self) -> None:
        while self._running.levels:
            self._after()

    def visit(self, tree: ast.Module) -> ast.Module:
        running = self._running
        expected, running.expected = running.expected, False
        if not expected or current_task() or _only_submits(tree):
            return tree
        level = running.levels[-1]
        level.statements = list(tree.body)
        if names := self._admit(level, level.statements, as_written=False):
            tree.body = [_through_gate(statement, names) for statement in level.statements]
        if len(running.levels) == 1:
            self._runtime.core.autocast.begin_plain_cell()
        return tree

    def _admit(
        self, level: _Level, statements: list[ast.stmt], as_written: bool, hints: Hints | None = None
    ) -> set[str]:
        """Return the names that the statements must reach through the gate."""
        runtime, names = self._runtime, set[str]()
        with _refusing():
            if runtime.busy:
                names = self._begin(level, lambda: PlainCell(runtime.core, statements, as_written, hints))
            else:
                runtime.edits.catch_up_idle()
            runtime.prepare_plain_cell()
            if runtime.randomness.redirection.in_use:
                with stop_deferred():
                    runtime.randomness.rest()
        return names

    def _begin(self, level: _Level, new: Callable[[], PlainCell]) -> set[str]:
        """Again if a module had to be reloaded, since the new code may conflict with other tasks."""
        edits = self._runtime.edits
        while True:
            reloads = edits.reloads
            plain = level.cell = new()
            self.plain_cells[plain] = Request.current(self._shell).cell_id
            names = plain.begin()
            if not (due := edits.due(plain.cell, plain.cell.claims)) and edits.reloads == reloads:
                return names
            with stop_deferred():
                level.cell = None
                del self.plain_cells[plain]
                plain.end()
            edits.catch_up_plain(due)

    def wait_for(self, statements: list[ast.stmt]) -> None:
        """For code that a magic is about to evaluate itself."""
        if statements and self._runtime.busy:
            cell = PlainCell(self._runtime.core, statements)
            try:
                cell.begin()
            finally:
                cell.end()

    def fetch(self, name: str) -> Any:
        return self.cell.fetch(name) if self.cell else look_up(self._shell.user_ns, name)

    def forget(self, name: str) -> None:
        if self.cell:
            self.cell.forget(name)

    # Plain cells that submit tasks. What they do afterwards comes after those tasks.

    def note_submitted(self) -> None:
        for level in self._running.levels:
            level.has_submitted = True
            if level.cell:
                level.cell.settle_names()

    def resume_after(self, task: Task) -> None:
        """The rest of the statement that submitted it, such as a loop, waits here if it may conflict."""
        for level in self._running.levels:
            if statements := [each for each in level.current_statements() if not _only_runs_cells(each)]:
                plain = PlainCell(self._runtime.core, statements, as_written=True)
                try:
                    must_wait = plain.resume_after(task.cell)
                    statements = list(plain.cell.statements)
                finally:
                    plain.end()
                if must_wait:
                    self._end(level)
                    self._admit(level, statements, as_written=True, hints=plain.cell.hints)

    def _by_statement(self, run_code: Callable[..., Any]) -> Callable[..., Any]:
        """IPython runs each top-level statement through this."""

        @functools.wraps(run_code)
        def run_statement(code: CodeType, *args: Any, **kwargs: Any) -> Any:
            if self._running.levels and not current_task():
                level = self._running.levels[-1]
                level.code = code
                if level.has_submitted and (statements := level.current_statements()):
                    self._end(level)
                    self._admit(level, statements, as_written=True)
            return run_code(code, *args, **kwargs)

        return run_statement


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except errors.TaskFailed as failure:
        raise TaskFailed(str(failure)) from None
    except errors.VariableLost as loss:
        raise VariableLost(f"This cell did not run: {loss}") from None
    except errors.CannotPlace as refusal:
        raise CannotPlace(f"This cell did not run: {refusal}") from None
    except KeyboardInterrupt:
        raise Interrupted(
            "This cell was stopped while it waited, and did not run. The tasks go on."
        ) from None
    except Exception as error:
        raise Interrupted(
            f"This cell did not run, because gpucells could not order it ({errors.describe(error)}). "
            "That is a bug in gpucells. Once the tasks have ended, run the cell again."
        ) from None


def _lines(statement: ast.stmt) -> range:
    first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
    return range(first, (statement.end_lineno or first) + 1)


def _only_runs_cells(statement: ast.stmt) -> bool:
    """Such as `%run` of a notebook. Those cells come to the gate themselves."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(attr="run_cell"))):
            return True
        case ast.Expr(ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant("run"), *_])):
            return True
    return False


def _only_submits(tree: ast.Module) -> bool:
    match tree.body:
        case [ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [ast.Constant("gputask"), *_]))]:
            return True
    return False


def _calling(method: str) -> Callable[[str], ast.expr]:
    function = ast.Attribute(ast.Name(_HANDLE, ast.Load()), method, ast.Load())
    return lambda argument: ast.Call(function, [ast.Constant(argument)], [])


def _through_gate(statement: ast.stmt, names: set[str]) -> ast.stmt:
    statement = rewrite.redirect_loads(statement, _calling("fetch"), names)
    return rewrite.announce_deletions(statement, _calling("forget"), names)
