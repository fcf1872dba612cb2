"""Answer a library that wants the current cell's generator, once the earlier tasks have decided its state."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpucells.core import waits
from gpucells.core.cells import Obstacle
from gpucells.core.reasons import called
from gpucells.core.state import Core
from gpucells.model import forks
from gpucells.model.claims import Cause, Conflict
from gpucells.model.context import current_task, originating_task
from gpucells.rng import reasons, sequence
from gpucells.rng.libraries import callers
from gpucells.rng.libraries.family import Family, Placeholder
from gpucells.rng.libraries.redirection import Redirection
from gpucells.rng.sequence import UNSEEDED, Fork, GeneratorUse, Origin, SequenceBroken, Source

T = TypeVar("T")
_IMPORT_CHECK = 0.1  # seconds


class _ImportedFor(Exception):
    """The draw is part of an import that this earlier task would have run, and is now waiting for."""

    def __init__(self, use: GeneratorUse) -> None:
        self.use = use


def _as_later(task: str) -> str:
    return "a later unnamed task" if task.startswith("[") else called(task)


class SequenceProvider:
    def __init__(self, core: Core) -> None:
        self.lock = forks.rlock()  # the core's is never taken while this is held
        self.exact = True  # the present setting
        self.tails: dict[str, Source] = {}  # the notebook's next numbers come after these
        self.left: dict[str, Origin] = {}  # what is in the library's own generator meanwhile
        self._core = core
        self._settled: dict[str, tuple[int, int | None]] = {}  # a digest, and the key that led to it
        self._saved: dict[str, tuple[Placeholder, Source]] = {}  # by a plain cell
        self._threads: dict[int, dict[str, GeneratorUse]] = {}
        self.redirection = Redirection(self, core.namespace, core.patches)

    # The tasks' side

    def append(self, name: str, make: Callable[[Source], GeneratorUse]) -> GeneratorUse:
        with self.lock:
            if name not in self.tails:
                self.tails[name] = self.left[name] = self._present(name)
            self._saved.pop(name, None)
            use = self.tails[name] = make(self.tails[name])
        return use

    def _present(self, name: str) -> Origin:
        if (family := self.redirection.families.get(name)) is None:
            return UNSEEDED
        if (state := family.state(family.real)) is None:
            return Origin(seeded=family.is_seeded())
        # The key must not depend on whether the notebook happened to be idle between two tasks.
        now, (then, key) = family.digest(state), self._settled.pop(name, (None, None))
        return Origin(key if now == then and key is not None else now, state, family.is_seeded())

    def settle_all(self) -> bool:
        """With no task left. Return False if a draw would still have to be refused."""
        with self.lock:
            self._saved.clear()
            for name, tail in list(self.tails.items()):
                origin, family = sequence.resolve(tail).origin, self.redirection.families.get(name)
                if family is None:
                    del self.tails[name]
                elif not (origin.left_in and self.exact):
                    self._load(family, origin)
            return not self.tails

    @contextlib.contextmanager
    def on_this_thread(self, own: dict[str, GeneratorUse]) -> Iterator[None]:
        self._threads[thread := threading.get_ident()] = own
        try:
            with self.redirection.on_this_thread():
                yield
        finally:
            self._threads.pop(thread, None)

    def start_of(self, use: GeneratorUse) -> Origin:
        """Where its numbers begin. It may wait."""
        if use.start is None:
            if isinstance(before := use.before, Fork):
                origin = self.fork(before.whole).for_item(before.index)
            else:
                origin = self._await(use.name, lambda: use.before, _as_later(use.cell.name))
            with self.lock:
                if use.overtaken_by and not origin.seeded:  # that cell has used this very state
                    origin = Origin.independent()
                use.start = use.start or origin
        return use.start

    def fork(self, use: GeneratorUse) -> Origin:
        origin = self.start_of(use)
        if not use.forked and use.exact and not use.own:
            self.hand_on(use, origin.next())
        use.forked = True
        return origin

    def hand_on(self, use: GeneratorUse, origin: Origin) -> None:
        with self.lock:
            use.handed_on = use.handed_on or origin
        self._core.nudge(use.cell.number)

    def note_seed(self, use: GeneratorUse, digest: int) -> None:
        with self.lock:
            use.seed = digest if use.seed is None else use.seed
        if use.will_seed and not use.exact:
            self.hand_on(use, Origin(use.seed).next())

    def shielded(self, work: Callable[[], T]) -> T:
        return work() if forks.in_child() else self._core.shielded(work)

    # The libraries' side

    def to_draw(self, family: Family) -> Any:
        task = originating_task()  # whose generators are gone once it has ended
        use = task.generators.get(family.name) if task and task.generators else None
        if use and use.generator is not None:  # nearly every draw
            return use.generator
        use = self._use(family)
        if use is None and family.name not in self.tails:
            return family.real
        if callers.is_banner() or (family.saved_by_compiler and callers.is_compiler()):
            return family.new()
        try:
            return self.shielded(lambda: self._begin(family, use) if use else self._settle(family))
        except _ImportedFor as earlier:
            use = earlier.use
        return self.shielded(lambda: self._begin(family, use))

    def to_seed(self, family: Family) -> Any:
        use = self._use(family)
        if use is None:
            with self.lock:  # under which a task that ends compares the library's generator with `left`
                for table in (self.tails, self.left, self._settled):
                    table.pop(family.name, None)
            return family.real
        if use.generator is None:
            use.generator = family.new()
        return use.generator

    def seeded(self, family: Family) -> None:
        use = self._use(family)
        if use is None:
            family.note_seeded(True)
        elif use.seed is None and not forks.in_child():
            self.shielded(lambda: self.note_seed(use, family.digest(family.state(use.generator))))

    def placeholder(self, family: Family) -> Placeholder | None:
        if use := self._use(family):
            if use.generator is not None:
                return None
            use.placeholder = use.placeholder or Placeholder.of(family)
            return use.placeholder
        if (tail := self.tails.get(family.name)) is None:
            return None
        if family.name not in self._saved:
            self._saved[family.name] = Placeholder.of(family), tail
        return self._saved[family.name][0]

    def put_back(self, family: Family, mark: Any) -> bool:
        use = self._use(family)
        placeholder, tail = (use.placeholder, use) if use else self._saved.get(family.name, (None, None))
        if placeholder is None or tail is None or placeholder.mark != mark:
            return False
        if use:
            use.generator = None
        else:
            self.tails[family.name] = tail
        return True

    def before_fork(self, family: Family) -> None:
        use = self._use(family)
        whole = use.before.whole if use and isinstance(use.before, Fork) else use
        if whole is None or whole.may_draw:
            self.to_draw(family)

    def _use(self, family: Family) -> GeneratorUse | None:
        task = current_task()
        own: dict[str, GeneratorUse] | None = task.generators if task else None
        if own is None:
            return None
        if family.name not in own:  # CUDA started after it did
            like = own["torch"]
            own[family.name] = GeneratorUse(family.name, like.cell, UNSEEDED, own=like.own)
            own[family.name].start = like.start if like.own else None
        return own[family.name]

    def _begin(self, family: Family, use: GeneratorUse) -> Any:
        if use.generator is None:
            generator = self._usable(self.start_of(use), family).generator(family)
            if use.generator is None:  # unless another of its threads came first
                use.generator = generator
                if use.placeholder:
                    family.fill(use.placeholder, generator)
        return use.generator

    def _usable(self, origin: Origin, family: Family) -> Origin:
        if origin.left_in and self.exact:
            raise SequenceBroken(reasons.state_left_in_worker(family.name, origin.left_in))
        return origin

    def _settle(self, family: Family) -> Any:
        name = family.name
        if not (self.redirection.thread_is_after_all_tasks or forks.in_child()) and self._is_ambiguous(name):
            return family.new()
        origin = self._await(name, lambda: self.tails.get(name, UNSEEDED), "a later plain cell")
        self._load(family, self._usable(origin, family))
        return family.real

    def _load(self, family: Family, origin: Origin) -> None:
        with self.lock:
            if family.name not in self.tails:  # another thread came first
                return
            if origin is not self.left.pop(family.name, None):
                family.restore(family.real, family.state(origin.generator(family)) or {})
                family.note_seeded(origin.seeded)
            if (state := family.state(family.real)) is not None:
                self._settled[family.name] = family.digest(state), origin.key
            if saved := self._saved.get(family.name):
                family.fill(saved[0], family.real)
            del self.tails[family.name]

    def _is_ambiguous(self, name: str) -> bool:
        """An older thread may be working for any cell, and must not wait for the one that waits for it."""
        with self.lock:
            everyones = (
                body.context.generators for task in list(self._core.live.values()) if (body := task.body)
            )
            running = (own[name] for own in everyones if own and name in own and not own[name].ended)
            suspects = [each for each in running if (each.exact or each.own) and each.may_draw]
            resolution = sequence.resolve(self.tails.get(name, UNSEEDED))
        if suspects and (resolution.seeded or any(each.own for each in suspects)) and callers.is_users_work():
            raise SequenceBroken(reasons.drawn_in_an_older_thread(suspects[0].library, suspects[0].cell.name))
        return bool(suspects)

    # Waiting

    def await_earlier_draws(self) -> None:
        """Wait now where this cell's first draw would, if it is foreseen to draw."""
        task = current_task()
        plain = () if task else list(self._core.plain_cells.values())
        if task and task.generators:
            for use in list(task.generators.values()):
                first = use.before.whole if isinstance(use.before, Fork) else use
                is_undecided = use.generator is None and first.start is None and not use.will_seed
                if use.may_draw and is_undecided:
                    self.shielded(functools.partial(self._await_decision, use.name, first.before))
        elif draws := {name for cell in plain for name in cell.claims.draws - cell.claims.seeds}:
            for name, tail in list(self.tails.items()):
                if name.partition(".")[0] in draws and self.redirection.thread_is_after_all_tasks:
                    self._await_decision(name, tail)

    def _await_decision(self, name: str, source: Source | Fork) -> None:
        self._await(name, lambda: source, None)

    def _await(self, name: str, source: Callable[[], Source | Fork], asker: str | None) -> Origin:
        """The `asker`, who is about to draw, overtakes the running tasks that it need not wait for."""
        conflict = Conflict(Cause.RANDOM, name.partition(":")[0])
        with self.lock:
            found = sequence.resolve(source())

        def find() -> list[Obstacle]:
            nonlocal found
            with self.lock:
                found = sequence.resolve(source())
                for use in found.running if found.awaited is None else ():
                    use.overtaken_by = use.overtaken_by or asker
            if found.awaited is None:
                return []
            self._check_that_it_can_wait(found.awaited)
            return [Obstacle(found.awaited.cell, conflict)]

        latest = found.running[-1].cell if found.running and not forks.in_child() else None
        waits.here(self._core).wait(find, traced=latest)
        return Origin.independent() if found.decider else found.origin

    def _check_that_it_can_wait(self, awaited: GeneratorUse) -> None:
        if forks.in_child() or callers.is_compiler():
            place = "a forked process" if forks.in_child() else "torch.compile"
            raise SequenceBroken(reasons.cannot_wait_to_draw(awaited.library, awaited.cell.name, place))
        if callers.is_import():
            for thread, own in list(self._threads.items()):
                use = own.get(awaited.name)
                if use and use.cell.order <= awaited.cell.order and callers.holds_up_import_by(thread):
                    raise _ImportedFor(use)
            self._core.helpers.run(lambda: self._nudge_soon(awaited.cell.number))

    def _nudge_soon(self, task: int) -> None:
        time.sleep(_IMPORT_CHECK)
        self._core.nudge(task)
