"""Everything that `%load_ext gpucells` sets up, and `%unload_ext` takes down."""

from __future__ import annotations

import ast
import atexit
import functools
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from gpucells.autoreload.reloader import order_reloads
from gpucells.isolation.timers import keep_collecting
from gpucells.jupyter import compat, prompts, shell_commands
from gpucells.jupyter.dashboard.sampler import Sampler
from gpucells.jupyter.debugging import Debugging
from gpucells.jupyter.deferred_frees import DeferredFrees
from gpucells.jupyter.features import FullRuntime
from gpucells.jupyter.gate import Gate
from gpucells.jupyter.interrupts import cancel_on_second_stop
from gpucells.jupyter.magics.completion import complete_magics
from gpucells.jupyter.output import routing
from gpucells.jupyter.output.rich_displays import separate_live_displays
from gpucells.jupyter.output.tqdm_bars import TqdmBars
from gpucells.jupyter.status_lines import StatusLines, wait_with_notice
from gpucells.jupyter.trees import visit_trees
from gpucells.model.context import current_task
from gpucells.model.errors import BadRequest
from gpucells.model.free_threading import FREE_THREADED
from gpucells.patching import table
from gpucells.patching.patches import Patches

_GRACE_AT_EXIT = 2.0  # seconds for cancelled tasks to run their `finally` blocks


class _FirstTree(threading.local):
    """Keeps the statements of the cell that this thread runs. Later trees are those of magics in it."""

    first: list[ast.stmt] | None = None

    def visit(self, tree: ast.Module) -> ast.Module:
        if self.first is None and not current_task():
            self.first = list(tree.body)
        return tree


class Session:
    def __init__(self, shell: Any) -> None:
        if shell.user_ns is not shell.user_global_ns:
            raise BadRequest("gpucells cannot run in an embedded shell, whose variables are not globals.")
        self.shell = shell
        self.patches = patches = Patches()
        self.runtime = FullRuntime(shell.user_ns, shell.transform_cell, patches)
        if table.CELL_NUMBERS.holds(shell=shell):
            self.runtime.core.notebook.count_of = shell.compile._filename_map.get
        self.runtime.core.notice = functools.partial(wait_with_notice, shell)
        self.status_lines = StatusLines(shell, self.runtime)
        self.sampler = Sampler(self.runtime, self.status_lines)
        patches.on_undo(self.sampler.close)
        compat.date_messages_quietly(patches)
        self._watch_cells()
        self._keep_builtins()
        self.gate = Gate(shell, self.runtime, self.status_lines, patches)
        self.routes_output = routing.route_output(shell, patches)
        self._holds_prints = False
        has_cells = hasattr(shell, "kernel")  # in a terminal, all bars share one screen
        self.runtime.core.features.append(TqdmBars(patches, has_cells))
        if has_cells:
            separate_live_displays(patches)
        if has_cells and FREE_THREADED:
            self.runtime.core.features.append(DeferredFrees(shell.kernel, lambda: self.runtime.tasks_run))
        shell_commands.make_cancellable(shell, patches)
        keep_collecting(patches, lambda: self.runtime.tasks_run)
        prompts.refuse_prompts(shell, patches)
        Debugging(shell, self.runtime, patches)
        cancel_on_second_stop(shell, self.runtime, self.status_lines, patches)
        order_reloads(shell, self.runtime.core, self.runtime.edits)
        complete_magics(shell, self.runtime, patches)
        self._forget_failures_on_reset()
        atexit.register(self._stop_at_exit)
        patches.on_undo(lambda: atexit.unregister(self._stop_at_exit))

    def wait(self, names: Iterable[str], timeout: float | None = None) -> None:
        try:
            self.runtime.shielded(lambda: self.runtime.wait(names, timeout))
        finally:
            self.status_lines.clear_finished()

    def hold_terminal_output(self) -> None:
        if not hasattr(self.shell, "kernel") and not self._holds_prints:
            self._holds_prints = True
            routing.route_prints(self.patches)

    def _watch_cells(self) -> None:
        shell = self.shell
        self._trees = trees = _FirstTree()
        visit_trees(shell, self.patches, trees.visit)
        self.patches.listen(shell.events, "pre_execute", lambda: setattr(trees, "first", None))
        self.patches.listen(shell.events, "post_run_cell", self._after_cell)

    def _keep_builtins(self) -> None:
        """`get_ipython` is one only while a cell runs. Libraries such as rich tell a notebook by it."""
        trap = self.shell.builtin_trap
        trap.__enter__()
        self.patches.on_undo(lambda: trap.__exit__(None, None, None))

    def _after_cell(self, result: Any) -> None:
        statements, self._trees.first = self._trees.first or [], None
        self.runtime.note_cell(statements if result is not None and result.error_before_exec is None else [])
        self.sampler.wake()

    def _forget_failures_on_reset(self) -> None:
        reset = self.shell.reset

        @functools.wraps(reset)
        def reset_and_forget(*args: Any, **kwargs: Any) -> None:
            reset(*args, **kwargs)
            self.runtime.forget_failures()

        self.patches.set(self.shell, "reset", reset_and_forget)

    def close(self) -> None:
        if current_task():
            raise BadRequest("A task cannot unload or reload gpucells. Do that in a plain cell.")
        for task in self.runtime.unfinished():
            wait_with_notice(self.shell, task.finished, "the tasks to end, before gpucells is unloaded")
        self.status_lines.clear_finished()
        self.patches.undo()

    def _stop_at_exit(self) -> None:
        tasks = self.runtime.unfinished()
        if tasks and not hasattr(self.shell, "kernel"):
            print(f"Cancelling {', '.join(task.spec.name for task in tasks)}.", file=sys.stderr)
        self.runtime.cancel(tasks)
        deadline = time.monotonic() + _GRACE_AT_EXIT
        for task in tasks:
            task.finished.wait(max(0, deadline - time.monotonic()))
        if not hasattr(self.shell, "kernel"):  # programs outlive a terminal's IPython, but not a kernel
            self.runtime.core.children.disown()
