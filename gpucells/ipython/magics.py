"""The magics, and the settings under `%config GPUCells`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.utils.text import DollarFormatter
from traitlets import Bool, Enum, Int, List, TraitError, Unicode, observe, validate

from gpucells.analysis.magics import expansions
from gpucells.ipython import options, source, specs
from gpucells.ipython.client import Request
from gpucells.ipython.interrupts import stop_cancels
from gpucells.ipython.output import TaskOutput
from gpucells.ipython.session import Session
from gpucells.libraries.catalog import catalog
from gpucells.libraries.descriptions import Description, read
from gpucells.model.context import current_task
from gpucells.model.errors import BadRequest, describe
from gpucells.runtime.task import Task
from gpucells.views import text
from gpucells.views.report import report

if TYPE_CHECKING:
    from gpucells.ipython.dashboard import Dashboards

_MAP_OPTION = re.compile(r"""((?<!\S)--map[=\s]\s*(?:"[^"]*"|'[^']*'|[^\s"'])+)""")
_parse_task = functools.lru_cache(maxsize=256)(options.TASK.parse)


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        raise UsageError(str(error)) from None


@magics_class
class GPUCells(Magics):
    blocking = Bool(
        None,
        allow_none=True,
        help="Whether %%gputask waits for its task. By default it does only under clients that drop late "
        "output, such as nbval, nbclient and papermill.",
    ).tag(config=True)

    rng = Enum(
        ["split", "exact"],
        "split",
        help="How unseeded draws after a task go on: 'split' from a seed derived from it, without waiting; "
        "'exact' from its final state, as top to bottom, which waits for it to end.",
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

    @observe("assume_safe")
    def _on_assume_safe(self, change: Any) -> None:
        catalog.configure(change.new, self._described)

    @observe("max_parallel")
    def _on_max_parallel(self, change: Any) -> None:
        self._runtime.limit(change.new)

    @no_var_expand
    @cell_magic
    def gputask(self, line: str, cell: str) -> None:
        """Run this cell in the background, on its own CUDA stream.

        It runs beside every cell that it does not depend on, and shares the notebook's objects in
        place. Dependencies are inferred, and later cells wait by themselves for what they need.
        """
        session, request = self._session, Request.current(self._session.shell)
        with _as_usage_error():
            if current_task():
                raise BadRequest("A task cannot submit another. Give each its own cell.")
            given = _parse_task(self._expand(line))
            count = session.shell.displayhook.prompt_count
            program = source.parse(session.shell, self._runtime.shared.notebook.sources, line, cell, count)
            known_by = request.cell_id or hashlib.sha256(cell.encode()).hexdigest()
            spec = specs.build(given, count, known_by, self.rng == "exact", self.require_gpu)
            if spec.fans_out or spec.cache:
                session.hold_terminal_output()
            blocking = given.wait or not session.routes_output
            blocking |= not request.keeps_late_output if self.blocking is None else self.blocking
            output = TaskOutput(session.shell, request, count, program.filename)
            if session.gate.cell:
                session.gate.cell.settle_names()

            def announce(task: Task) -> None:
                if blocking or task.foreground:
                    output.start_blocking()
                if request.shows_status:
                    session.board.add(task, output)

            with stop_cancels(self._runtime) as aim:
                task = self._runtime.submit(spec, program, output, announce)
                aim(task)
                error = self._block(task, output) if blocking or task.foreground else None
        if error is not None:
            try:
                raise error
            finally:
                del error  # or this frame, which is on its traceback, would make a cycle

    def _expand(self, line: str) -> str:
        """As other magics do, but a name that is missing is an error and not left as it is."""
        parts = _MAP_OPTION.split(line)
        parts[::2] = map(self._expand_part, parts[::2])  # braces in the EXPR of --map are Python's
        return "".join(parts)

    def _expand_part(self, part: str) -> str:
        if "$" not in part and "{" not in part:
            return part
        self._session.gate.wait_for(expansions(part))
        try:
            return str(DollarFormatter().vformat(part, [], dict(self._session.shell.user_ns)))
        except Exception as error:
            raise BadRequest(f"%%gputask: cannot expand '{part.strip()}': {describe(error)}") from None

    def _block(self, task: Task, output: TaskOutput) -> BaseException | None:
        try:
            if task.foreground:
                self._runtime.run_here(task)
            task.finished.wait()
        finally:
            self._session.board.clear_finished()
            error = output.stop_blocking()
        if task.failure:
            self._runtime.mark_seen(task.failure)
        return error

    @line_magic
    def gputasks(self, line: str) -> None:
        """Show a table of the tasks."""
        with _as_usage_error():
            options.TASKS.parse(line)
        print(text.task_table(self._runtime.snapshots()))

    @line_magic
    def gpudash(self, line: str) -> None:
        """%gpudash [--text | --close]: show GPU memory, tasks, their timeline and dependencies, live.

        --text prints them once, as a terminal always does. --close closes every dashboard.
        """
        request = Request.current(self._session.shell)
        with _as_usage_error():
            given = options.DASH.parse(line)
            prints = given.text or not request.message
            if current_task() and not prints:
                raise BadRequest(
                    "%gpudash: a task cannot open or close a dashboard. Use a plain cell, or --text."
                )
        if given.close:
            if self._dashboards:
                self._dashboards.close()
        elif prints:
            print(report(self._runtime.overview()))
        else:
            from gpucells.ipython.dashboard import Dashboards

            self._dashboards = self._dashboards or Dashboards(self._session)
            self._dashboards.show(request)

    @line_magic
    def gpuwhy(self, line: str) -> None:
        """%gpuwhy [NAME]: say what a task waited for and what would lift each wait. Default: the newest."""
        runtime = self._runtime
        with _as_usage_error():
            tasks = [runtime.snapshot(runtime.find(name)) for name in options.WHY.parse(line).names]
        tasks = tasks or list(runtime.snapshots()[-1:])
        print("\n\n".join(task.why for task in tasks) or text.task_table(()))

    @line_magic
    def gpuwait(self, line: str) -> None:
        """%gpuwait [NAME...]: wait for these tasks, or all, and raise any failure that is still unseen."""
        with _as_usage_error():
            self._session.wait(options.WAIT.parse(line).names)

    @line_magic
    def gpucancel(self, line: str) -> None:
        """%gpucancel NAME...|--all: stop tasks at their next Python instruction. It does not wait."""
        runtime = self._runtime
        with _as_usage_error():
            given = options.CANCEL.parse(line)
            if given.all == bool(given.names):
                raise BadRequest("%gpucancel: give either the names of tasks or --all.")
            runtime.cancel(
                runtime.unfinished() if given.all else [runtime.find(name) for name in given.names]
            )


GPUCells.gputask.__doc__ = (
    textwrap.dedent(" " * 8 + (GPUCells.gputask.__doc__ or "")) + "\n" + options.TASK.format_help()
)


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
