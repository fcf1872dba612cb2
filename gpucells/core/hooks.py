"""How features attach to the core, which imports none of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack

from gpucells.core.cells import Cell, Obstacle
from gpucells.core.task import Task
from gpucells.model.claims import Claims
from gpucells.model.errors import BadRequest
from gpucells.model.spec import TaskSpec

Proceed = Callable[[], None]


class Feature:
    """The hooks, in the order of a task's life. One that runs under the lock must be quick and not wait."""

    def traced(self, cell: Cell, claims: Claims) -> None:
        """It may add to the claims."""

    def check(self, spec: TaskSpec, cell: Cell, in_foreground: bool) -> str | None:
        """At submit. Raise BadRequest to refuse the task, or return why it must run in the foreground."""
        return None

    def queued(self, task: Task) -> None:
        """Under the lock, in the order of cells. Also for each item of a map."""

    def may_wait(self, task: Task) -> bool:
        """Under the lock: whether this feature could make it wait for an earlier task."""
        return False

    def blockers(self, task: Task) -> Iterable[tuple[int, Obstacle]]:
        """Under the lock: the earlier tasks that it foresees a wait for, each with the line."""
        return ()

    def short_of_memory(self) -> None:
        """Under the lock, again and again while some task has yet to get the memory that it reserves."""

    def start(self, task: Task, cleanup: ExitStack) -> None:
        """On its thread, before it has a device. `cleanup` is closed before its variables are published."""

    def run(self, task: Task, proceed: Proceed) -> None:
        """Around all of its attempts, or in their place."""
        proceed()

    def attempt(self, task: Task, proceed: Proceed) -> None:
        """Around one attempt in the kernel, or in its place."""
        proceed()

    def before_use(self, task: Task, claims: Claims) -> None:
        """It has waited for these, and its code or a feature is about to touch them. It may wait."""

    def before_statement(self, task: Task | None, steps: Sequence[Claims]) -> None:
        """In the kernel, once nothing is in its way. The last claims are its own. None is a plain cell."""

    def plain_cell(self, cleanup: ExitStack) -> None:
        """One is about to run beside tasks."""

    def idle(self) -> None:
        """This thread is about to sleep, while others may need the cores."""


def nest(hooks: Sequence[Callable[[Task, Proceed], None]], task: Task, innermost: Proceed) -> None:
    """Call the hooks one inside the other, the first outermost."""
    for hook in reversed(hooks):
        innermost = functools.partial(hook, task, innermost)
    innermost()


class Backend:
    """What the core must know about other processes. A feature's `attempt` hook runs the tasks there."""

    @property
    def holds_results(self) -> bool:
        return False

    def devices(self, spec: TaskSpec) -> list[str]:
        """For a backend that has devices of its own."""
        raise BadRequest(f"There is no backend '{spec.backend}'.")

    def drop_copies(self, claims: Claims) -> None:
        """Of what these claims change."""

    def bytes_on(self, device: str) -> int:
        """All that it keeps there between tasks."""
        return 0

    def workers_on(self, device: str) -> int:
        return 0

    def copies_on(self, device: str) -> int:
        """The part of that which is also somewhere else."""
        return 0
