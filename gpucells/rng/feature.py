"""Give each task its own random generators, and hand on what it leaves in them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.core import reasons
from gpucells.core.state import Shared
from gpucells.core.task import Task
from gpucells.patching.patches import Patches, loaded
from gpucells.rng.libraries.family import Family
from gpucells.rng.libraries.redirection import MODULES
from gpucells.rng.provider import SequenceProvider
from gpucells.rng.sequence import UNSEEDED, Fork, GeneratorUse, Origin, SequenceBroken, Source, resolve

_SHORTEN_EVERY = 32  # tasks. Not each, since an undecided one would have the whole chain walked in vain


class Randomness:
    def __init__(self, shared: Shared, patches: Patches) -> None:
        self._shared = shared
        self._provider = SequenceProvider(shared, patches)
        self.redirection = self._provider.redirection
        self._assigned = itertools.count(1)
        patches.on_undo(self.rest)

    def set_exact(self, exact: bool) -> None:
        """Under "split", nothing waits any longer for the end of a task that is there already."""
        with self._shared.lock:
            self._provider.exact = exact
            for task in () if exact else list(self._shared.unfinished.values()):
                for use in _uses(task).values():
                    use.exact &= use.ended
                    if use.seed is not None:
                        self._provider.note_seed(use, use.seed)
                self._shared.nudge(task.number)

    # A task's life

    def assign(self, task: Task, exact: bool) -> None:
        """Expects the lock to be held, and the redirection to have begun."""
        seed, fans_out = task.spec.seed, task.spec.fans_out

        def make(name: str, before: Source) -> GeneratorUse:
            use = GeneratorUse(name, task.cell, before, exact, own=seed is not None, fans_out=fans_out)
            use.will_seed = use.library in task.cell.claims.seeds and not (fans_out or use.own)
            use.start = Origin(seed) if use.own else None
            return use

        names = {*MODULES, *self.redirection.families}
        uses = {name: self._provider.append(name, functools.partial(make, name)) for name in names}
        self._give(task, uses)
        if task.body and not next(self._assigned) % _SHORTEN_EVERY:
            # Nothing else frees the chain of a library that no task draws from.
            task.body.on_exit += [functools.partial(resolve, use) for use in uses.values()]

    def assign_item(self, item: Task, whole: dict[str, GeneratorUse], index: int) -> None:
        self._give(
            item,
            {name: GeneratorUse(name, item.cell, Fork(each, index)) for name, each in list(whole.items())},
        )

    def _give(self, task: Task, uses: dict[str, GeneratorUse]) -> None:
        assert task.body is not None
        task.body.context.generators = uses
        task.body.context.thread_setups.append(lambda: self._provider.on_this_thread(uses))
        task.body.on_exit.append(lambda: self._close(uses))

    def may_wait(self, task: Task) -> bool:
        """Whether a draw could make it wait for an earlier task. Expects the lock to be held."""
        uses = _uses(task).values()
        return any(resolve(each.before).awaited for each in uses if each.start is None and each.may_draw)

    def rewind(self, uses: dict[str, GeneratorUse] | None) -> None:
        """For another attempt."""
        for use in (uses or {}).values():
            use.generator = use.final = None

    def check(self, task: Task) -> None:
        """At its end. Raise if it or a later cell has had other numbers than top to bottom."""
        if task.cell.parent is not None or (task.body and task.body.ending):
            return
        with self._shared.lock:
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

    def _close(self, uses: dict[str, GeneratorUse]) -> None:
        for name, use in uses.items():
            if use.exact and use.handed_on is None:
                use.handed_on = use.outcome(self.redirection.families.get(name))
            use.ended, use.generator = True, None
            if use.handed_on:
                use.before = UNSEEDED  # or the chain of streams would never be freed

    # The foreground

    def prepare(self, libraries: set[str]) -> None:
        """A thread can opt in to the redirection only once torch is there, so import it a little early."""
        if "torch" in libraries and self.redirection.active and not loaded("torch"):
            importlib.import_module("torch")
        self.redirection.follow()

    def rest(self) -> None:
        """Called before code runs in the foreground. With no task left, the libraries are put back."""
        with self._shared.lock:
            is_idle = all(task.foreground for task in self._shared.unfinished.values())
            if self.redirection.active and is_idle and self._provider.settle_all():
                self.redirection.end()
        self.redirection.follow()

    def save(self) -> list[Callable[[], object]]:
        """How to rewind the libraries' own generators, which a task in the foreground draws from."""
        return [_rewinding(family) for family in self.redirection.known()]

    @contextlib.contextmanager
    def in_foreground(self, seed: int | None) -> Iterator[None]:
        """With a seed, the libraries' own generators are lent to the task."""
        self.rest()
        with contextlib.ExitStack() as afterwards:

            def lend(name: str, seed: int, _: object) -> None:
                for family in self.redirection.known():
                    if family.name.partition(".")[0] == name:
                        afterwards.callback(_rewinding(family))
                        with contextlib.suppress(*[RuntimeError] * (name == "cupy")):  # which may find no GPU
                            family.restore(family.real, family.state(Origin(seed).generator(family)))
                if name == "torch" and (torch := self.redirection.torch_families) and not torch.cuda():
                    afterwards.enter_context(torch.cuda_seeded_once_started(seed))

            if seed is not None:
                imports = Patches()
                afterwards.callback(imports.undo)
                for name, module in MODULES.items():
                    imports.when_imported(module, functools.partial(lend, name, seed))
            yield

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


def _uses(task: Task) -> dict[str, GeneratorUse]:
    assert task.body is not None
    return task.body.context.generators or {}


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
