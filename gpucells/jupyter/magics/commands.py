"""The magics, and the settings under `%config GPUCells`."""

from __future__ import annotations

import argparse
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.utils.text import DollarFormatter
from traitlets import Bool, Enum, Int, List, TraitError, Unicode, observe, validate

from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.libraries.descriptions import Description, read
from gpucells.analysis.magics import expansions
from gpucells.core import lifecycle
from gpucells.core.task import Task
from gpucells.jupyter.client import Request
from gpucells.jupyter.deferred_frees import wait_awake
from gpucells.jupyter.interrupts import stop_cancels
from gpucells.jupyter.magics import options, source, specs, words
from gpucells.jupyter.magics.parser import HelpWanted, Parser
from gpucells.jupyter.output.task_output import TaskOutput
from gpucells.jupyter.session import Session
from gpucells.model.context import current_task
from gpucells.model.errors import BadRequest, describe
from gpucells.model.spec import PROCESS, THREAD
from gpucells.status import text
from gpucells.workers.kernel_side.feature import InWorkers

if TYPE_CHECKING:
    from gpucells.jupyter.dashboard.widgets import Dashboards

_parse = functools.lru_cache(maxsize=256)(Parser.parse)


def _expanded(line: str, variables: Callable[[str], dict[str, Any]], magic: str) -> str:
    """As other magics do, but not in a comment or in --map, and a name that is missing is an error."""
    parts = words.parts(words.tidy(line))
    for at in range(0, len(parts), 2):
        if "$" in (part := parts[at]) or "{" in part:
            known = variables(part)
            try:
                parts[at] = DollarFormatter().vformat(part, [], known)
            except Exception as error:
                raise BadRequest(f"{magic}: cannot expand '{part.strip()}': {describe(error)}") from None
    return "".join(parts)


def _kept_results(shell: Any) -> list[object]:
    """Cells' results, once for each reference that IPython has outside the notebook's variables."""
    latest = getattr(shell.last_execution_result, "result", None)
    recent = [getattr(shell.displayhook, "_" * age) for age in (1, 2, 3)]
    hidden = [value for name, value in shell.user_ns_hidden.copy().items() if name.startswith("_")]
    return [latest, *recent, *hidden]


def _line_magic(method: Callable[[GPUCells, argparse.Namespace], None]) -> Any:
    """The method gets its parsed options."""
    parser = options.BY_MAGIC[method.__name__]

    def magic(self: GPUCells, line: str, local_ns: dict[str, Any] | None = None) -> None:
        try:
            line = _expanded(line, lambda _: self._session.shell.user_ns | (local_ns or {}), parser.prog)
            method(self, _parse(parser, line))
        except HelpWanted as wanted:
            print(wanted, end="")
        except BadRequest as error:
            raise UsageError(str(error)) from None

    magic.__name__, magic.__doc__ = method.__name__, parser.format_help()
    return no_var_expand(needs_local_scope(line_magic(magic)))


@magics_class
class GPUCells(Magics):
    blocking = Bool(
        None,
        allow_none=True,
        help="Whether %%gputask waits for its task. By default it does only under clients that drop late "
        "output, such as nbval, nbclient and papermill.",
    ).tag(config=True)

    backend = Enum(
        [THREAD, PROCESS],
        THREAD,
        help="Where a task runs if it has no --backend, and no option that needs a thread.",
    ).tag(config=True)

    rng = Enum(
        ["split", "exact"],
        "exact",
        help="How draws go on after a task that may draw: 'exact' from its final state, as top to bottom, "
        "which waits for it to end; 'split' from a seed derived from it, without waiting.",
    ).tag(config=True)

    max_parallel = Int(
        None,
        allow_none=True,
        min=1,
        help="How many tasks may run at once. By default only their shares limit that.",
    ).tag(config=True)

    require_gpu = Bool(
        False, help="Whether a task is an error where there is no GPU, instead of using the CPU."
    ).tag(config=True)

    spill = Bool(
        False,
        help="Whether idle variables' GPU tensors move to the host when a task's --mem needs the room. They "
        "come back before a cell uses them.",
    ).tag(config=True)

    assume_safe = List(
        Unicode(),
        help="Modules and packages whose calls only read their arguments, draw no random numbers, touch no "
        "file that matters, and may run in several cells at once.",
    ).tag(config=True)

    descriptions = List(Unicode(), help="TOML files that say what is safe in more packages.").tag(config=True)

    def __init__(self, session: Session) -> None:
        self._session = session
        self._runtime = session.runtime
        self._dashboards: Dashboards | None = None
        self._described: list[Description] = []
        catalog.configure()
        catalog.caught.clear()
        super().__init__(session.shell)

    @validate("descriptions")
    def _read_descriptions(self, proposal: Any) -> Any:
        try:
            self._described = [read(Path(file).expanduser()) for file in proposal.value]
        except BadRequest as error:
            raise TraitError(str(error)) from None
        catalog.configure(self.assume_safe, self._described)
        return proposal.value

    @validate("backend")
    def _check_backend(self, proposal: Any) -> Any:
        if proposal.value == PROCESS and sys.platform == "win32":
            raise TraitError("Worker processes need Linux or macOS, or WSL.")
        return proposal.value

    @observe("assume_safe")
    def _on_assume_safe(self, change: Any) -> None:
        catalog.configure(change.new, self._described)

    @observe("rng")
    def _on_rng(self, change: Any) -> None:
        self._runtime.randomness.set_exact(change.new == "exact")

    @observe("spill")
    def _on_spill(self, change: Any) -> None:
        self._runtime.spill.evictor.results = functools.partial(_kept_results, self._session.shell)
        self._runtime.spill.switch(change.new)

    @observe("max_parallel")
    def _on_max_parallel(self, change: Any) -> None:
        self._runtime.limit(change.new)
        for feature in self._runtime.core.features:
            if isinstance(feature, InWorkers):
                feature.most_parallel = change.new

    @no_var_expand
    @cell_magic
    def gputask(self, line: str, cell: str) -> None:
        try:
            given = _parse(options.TASK, _expanded(line, self._final_variables, options.TASK.prog))
            error = self._submit(given, line, cell)
        except HelpWanted as wanted:
            print(wanted, end="" if source.is_empty(cell) else "\nThe cell did not run.\n")
            return
        except BadRequest as refusal:
            raise UsageError(str(refusal)) from None
        if error is not None:
            try:
                raise error
            finally:
                del error  # or this frame, which is on its traceback, would make a cycle

    def _final_variables(self, part: str) -> dict[str, Any]:
        """Once no task is still making those that this part of the line names."""
        if not current_task():
            self._session.gate.wait_for(expansions(part))
        return dict(self._session.shell.user_ns)

    def _submit(self, given: argparse.Namespace, line: str, cell: str) -> BaseException | None:
        if current_task():
            raise BadRequest("A task cannot submit another. Give each its own cell.")
        session, request = self._session, Request.current(self._session.shell)
        count = session.shell.displayhook.prompt_count
        program = source.parse(session.shell, self._runtime.core.notebook.sources, line, cell, count)
        known_by = request.cell_id or hashlib.sha256(cell.encode()).hexdigest()
        if self.backend == PROCESS and not given.backend and not given.sms:
            given = argparse.Namespace(**vars(given) | {"backend": PROCESS})  # the parsed line is cached
        spec = specs.build(given, count, known_by, self.rng == "exact", self.require_gpu)
        spec = specs.with_line(spec, line)
        if source.is_empty(cell):
            spec = specs.without_work(spec)
        if spec.fans_out or spec.cache:
            session.hold_terminal_output()
        blocking = given.wait or not session.routes_output
        blocking |= not request.keeps_late_output if self.blocking is None else self.blocking
        output = TaskOutput(session.shell, request, count, program.filename)
        session.gate.note_submitted()

        def announce(task: Task) -> None:
            if blocking or task.foreground:
                output.start_blocking()
            if request.shows_status:
                session.status_lines.add(task, output)

        with stop_cancels(self._runtime) as aim:
            task = lifecycle.submit(self._runtime.core, spec, program, output, request.cell_id, announce)
            aim(task)
            if blocking or task.foreground:
                return self._block(task, output)
        session.gate.resume_after(task)  # only if a plain cell called this magic, and goes on
        return None

    def _block(self, task: Task, output: TaskOutput) -> BaseException | None:
        try:
            if task.foreground:
                lifecycle.run_here(self._runtime.core, task)
            else:
                with self._runtime.core.autocast.paused():
                    while not wait_awake(task.finished, 1):
                        pass
        finally:
            self._session.status_lines.clear_finished()
            error = output.stop_blocking()
        if task.failure:
            self._runtime.mark_seen(task.failure)
        return error

    @_line_magic
    def gputasks(self, given: argparse.Namespace) -> None:
        print(text.task_table(self._runtime.snapshots(), narrow=True))

    @_line_magic
    def gpudash(self, given: argparse.Namespace) -> None:
        request = Request.current(self._session.shell)
        prints = given.text or not request.message
        if current_task() and not prints:
            raise BadRequest(
                "%gpudash: a task cannot open or close a dashboard. Use a plain cell, or --text."
            )
        if given.close:
            if self._dashboards:
                self._dashboards.close()
        elif prints:
            from gpucells.status.report import report

            print(report(self._runtime.overview()))
        else:
            from gpucells.jupyter.dashboard.widgets import Dashboards

            self._dashboards = self._dashboards or Dashboards(self._session)
            self._dashboards.show(request)

    @_line_magic
    def gpuwhy(self, given: argparse.Namespace) -> None:
        runtime = self._runtime
        tasks = [runtime.snapshot(runtime.find(name)) for name in given.names]
        tasks = tasks or list(runtime.snapshots()[-1:])
        print("\n\n".join(task.why for task in tasks) or text.task_table(()))

    @_line_magic
    def gpuwait(self, given: argparse.Namespace) -> None:
        self._session.wait(given.names)

    @_line_magic
    def gpucancel(self, given: argparse.Namespace) -> None:
        runtime = self._runtime
        if given.all == bool(given.names):
            raise BadRequest("%gpucancel: give either the names of tasks or --all.")
        runtime.cancel(runtime.unfinished() if given.all else [runtime.find(name) for name in given.names])


GPUCells.gputask.__doc__ = options.TASK.format_help()


def register(session: Session) -> None:
    shell: Any = session.shell
    magics = GPUCells(session)
    shell.register_magics(magics)

    def unregister() -> None:
        for kind, table in magics.magics.items():
            for name in table:
                shell.magics_manager.magics[kind].pop(name, None)
        shell.magics_manager.registry.pop("GPUCells", None)
        shell.configurables.remove(magics)

    session.patches.on_undo(unregister)
