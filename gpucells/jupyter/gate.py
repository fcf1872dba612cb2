"""Make a plain cell wait for the tasks that it conflicts with.

Transforming its tree is the one step that can refuse a cell, for `await` cells too, and still answer Stop.
"""

from __future__ import annotations

import ast
import builtins
import threading
import weakref
from collections.abc import Callable
from typing import Any

from IPython.core.error import InputRejected

from gpucells.analysis import rewrite
from gpucells.core.plain import PlainCell
from gpucells.core.runtime import Runtime
from gpucells.jupyter.interrupts import stop_deferred
from gpucells.jupyter.status_lines import StatusLines
from gpucells.jupyter.trees import visit_trees
from gpucells.model import errors
from gpucells.model.context import current_task
from gpucells.patching.patches import Patches

_HANDLE = "__gpucells_gate__"  # how a rewritten cell reaches the gate


class TaskFailed(errors.TaskFailed, InputRejected):
    """InputRejected is the only error that IPython expects from transforming a tree."""


class VariableLost(errors.VariableLost, InputRejected):
    pass


class Interrupted(errors.GPUCellsError, InputRejected):
    pass


class _Running(threading.local):
    """The cells that this thread is in. Magics such as `%%capture` run one inside another."""

    def __init__(self) -> None:
        self.cells: list[PlainCell | None] = []
        self.has_submitted = False
        self.failure: errors.HiddenChange | None = None  # of the cell that has just ended
        self.expected = False  # magics such as `%time` call the transformers too


class Gate:
    def __init__(self, shell: Any, runtime: Runtime, status_lines: StatusLines, patches: Patches) -> None:
        self._shell = shell
        self._runtime = runtime
        self._status_lines = status_lines
        self._running = _Running()
        self._submits_by_call = False  # some cell has spelt out the magic's call, perhaps in a function
        self._statements: weakref.WeakValueDictionary[int, ast.stmt] = weakref.WeakValueDictionary()
        visit_trees(shell, patches, self.visit)
        patches.listen(shell.events, "pre_execute", self._before)
        patches.listen(shell.events, "post_execute", self._after)
        patches.listen(shell.events, "post_run_cell", self._report)
        patches.set(builtins, _HANDLE, self)
        patches.on_undo(self._end_all)

    @property
    def cell(self) -> PlainCell | None:
        return self._running.cells[-1] if self._running.cells else None

    def _before(self) -> None:
        self._running.cells.append(None)
        self._running.expected, self._running.has_submitted = True, False

    def _after(self) -> None:
        running = self._running
        running.expected = False
        if running.cells:  # widget messages end without having begun
            self._end(running.cells.pop())

    def _end(self, cell: PlainCell | None) -> None:
        if cell:
            with stop_deferred():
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
        while self._running.cells:
            self._after()

    def visit(self, tree: ast.Module) -> ast.Module:
        running = self._running
        expected, running.expected = running.expected, False
        if not expected or current_task() or _only_submits(tree):
            return tree
        statements = tree.body
        self._submits_by_call = self._submits_by_call or "run_cell_magic" in self._typed()
        if names := self._admit(statements, self._submits_by_call):
            tree.body = [_through_gate(statement, names) for statement in statements]
        if self._submits_by_call:
            tree.body = self._statement_by_statement(statements, tree)
        return tree

    def _typed(self) -> str:
        return str(self._shell.history_manager.input_hist_raw[-1])

    def note_submitted(self) -> None:
        """The rest of a plain cell that submits a task comes after it."""
        self._running.has_submitted = True
        if self.cell:
            self.cell.settle_names()

    def _statement_by_statement(self, statements: list[ast.stmt], tree: ast.Module) -> list[ast.stmt]:
        body = tree.body[:1]
        vars(tree)["_as_written"] = statements  # which keeps them for as long as the cell runs
        for written, statement in zip(statements[1:], tree.body[1:], strict=True):
            self._statements[id(written)] = written
            call = ast.copy_location(ast.Expr(_calling("resume")(id(written))), written)
            body += (
                [statement] if _is_future_import(written) else [ast.fix_missing_locations(call), statement]
            )
        return body

    def resume(self, key: int) -> None:
        running = self._running
        if running.cells and running.has_submitted:
            self._end(running.cells.pop())
            running.cells.append(None)
            self._admit([self._statements[key]], as_written=True)

    def _admit(self, statements: list[ast.stmt], as_written: bool) -> set[str]:
        """Return the names that the statements must reach through the gate."""
        names: set[str] = set()
        try:
            if self._runtime.busy:
                cell, names = self._begin(statements, as_written)
                self._runtime.randomness.prepare(cell.libraries)
            else:
                self._runtime.edits.catch_up_idle()
            self._runtime.prepare_plain_cell()
            if self._runtime.randomness.redirection.in_use:
                with stop_deferred():
                    self._runtime.randomness.rest()
        except errors.TaskFailed as failure:
            raise TaskFailed(str(failure)) from None
        except errors.VariableLost as loss:
            raise VariableLost(f"This cell did not run: {loss}") from None
        except KeyboardInterrupt:
            raise Interrupted(
                "This cell was stopped while it waited, and did not run. The tasks go on."
            ) from None
        except Exception as error:
            raise Interrupted(
                f"This cell did not run, because gpucells could not order it ({errors.describe(error)}). "
                "That is a bug in gpucells. Once the tasks have ended, run the cell again."
            ) from None
        return names

    def _begin(self, statements: list[ast.stmt], as_written: bool) -> tuple[PlainCell, set[str]]:
        """Again if a module had to be reloaded, since the new code may conflict with other tasks."""
        edits = self._runtime.edits
        while True:
            reloads = edits.reloads
            cell = self._running.cells[-1] = PlainCell(self._runtime.shared, statements, as_written)
            names = cell.begin()
            if not (due := edits.due(cell.cell)) and edits.reloads == reloads:
                return cell, names
            with stop_deferred():
                self._running.cells[-1] = None
                cell.end()
            edits.catch_up_plain(due)

    def wait_for(self, statements: list[ast.stmt]) -> None:
        """For code that a magic is about to evaluate itself."""
        if statements and self._runtime.busy:
            cell = PlainCell(self._runtime.shared, statements)
            try:
                cell.begin()
            finally:
                cell.end()

    def fetch(self, name: str) -> Any:
        assert self.cell is not None
        return self.cell.fetch(name)

    def forget(self, name: str) -> None:
        assert self.cell is not None
        self.cell.forget(name)


def _only_submits(tree: ast.Module) -> bool:
    match tree.body:
        case [ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [ast.Constant("gputask"), *_]))]:
            return True
    return False


def _is_future_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def _calling(method: str) -> Callable[[str | int], ast.expr]:
    function = ast.Attribute(ast.Name(_HANDLE, ast.Load()), method, ast.Load())
    return lambda argument: ast.Call(function, [ast.Constant(argument)], [])


def _through_gate(statement: ast.stmt, names: set[str]) -> ast.stmt:
    statement = rewrite.redirect_loads(statement, _calling("fetch"), names)
    return rewrite.announce_deletions(statement, _calling("forget"), names)
