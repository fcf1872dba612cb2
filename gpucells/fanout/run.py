"""`--map` and `--scatter`: the task runs its body as items, each an ordinary task in the scheduler."""

from __future__ import annotations

import dataclasses
import os
import reprlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from gpucells.analysis import fanout_programs
from gpucells.analysis.fanout_programs import ITEM, ITEMS, PRELUDE
from gpucells.analysis.interpreter.world import Trace
from gpucells.core import endings, items
from gpucells.core.inputs import to_be_copied
from gpucells.core.state import Core
from gpucells.core.task import Body, Task
from gpucells.core.usage import Stopwatch, Timed
from gpucells.core.waits import TaskWaiter
from gpucells.execute.compiler import Compiler
from gpucells.execute.namespace import ABSENT, store
from gpucells.execute.runner import Runner
from gpucells.fanout.outcomes import ItemFailures, Results
from gpucells.fanout.scatter import Scatter
from gpucells.model import forks, tracebacks
from gpucells.model.claims import Claims
from gpucells.model.context import CellOutput, TaskContext
from gpucells.model.errors import BadRequest, TaskTimeout
from gpucells.model.faults import survive
from gpucells.model.snapshots import State
from gpucells.model.spec import Mapping
from gpucells.rng.feature import Randomness
from gpucells.scheduler.messages import Demand

MOST_AT_ONCE = 512  # each has a thread
MOST_AHEAD = 4096  # items that have ended, and keep their output until the earlier ones have
_WAITS_KEPT = 3
_CLOCK_CHECK = 0.1  # seconds


@dataclass(eq=False, slots=True)
class _Item:
    index: int
    task: Task
    output: CellOutput
    label: str
    results: dict[str, Any] = field(default_factory=dict)
    ended: bool = False
    failed: bool = False


class FanoutRun:
    def __init__(self, core: Core, randomness: Randomness, task: Task) -> None:
        assert task.body is not None
        self._core = core
        self._randomness = randomness
        self._task = task
        self._body = task.body
        self._waits = TaskWaiter.of(task)
        self._program = fanout_programs.item(task.body.source, task.spec)
        self._compiler = Compiler(self._program)
        self._spec = task.spec
        self._from_host: frozenset[str] = frozenset()
        self._unclaimed: Trace | None = None  # stands for each item's trace if they cannot conflict
        self._unreleased: deque[_Item] = deque()
        self._ended: SimpleQueue[_Item | None] = SimpleQueue()
        self._absorbed = threading.Condition(forks.rlock())  # guards `_running`
        self._running = 0
        self._stopped_at: int | None = None  # the item that ended the map
        self._failures = ItemFailures()  # those that did not, under --keep-going
        self._results = Results(task.spec.collect)

    def run(self) -> None:
        task, body = self._task, self._body
        self._waits.await_claims(to_be_copied)
        scatter = Scatter(self._core, task) if task.spec.scatter else None
        self._prepare_items(scatter)
        self._waits.before_statement(PRELUDE - 1, first=0)
        with Timed(self._core.cuda, body.program.timed):
            self._core.helpers.run(self._gather)
            try:
                self._run_items(scatter.shards() if scatter else self._mapped())
                self._waits.before_statement(len(body.program.statements) - 1, first=0)
                for name, values in self._results.lists.items():
                    self._bind(name, scatter.join(name, values) if scatter else values)
            except BaseException:
                self._keep_finished()
                raise

    def _run_items(self, sources: Iterator[tuple[dict[str, Any], Demand]]) -> None:
        try:
            self._submit_all(sources)
        except BaseException as error:
            if self._failures:  # or the first of those would hide it
                endings.note_error(self._core, self._task, error)
            raise
        finally:
            with self._absorbed:
                self._absorbed.wait_for(lambda: not self._running)
            self._ended.put(None)
            self._core.revise_ending(self._task, self._failures.ending)

    def _keep_finished(self) -> None:
        """With nothing finished, the names keep their values, which may be an earlier run's results."""
        body, (_, total) = self._body, self._task.progress or (0, None)
        assert body.namespace is not None
        for name, values in self._results.padded(total).items() if self._results.has_any else ():
            # A private name waits, when it is committed, for earlier tasks that need the old value.
            store(
                self._core.namespace if name in body.published else body.namespace,
                name,
                values,
            )

    def _prepare_items(self, scatter: Scatter | None) -> None:
        task, cell = self._task, self._task.cell
        name, variables = (task.spec.map.target, task.spec.map.variables) if task.spec.map else ("", ())
        copy = tuple(dict.fromkeys(ITEM if each in variables else each for each in task.spec.copy))
        hints = dataclasses.replace(cell.hints, copied=copy)
        self._spec = dataclasses.replace(
            task.spec, map=None, scatter=(), copy=copy, hints=hints, item_name=name, cache=False
        )
        if scatter:
            self._from_host = scatter.from_host
            self._spec = dataclasses.replace(self._spec, resources=scatter.resources)
        claims = self._core.atomically(lambda: cell.claims, traced=cell)
        files = claims.files_written or claims.files_assumed
        conflicting = claims.changes or files or claims.states or claims.pyplot or cell.shared
        in_turn = claims.exclusive and task.default_gpu is not None
        if (
            not (conflicting or in_turn)
            and not task.spec.copy
            and (task.default_gpu is None or not task.spec.is_placed)
        ):
            self._waits.await_claims(lambda everything: everything)
            assert cell.needs is not None
            total = Claims(libraries=claims.libraries)
            steps = [total] * len(self._program.statements)
            self._unclaimed = Trace(steps, total, {}, {}, cell.needs.doubtful - {*variables}, set())

    def _mapped(self) -> Iterator[tuple[dict[str, Any], Demand]]:
        body, namespace = self._body, self._body.namespace
        assert namespace is not None and self._task.cell.needs is not None
        self._randomness.before_statement(self._task, self._task.cell.needs.steps[:1])
        runner = Runner(body.program, body.compiler, self._core.namespace, namespace)
        try:
            self._on_the_clock(lambda: runner.run(0, body.interrupter))
        finally:
            runner.close()
        source = namespace.pop(ITEMS)
        self._task.progress = 0, self._ask(lambda: _length(source))
        remaining = self._ask(lambda: _iterate(source))
        while (item := self._ask(lambda: next(remaining, ABSENT))) is not ABSENT:
            yield {ITEM: item}, self._task.demand

    def _ask(self, source: Callable[[], Any]) -> Any:
        return self._on_the_clock(lambda: self._body.interrupter.exposed(source))

    def _on_the_clock(self, work: Callable[[], Any]) -> Any:
        """`--timeout` applies to making each item, as it does to running it."""
        clock = self._body.clock = Stopwatch()
        clock.start()
        try:
            return work()
        finally:
            clock.stop()

    def _width(self) -> int:
        """No more than fit, so that other cells get their turn between items."""
        demand, mapping = self._task.demand, self._task.spec.map
        fitting = len(demand.slots) * (1 // demand.share) if demand.share else max(8, os.cpu_count() or 1)
        return min((mapping and mapping.concurrency) or fitting, MOST_AT_ONCE)

    def _submit_all(self, sources: Iterator[tuple[dict[str, Any], Demand]]) -> None:
        width = self._width()
        for index, (values, demand) in enumerate(sources):
            self._submit(index, values, demand)
            with self._absorbed:
                while self._running and (self._running >= width or len(self._unreleased) >= MOST_AHEAD):
                    self._absorbed.wait()

    def _submit(self, index: int, values: dict[str, Any], demand: Demand) -> None:
        core, whole, program, parent = self._core, self._task, self._program, self._body.context
        cell = items.new_cell(core, whole, index, program, self._spec.hints, values)
        output = parent.output.part()
        context = TaskContext(
            cell.number, output, False, access_log=parent.access_log, on_open=parent.on_open
        )
        body = Body(
            self._body.source, program, self._compiler, context, self._body.thread_settings, core.cuda.fence()
        )
        body.from_host = self._from_host
        task = Task(self._spec, cell, body, demand, whole.default_gpu, foreground=False)
        item = _Item(
            index, task, output, f"item {index}" if whole.spec.map else f"the shard on {task.device}"
        )
        items.enqueue(core, whole, task, self._unclaimed, lambda: self._accept(item, body))

    def _accept(self, item: _Item, body: Body) -> None:
        body.on_exit.append(lambda: self._take_results(item))
        body.on_finish.append(lambda: self._on_finish(item))
        with self._absorbed:
            self._running += 1
        self._unreleased.append(item)
        if len(self._unreleased) == 1:
            survive("show an item's output", item.output.release)

    def _take_results(self, item: _Item) -> None:
        """Under the lock, before any later item can go on."""
        body, real = item.task.body, self._core.namespace
        assert body is not None
        self._body.published.update(body.published)
        if body.ending is None and body.namespace is not None:
            bound = body.namespace.written() | {name: real.get(name, ABSENT) for name in body.published}
            for name in self._results.lists:
                # `best = max(best, x)` may bind the very object that it read, which leaves no trace.
                item.results[name] = bound.get(name, body.namespace.get(name, ABSENT))
                if item.results[name] is ABSENT:
                    error = NameError(f"--collect names `{name}`, which {item.label} did not set", name=name)
                    endings.note_error(self._core, item.task, error)
        self._pass_on_failure(item)

    def _pass_on_failure(self, item: _Item) -> None:
        ending = item.task.body and item.task.body.ending
        if not ending or item.failed or self._body.ending:
            return
        item.failed = True
        if ending.state is State.FAILED:
            label = item.label
            if mapping := self._task.spec.map:
                label += f" ({_described(mapping, item.task.cell.inputs[ITEM].value)})"
            vars(ending.error).setdefault("__notes__", []).append(f"In {label}.")
            ending.failure.what += f" in {label}"
            if self._spec.keep_going:
                if self._failures.add(item.index, ending):
                    self._task.note(f"It {ending.failure.what}, and kept going.")
                return
        self._stopped_at = item.index
        self._core.end_with_item(self._task, item.task, ending)

    def _on_finish(self, item: _Item) -> None:
        try:
            self._pass_on_failure(item)  # a device error shows only now
            if item.failed and self._spec.keep_going and item.task.body and item.task.body.ending:
                # The other items need the memory that its frames hold.
                tracebacks.drop_variables(item.task.body.ending.error, self._program.filename)
        finally:
            self._ended.put(item)

    def _gather(self) -> None:
        """On a thread of its own, so that a slow source of items holds back neither output nor progress."""
        limit = self._task.spec.timeout
        while True:
            if limit:
                survive("time the source of a map", lambda: self._check_clock(limit))
            try:
                item = self._ended.get(timeout=_CLOCK_CHECK if limit else None)
            except Empty:
                continue
            if item is None:
                return
            try:
                self._absorb(item)
            except Exception as error:  # the map's thread is waiting for this one
                endings.note_error(self._core, self._task, error)
            del item
            with self._absorbed:
                self._running -= 1
                self._absorbed.notify()

    def _check_clock(self, limit: float) -> None:
        clock = self._body.clock
        if clock.running and clock.seconds > limit and not self._body.ending:
            error = TaskTimeout(f"--map gave no item within the --timeout of {limit:g} s, and was stopped.")
            self._core.stop(self._task, self._task.failing(error))

    def _absorb(self, item: _Item) -> None:
        whole, task = self._task, item.task
        item.ended = True
        self._results.put(item.index, item.results if task.state is State.DONE else None)
        done, total = whole.progress or (0, None)
        whole.progress = done + (task.state is State.DONE), total
        whole.attempts = max(whole.attempts, task.attempts)
        whole.usage.absorb(task.usage)
        for transfer in task.transfers:
            name = self._spec.item_name if transfer.name == ITEM else transfer.name
            whole.add_transfer(dataclasses.replace(transfer, name=name))
        for note in task.notes[: max(0, 10 - len(whole.notes))]:
            whole.note(note.replace(ITEM, self._spec.item_name))
        whole.usage.item_waits += bool(task.waits)
        if task.waits and whole.usage.item_waits <= _WAITS_KEPT:
            whole.item_waits += [(item.label, wait) for wait in task.waits[:_WAITS_KEPT]]
        self._release()

    def _release(self) -> None:
        """In item order. Of those after the one that ended the map, only the finished are shown."""
        waiting = self._unreleased
        while waiting:
            first = waiting[0]
            if self._stopped_at is None or first.index <= self._stopped_at or first.task.state is State.DONE:
                first.output.release()
            if not first.ended:
                return
            waiting.popleft()

    def _bind(self, name: str, value: Any) -> None:
        assert self._body.namespace is not None
        shared = name in self._body.namespace.shared
        store(self._core.namespace if shared else self._body.namespace, name, value)


def _iterate(source: Any) -> Iterator[Any]:
    if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
        raise BadRequest(
            f"--map needs something to loop over, such as range(n), and got {type(source).__name__}."
        )
    return iter(source)  # type: ignore[no-any-return]


def _length(source: object) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except (TypeError, OverflowError):  # a loader over a stream, or an endless range
        return None


def _described(mapping: Mapping, item: object) -> str:
    names = mapping.variables
    if mapping.target.isidentifier():
        return f"{mapping.target}={_brief(item)}"
    if mapping.target == ", ".join(names) and isinstance(item, tuple | list) and len(item) == len(names):
        return ", ".join(f"{name}={_brief(part)}" for name, part in zip(names, item, strict=True))
    return f"--map unpacks {_brief(item)} into `{mapping.target}`"


def _brief(value: object) -> str:
    """Only of plain values: showing a tensor would wait for its GPU."""
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    )
    is_plain = all(isinstance(part, int | float | str | None) for part in parts)
    return reprlib.repr(value) if is_plain else f"a {type(value).__name__}"
