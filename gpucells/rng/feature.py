"""Give each task its own random generators, and hand on what it leaves in them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpucells.core.cells import Cell, Obstacle
from gpucells.core.hooks import Feature, Proceed
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.isolation.threads import follow_tasks_into_threads
from gpucells.model.claims import Cause, Claims, Conflict
from gpucells.model.spec import TaskSpec
from gpucells.patching.patches import Patches, loaded
from gpucells.rng import reasons
from gpucells.rng.libraries.family import Family
from gpucells.rng.libraries.redirection import MODULES
from gpucells.rng.provider import SequenceProvider
from gpucells.rng.sequence import UNSEEDED, Fork, GeneratorUse, Origin, SequenceBroken, Source, resolve

_SHORTEN_EVERY = 32  # tasks. Not each, since an undecided one would have the whole chain walked in vain


class Randomness(Feature):
    def __init__(self, core: Core) -> None:
        self._core = core
        self._provider = SequenceProvider(core)
        self._lock = self._provider.lock
        self.redirection = redirection = self._provider.redirection
        self._assigned = itertools.count(1)
        self._rewinds: dict[int, list[Callable[[], object]]] = {}  # for retries in the foreground
        core.patches.on_undo(self.rest)
        core.own_cuda_state = redirection.own_cuda_state
        core.autocast.before_holding = self._provider.await_earlier_draws
        # A plain cell's thread too must take the lock when it draws, or it would disturb a task's draw.
        follow_tasks_into_threads(
            core.patches, lambda: redirection.on_this_thread if redirection.active else None
        )

    def set_exact(self, exact: bool) -> None:
        """Under "split", nothing waits any longer for the end of a task that is there already."""
        self._provider.exact = exact
        for task in () if exact else self._core.unfinished_tasks():
            for use in list(_uses(task).values()):
                with self._lock:
                    use.exact &= use.ended
                if use.seed is not None:
                    self._provider.note_seed(use, use.seed)
            self._core.nudge(task.number)

    # Hooks

    def check(self, spec: TaskSpec, cell: Cell, in_foreground: bool) -> str | None:
        if not in_foreground:
            self.redirection.begin()
        return self.redirection.unsupported

    def queued(self, task: Task) -> None:
        if task.foreground:
            return
        assert task.body is not None
        cell, body = task.cell, task.body
        if cell.parent:
            whole = list(_uses(self._core.live[cell.order]).items())
            uses = {name: GeneratorUse(name, cell, Fork(each, cell.index)) for name, each in whole}
        else:
            names = {*MODULES, *self.redirection.families}
            uses = {
                name: self._provider.append(name, functools.partial(_new_use, task, name)) for name in names
            }
        body.context.generators = uses
        body.context.thread_setups.append(lambda: self._provider.on_this_thread(uses))
        shortens = not cell.parent and not next(self._assigned) % _SHORTEN_EVERY
        body.on_exit.append(lambda: self._close(uses, shortens))

    def may_wait(self, task: Task) -> bool:
        with self._lock:
            uses = (each for each in list(_uses(task).values()) if each.start is None and each.may_draw)
            return any(resolve(each.before).awaited for each in uses)

    def blockers(self, task: Task) -> Iterator[tuple[int, Obstacle]]:
        cell = task.cell
        assert cell.needs is not None
        undecided = [use for use in list(_uses(task).values()) if use.start is None and use.may_draw]
        for use in undecided:
            for statement, step in zip(cell.statements, cell.needs.steps, strict=False):
                if use.library in step.seeds and not use.fans_out:
                    break
                if use.name.partition(".")[0] in step.draws:
                    with self._lock:
                        awaited = resolve(use.before).awaited
                    if awaited:
                        yield statement.lineno, Obstacle(awaited.cell, Conflict(Cause.RANDOM, use.library))
                    break

    def start(self, task: Task, cleanup: contextlib.ExitStack) -> None:
        """In the foreground, a task draws from the libraries' own generators."""
        if task.foreground:
            self.rest()
            if task.spec.seed is not None:
                self._seed_until(cleanup, task.spec.seed)
            if task.spec.retries:
                self._rewinds[task.number] = [_rewinding(family) for family in self.redirection.known()]
                cleanup.callback(self._rewinds.pop, task.number)

    def run(self, task: Task, proceed: Proceed) -> None:
        proceed()
        if task.cell.parent is None and task.body and not task.body.ending:
            with self._lock:
                self._check_sequence(task)

    def attempt(self, task: Task, proceed: Proceed) -> None:
        if task.attempts:
            for use in list(_uses(task).values()):
                use.generator = use.final = None
            for rewind in self._rewinds.get(task.number, ()):
                rewind()
        proceed()

    def before_statement(self, task: Task | None, steps: Sequence[Claims]) -> None:
        """A thread can opt in to the redirection only once torch is there, so import it a little early."""
        if task is None or not task.foreground:
            if "torch" in steps[-1].libraries and self.redirection.active and not loaded("torch"):
                importlib.import_module("torch")
            self.redirection.follow()

    # A task's end

    def _check_sequence(self, task: Task) -> None:
        """Raise if it or a later cell has had other numbers than top to bottom."""
        for name, use in list(_uses(task).items()):
            family = self.redirection.families.get(name)
            if use.overtaken_by and use.exact and _changed_the_sequence(use, family):
                raise SequenceBroken(reasons.overtaken(use.library, task.spec.name, use.overtaken_by))
            if family and use.may_draw and self._was_bypassed(use, family):
                del self._provider.left[name]
                raise SequenceBroken(reasons.generator_bypassed(use.library))

    def _was_bypassed(self, use: GeneratorUse, family: Family) -> bool:
        left = self._provider.left.get(family.name)
        if left is None or left.state is None or not (left.seeded or use.is_seeded or family.is_seeded()):
            return False
        return family.exact_digest(family.state(family.real)) != left.exact_digest(family)

    def _close(self, uses: dict[str, GeneratorUse], shortens: bool) -> None:
        with self._lock:
            for name, use in list(uses.items()):
                if use.exact and use.handed_on is None:
                    use.handed_on = use.outcome(self.redirection.families.get(name))
                use.ended, use.generator = True, None
                if use.handed_on:
                    use.before = UNSEEDED  # or the chain of uses would never be freed
                if shortens:  # nothing else frees the chain of a library that no task draws from
                    resolve(use)

    # The foreground

    def rest(self) -> None:
        """Called before code runs in the foreground. With no task left, the libraries are put back."""
        if self.redirection.active:
            self._core.atomically(self._end_if_idle)
        self.redirection.follow()

    def _end_if_idle(self) -> None:
        if all(task.foreground for task in self._core.unfinished.values()) and self._provider.settle_all():
            self.redirection.end()

    def _seed_until(self, cleanup: contextlib.ExitStack, seed: int) -> None:
        def seed_library(name: str, _: object) -> None:
            for family in self.redirection.known():
                if family.name.partition(".")[0] == name:
                    afterwards.callback(_rewinding(family))
                    with contextlib.suppress(*[RuntimeError] * (name == "cupy")):  # which may find no GPU
                        family.restore(family.real, family.state(Origin(seed).generator(family)))
            if name == "torch" and (torch := self.redirection.torch_families) and not torch.cuda():
                afterwards.enter_context(torch.cuda_seeded_once_started(seed))

        afterwards, imports = cleanup.enter_context(contextlib.ExitStack()), Patches()
        afterwards.callback(imports.undo)
        for name, module in MODULES.items():
            imports.when_imported(module, functools.partial(seed_library, name))

    # Workers and stored runs

    def origin(self, task: Task, name: str) -> Origin:
        """On the task's thread: where its numbers start."""
        use = _uses(task).get(name)
        return self._provider.shielded(lambda: self._provider.start_of(use)) if use else UNSEEDED

    def origin_for_worker(self, task: Task, name: str) -> tuple[int | None, Any]:
        """On the task's thread: a key, and the state if there is one to send."""
        if name not in _uses(task):  # the kernel has no GPU
            return self._provider.fork(_uses(task)["torch"]).key, None
        origin, family = self.origin(task, name), self.redirection.families.get(name)
        plain = family.to_plain(origin.state) if family and origin.state is not None else None
        if plain is None and origin.seeded and _uses(task)[name].exact:
            if origin.left_in:
                raise SequenceBroken(reasons.state_left_in_worker(name, origin.left_in))
            if origin.state is not None:
                raise SequenceBroken(reasons.state_cannot_travel(name))
        return origin.key, plain

    def seeded_in_worker(self, task: Task, name: str, digest: int) -> None:
        if use := _uses(task).get(name):
            self._provider.note_seed(use, digest)

    def ended_in_worker(self, task: Task, name: str, digest: int, plain: Any) -> None:
        if (use := _uses(task).get(name)) and not (use.own or task.cell.parent):
            if plain is not None:
                use.final = Origin(digest, self._from_plain(name, plain, use.is_seeded), use.is_seeded)
            elif use.is_seeded:
                use.final = Origin(digest, left_in=task.spec.name)
            else:
                use.final = Origin.independent()

    def hand_on_stored(self, task: Task, name: str, key: int, plain: Any) -> None:
        if use := _uses(task).get(name):
            use.final = Origin(key, None if plain is None else self._from_plain(name, plain, True))
            if not use.exact and not task.spec.exact_random:
                self._provider.hand_on(use, use.final)

    def _from_plain(self, name: str, plain: Any, seeded: bool) -> Any:
        if seeded and name in MODULES:  # the kernel may not have needed the library so far
            importlib.import_module(MODULES[name])
        family = self.redirection.families.get(name)
        return family.from_plain(plain) if family else None


def _new_use(task: Task, name: str, before: Source) -> GeneratorUse:
    spec = task.spec
    use = GeneratorUse(name, task.cell, before, spec.exact_random, spec.seed is not None, spec.fans_out)
    use.will_seed = use.library in task.cell.claims.seeds and not (spec.fans_out or use.own)
    use.start = Origin(spec.seed) if use.own else None
    return use


def _uses(task: Task) -> dict[str, GeneratorUse]:
    body = task.body
    return (body and body.context.generators) or {}


def _changed_the_sequence(use: GeneratorUse, family: Family | None) -> bool:
    if (outcome := use.outcome(family)) is None or not outcome.seeded:
        return False
    if family is None or use.start is None or (after := outcome.exact_digest(family)) is None:
        return True
    return after != use.start.exact_digest(family)


def _rewinding(family: Family) -> Callable[[], None]:
    state, seeded = family.state(family.real), family.is_seeded()

    def rewind() -> None:
        family.restore(family.real, state or {})
        family.note_seeded(seeded)

    return rewind
