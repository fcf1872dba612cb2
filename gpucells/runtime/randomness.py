"""Give each task its own random generators, and hand on what it leaves in them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from gpucells.adapters.generators.diversion import MODULES
from gpucells.adapters.generators.family import Family
from gpucells.model.patches import Patches, loaded
from gpucells.runtime import reasons
from gpucells.runtime.dealing import Dealing
from gpucells.runtime.state import Shared
from gpucells.runtime.streams import UNSEEDED, Fork, Origin, SequenceBroken, Source, Stream, resolve
from gpucells.runtime.task import Task

_SHORTEN_EVERY = 32  # tasks. Not each, since an undecided one would have the whole chain walked in vain


class Randomness:
    def __init__(self, shared: Shared, patches: Patches) -> None:
        self._shared = shared
        self._dealing = Dealing(shared, patches)
        self.diversion = self._dealing.diversion
        self._dealt = itertools.count(1)
        patches.on_undo(self.rest)

    def set_exact(self, exact: bool) -> None:
        """Under "split", nothing waits any longer for the end of a task that is there already."""
        with self._shared.lock:
            self._dealing.exact = exact
            for task in () if exact else list(self._shared.unfinished.values()):
                for stream in _streams(task).values():
                    stream.exact &= stream.ended
                    if stream.seed is not None:
                        self._dealing.note_seed(stream, stream.seed)
                self._shared.nudge(task.number)

    # A task's life

    def deal(self, task: Task, exact: bool) -> None:
        """Expects the lock to be held, and the diversion to have begun."""
        seed, fans_out = task.spec.seed, task.spec.fans_out

        def make(name: str, before: Source) -> Stream:
            stream = Stream(name, task.cell, before, exact, own=seed is not None, fans_out=fans_out)
            stream.will_seed = stream.library in task.cell.claims.seeds and not (fans_out or stream.own)
            stream.start = Origin(seed) if stream.own else None
            return stream

        names = {*MODULES, *self.diversion.families}
        streams = {name: self._dealing.append(name, functools.partial(make, name)) for name in names}
        self._give(task, streams)
        if task.body and not next(self._dealt) % _SHORTEN_EVERY:
            # Nothing else frees the chain of a library that no task draws from.
            task.body.on_exit += [functools.partial(resolve, stream) for stream in streams.values()]

    def deal_item(self, item: Task, whole: dict[str, Stream], index: int) -> None:
        self._give(
            item, {name: Stream(name, item.cell, Fork(each, index)) for name, each in list(whole.items())}
        )

    def _give(self, task: Task, streams: dict[str, Stream]) -> None:
        assert task.body is not None
        task.body.surroundings.generators = streams
        task.body.surroundings.thread_setups.append(lambda: self._dealing.on_this_thread(streams))
        task.body.on_exit.append(lambda: self._close(streams))

    def may_wait(self, task: Task) -> bool:
        """Whether a draw could make it wait for an earlier task. Expects the lock to be held."""
        streams = _streams(task).values()
        return any(resolve(each.before).awaited for each in streams if each.start is None and each.may_draw)

    def rewind(self, streams: dict[str, Stream] | None) -> None:
        """For another attempt."""
        for stream in (streams or {}).values():
            stream.generator = stream.final = None

    def check(self, task: Task) -> None:
        """At its end. Raise if it or a later cell has had other numbers than top to bottom."""
        if task.cell.parent is not None or (task.body and task.body.ending):
            return
        with self._shared.lock:
            for name, stream in list(_streams(task).items()):
                family = self.diversion.families.get(name)
                if stream.overtaken_by and stream.exact and _changed_the_sequence(stream, family):
                    raise SequenceBroken(
                        reasons.overtaken(stream.library, task.spec.name, stream.overtaken_by)
                    )
                if family and stream.may_draw and self._was_bypassed(stream, family):
                    del self._dealing.left[name]
                    raise SequenceBroken(reasons.generator_bypassed(stream.library))

    def _was_bypassed(self, stream: Stream, family: Family) -> bool:
        left = self._dealing.left.get(family.name)
        if left is None or left.state is None or not (left.seeded or stream.is_seeded or family.is_seeded()):
            return False
        return family.exact_digest(family.state(family.real)) != left.exact_digest(family)

    def _close(self, streams: dict[str, Stream]) -> None:
        for name, stream in streams.items():
            if stream.exact and stream.handed_on is None:
                stream.handed_on = stream.outcome(self.diversion.families.get(name))
            stream.ended, stream.generator = True, None
            if stream.handed_on:
                stream.before = UNSEEDED  # or the chain of streams would never be freed

    # The foreground

    def prepare(self, libraries: set[str]) -> None:
        """A thread can opt in to torch's diversion only once torch is there, so import it a little early."""
        if "torch" in libraries and self.diversion.active and not loaded("torch"):
            importlib.import_module("torch")
        self.diversion.follow()

    def rest(self) -> None:
        """Called before code runs in the foreground. With no task left, the libraries are put back."""
        with self._shared.lock:
            is_idle = all(task.foreground for task in self._shared.unfinished.values())
            if self.diversion.active and is_idle and self._dealing.settle_all():
                self.diversion.end()
        self.diversion.follow()

    def save(self) -> list[Callable[[], object]]:
        """How to rewind the libraries' own generators, which a task in the foreground draws from."""
        return [_rewinding(family) for family in self.diversion.known()]

    @contextlib.contextmanager
    def in_foreground(self, seed: int | None) -> Iterator[None]:
        """With a seed, the libraries' own generators are lent to the task."""
        self.rest()
        with contextlib.ExitStack() as afterwards:

            def lend(name: str, seed: int, _: object) -> None:
                for family in self.diversion.known():
                    if family.name.partition(".")[0] == name:
                        afterwards.callback(_rewinding(family))
                        with contextlib.suppress(*[RuntimeError] * (name == "cupy")):  # which may find no GPU
                            family.restore(family.real, family.state(Origin(seed).generator(family)))
                if name == "torch" and (torch := self.diversion.torch_families) and not torch.cuda():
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
        stream = _streams(task).get(name)
        return self._dealing.shielded(lambda: self._dealing.start_of(stream)) if stream else UNSEEDED

    def origin_for_worker(self, task: Task, name: str) -> tuple[int | None, Any]:
        """On the task's thread: a key, and the state if there is one to send."""
        if name not in _streams(task):  # the kernel has no GPU
            return self._dealing.fork(_streams(task)["torch"]).key, None
        origin, family = self.origin(task, name), self.diversion.families.get(name)
        plain = family.to_plain(origin.state) if family and origin.state is not None else None
        if plain is None and origin.seeded and _streams(task)[name].exact:
            if origin.left_in:
                raise SequenceBroken(reasons.state_left_in_worker(name, origin.left_in))
            if origin.state is not None:
                raise SequenceBroken(reasons.state_cannot_travel(name))
        return origin.key, plain

    def seeded_in_worker(self, task: Task, name: str, digest: int) -> None:
        if stream := _streams(task).get(name):
            self._dealing.note_seed(stream, digest)

    def ended_in_worker(self, task: Task, name: str, digest: int, plain: Any) -> None:
        if (stream := _streams(task).get(name)) and not (stream.own or task.cell.parent):
            if plain is not None:
                stream.final = Origin(
                    digest, self._from_plain(name, plain, stream.is_seeded), stream.is_seeded
                )
            elif stream.is_seeded:
                stream.final = Origin(digest, left_in=task.spec.name)
            else:
                stream.final = Origin.independent()

    def hand_on_stored(self, task: Task, name: str, key: int, plain: Any) -> None:
        if stream := _streams(task).get(name):
            stream.final = Origin(key, None if plain is None else self._from_plain(name, plain, True))
            if not stream.exact and not task.spec.exact_random:
                self._dealing.hand_on(stream, stream.final)

    def _from_plain(self, name: str, plain: Any, seeded: bool) -> Any:
        if seeded and name in MODULES:  # the kernel may not have needed the library so far
            importlib.import_module(MODULES[name])
        family = self.diversion.families.get(name)
        return family.from_plain(plain) if family else None


def _streams(task: Task) -> dict[str, Stream]:
    assert task.body is not None
    return task.body.surroundings.generators or {}


def _changed_the_sequence(stream: Stream, family: Family | None) -> bool:
    if (outcome := stream.outcome(family)) is None or not outcome.seeded:
        return False
    if family is None or stream.start is None or (after := outcome.exact_digest(family)) is None:
        return True
    return after != stream.start.exact_digest(family)


def _rewinding(family: Family) -> Callable[[], None]:
    state, seeded = family.state(family.real), family.is_seeded()

    def rewind() -> None:
        family.restore(family.real, state or {})
        family.note_seeded(seeded)

    return rewind
