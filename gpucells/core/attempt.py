"""One attempt at a task's body, in the kernel: wait and run, statement by statement."""

from __future__ import annotations

import contextlib
import time

from gpucells.core import gpu
from gpucells.core.inputs import Inputs
from gpucells.core.state import Shared
from gpucells.core.task import Task
from gpucells.core.waits import Waits
from gpucells.execute.runner import Runner
from gpucells.model.errors import CannotPlace, Interruption
from gpucells.rng.feature import Randomness
from gpucells.tensors import buffers


class Timed:
    """What `%%time` prints. Not a generator, through which an error that refuses assignment cannot pass."""

    def __init__(self, shared: Shared, wanted: bool) -> None:
        self._cuda = shared.cuda
        self._wanted = wanted

    def __enter__(self) -> None:
        self._began = time.thread_time(), time.perf_counter()

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._wanted and failure is None:
            if fence := self._cuda.fence():
                self._cuda.wait_for(fence)
            processor, wall = time.thread_time() - self._began[0], time.perf_counter() - self._began[1]
            print(f"CPU times: total: {processor:.3g} s\nWall time: {wall:.3g} s")


class Attempt:
    def __init__(self, shared: Shared, randomness: Randomness, task: Task, waits: Waits) -> None:
        assert task.body is not None
        self._shared = shared
        self._randomness = randomness
        self._task = task
        self._body = task.body
        self._waits = waits

    def run(self, inputs: Inputs | None) -> None:
        body, program = self._body, self._body.program
        runner = Runner(program, body.compiler, self._shared.dependencies.namespace, body.namespace)
        leave = self._shared.turn_taking.join(self._task.usage, body.interrupter, lambda: body.ending)
        try:
            if inputs:
                self._fetch(len(program.statements))
            replicas = (
                [(name, copy, buffers.version(copy)) for name, copy in inputs.bring()] if inputs else []
            )
            self._clear_way(0)
            body.clock.start()
            with Timed(self._shared, program.timed):
                value = self._run_statements(runner)
            self._show(value)
        finally:
            leave()
            runner.close()
            with contextlib.suppress(Interruption):
                body.interrupter.exposed(self._shared.figures.show)
            body.clock.stop()
        for name, copy, version in replicas:
            if buffers.version(copy) != version:
                raise CannotPlace(
                    f"This task changed `{name}` in a way that could not be seen, and had only a copy of it "
                    f"on {self._task.device}. Add `--writes {name}`, or `--copy {name}` if the change is not "
                    "to last. For a model with batch norm, call `.eval()` first."
                )

    def _run_statements(self, runner: Runner) -> object:
        value = None
        for index in range(len(self._body.program.statements)):
            if index:
                self._show(value)
                self._clear_way(index)
            value = runner.run(index, self._body.interrupter, self._waits.waited_for)
            self._check_limit()
        return value

    def _clear_way(self, index: int) -> None:
        self._waits.before_statement(index)
        self._fetch(index)
        if (needs := self._task.cell.needs) and not self._task.foreground:
            self._randomness.prepare(needs.steps[index].libraries)

    def _fetch(self, index: int) -> None:
        """What the statements up to this one need from workers."""
        task, directory = self._task, self._shared.remote.directory
        if directory and (needs := task.cell.needs):
            for step in needs.steps[: index + 1]:
                directory.prepare(step, task.add_transfer)

    def _check_limit(self) -> None:
        if self._task.spec.resources.memory_limit and self._body.meter:
            gpu.sample(self._shared, self._task)
            if error := gpu.over_limit(self._shared, self._task):
                raise error

    def _show(self, value: object) -> None:
        if value is not None:
            self._body.interrupter.exposed(lambda: self._body.context.output.show_result(value))
