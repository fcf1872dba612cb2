"""Answer a library that wants the current cell's generator, once the earlier tasks have decided its state."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpucells.adapters.generators import callers
from gpucells.adapters.generators.diversion import Diversion
from gpucells.adapters.generators.family import Family, Placeholder
from gpucells.model import forks
from gpucells.model.claims import Cause, Conflict
from gpucells.model.context import current_task, originating_task
from gpucells.model.errors import Interruption
from gpucells.model.patches import Patches
from gpucells.runtime import reasons, streams
from gpucells.runtime.cells import Obstacle
from gpucells.runtime.state import Shared
from gpucells.runtime.streams import UNSEEDED, Fork, Origin, Outlook, SequenceBroken, Source, Stream

T = TypeVar("T")
_IMPORT_CHECK = 0.1  # seconds


class _ImportedFor(Exception):
    """The draw is part of an import that this earlier task would have run, and is now waiting for."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream


def _as_later(task: str) -> str:
    return "a later unnamed task" if task.startswith("[") else reasons.called(task)


class Dealing:
    def __init__(self, shared: Shared, patches: Patches) -> None:
        self.exact = True  # the present setting
        self.tails: dict[str, Source] = {}  # the notebook's next numbers come after these
        self.left: dict[str, Origin] = {}  # what is in the library's own generator meanwhile
        self._shared = shared
        self._settled: dict[str, tuple[int, int | None]] = {}  # a digest, and the key that led to it
        self._saved: dict[str, tuple[Placeholder, Source]] = {}  # by a plain cell
        self._threads: dict[int, dict[str, Stream]] = {}
        self.diversion = Diversion(self, shared.notebook.namespace, patches)

    # The runtime's side

    def append(self, name: str, make: Callable[[Source], Stream]) -> Stream:
        if name not in self.tails:
            self.tails[name] = self.left[name] = self._present(name)
        self._saved.pop(name, None)
        stream = self.tails[name] = make(self.tails[name])
        return stream

    def _present(self, name: str) -> Origin:
        if (family := self.diversion.families.get(name)) is None:
            return UNSEEDED
        if (state := family.state(family.real)) is None:
            return Origin(seeded=family.is_seeded())
        # The key must not depend on whether the notebook happened to be idle between two tasks.
        now, (then, key) = family.digest(state), self._settled.pop(name, (None, None))
        return Origin(key if now == then and key is not None else now, state, family.is_seeded())

    def settle_all(self) -> bool:
        """With no task left. Return False if a draw would still have to be refused."""
        self._saved.clear()
        for name, tail in list(self.tails.items()):
            origin, family = streams.resolve(tail).origin, self.diversion.families.get(name)
            if family is None:
                del self.tails[name]
            elif not (origin.left_in and self.exact):
                self._load(family, origin)
        return not self.tails

    @contextlib.contextmanager
    def on_this_thread(self, own: dict[str, Stream]) -> Iterator[None]:
        self._threads[thread := threading.get_ident()] = own
        try:
            with self.diversion.on_this_thread():
                yield
        finally:
            self._threads.pop(thread, None)

    def start_of(self, stream: Stream) -> Origin:
        """Where its numbers begin. It may wait."""
        if stream.start is None:
            if isinstance(before := stream.before, Fork):
                origin = self.fork(before.whole).for_item(before.index)
            else:
                origin = self._await(stream.name, lambda: stream.before, _as_later(stream.cell.name))
            with self._shared.lock:
                if stream.overtaken_by and not origin.seeded:  # that cell has used this very state
                    origin = Origin.independent()
                stream.start = stream.start or origin
        return stream.start

    def fork(self, stream: Stream) -> Origin:
        """Its start, to derive seeds from. The notebook moves on, or the next map would repeat them."""
        origin = self.start_of(stream)
        with self._shared.lock:
            if not stream.forked and stream.exact and not stream.own:
                self.hand_on(stream, origin.next())
            stream.forked = True
        return origin

    def hand_on(self, stream: Stream, origin: Origin) -> None:
        with self._shared.lock:
            stream.handed_on = stream.handed_on or origin
            self._shared.nudge(stream.cell.number)

    def note_seed(self, stream: Stream, digest: int) -> None:
        with self._shared.lock:
            stream.seed = digest if stream.seed is None else stream.seed
            if stream.will_seed and not stream.exact:
                self.hand_on(stream, Origin(stream.seed).next())

    def shielded(self, work: Callable[[], T]) -> T:
        body = self._shared.callers_body()
        return body.interrupter.shielded(work) if body and not forks.in_child() else work()

    # The libraries' side

    def to_draw(self, family: Family) -> Any:
        task = originating_task()  # whose generators are gone once it has ended
        stream = task.generators.get(family.name) if task and task.generators else None
        if stream and stream.generator is not None:  # nearly every draw
            return stream.generator
        stream = self._stream(family)
        if stream is None and family.name not in self.tails:
            return family.real
        if callers.is_banner() or (family.saved_by_compiler and callers.is_compiler()):
            return family.new()
        try:
            return self.shielded(lambda: self._begin(family, stream) if stream else self._settle(family))
        except _ImportedFor as earlier:
            stream = earlier.stream
        return self.shielded(lambda: self._begin(family, stream))

    def to_seed(self, family: Family) -> Any:
        stream = self._stream(family)
        if stream is None:
            for table in (self.tails, self.left, self._settled):
                table.pop(family.name, None)
            return family.real
        if stream.generator is None:
            stream.generator = family.new()
        return stream.generator

    def seeded(self, family: Family) -> None:
        stream = self._stream(family)
        if stream is None:
            family.note_seeded(True)
        elif stream.seed is None and not forks.in_child():
            self.shielded(lambda: self.note_seed(stream, family.digest(family.state(stream.generator))))

    def placeholder(self, family: Family) -> Placeholder | None:
        if stream := self._stream(family):
            if stream.generator is not None:
                return None
            stream.placeholder = stream.placeholder or Placeholder.of(family)
            return stream.placeholder
        if (tail := self.tails.get(family.name)) is None:
            return None
        if family.name not in self._saved:
            self._saved[family.name] = Placeholder.of(family), tail
        return self._saved[family.name][0]

    def put_back(self, family: Family, mark: Any) -> bool:
        stream = self._stream(family)
        placeholder, tail = (
            (stream.placeholder, stream) if stream else self._saved.get(family.name, (None, None))
        )
        if placeholder is None or tail is None or placeholder.mark != mark:
            return False
        if stream:
            stream.generator = None
        else:
            self.tails[family.name] = tail
        return True

    def before_fork(self, family: Family) -> None:
        stream = self._stream(family)
        whole = stream.before.whole if stream and isinstance(stream.before, Fork) else stream
        if whole is None or whole.may_draw:
            self.to_draw(family)

    def _stream(self, family: Family) -> Stream | None:
        task = current_task()
        own: dict[str, Stream] | None = task.generators if task else None
        if own is None:
            return None
        if family.name not in own:  # CUDA started after it did
            like = own["torch"]
            own[family.name] = Stream(family.name, like.cell, UNSEEDED, own=like.own)
            own[family.name].start = like.start if like.own else None
        return own[family.name]

    def _begin(self, family: Family, stream: Stream) -> Any:
        if stream.generator is None:
            generator = self._usable(self.start_of(stream), family).generator(family)
            if stream.generator is None:  # unless another of its threads came first
                stream.generator = generator
                if stream.placeholder:
                    family.fill(stream.placeholder, generator)
        return stream.generator

    def _usable(self, origin: Origin, family: Family) -> Origin:
        if origin.left_in and self.exact:
            raise SequenceBroken(reasons.state_left_in_worker(family.name, origin.left_in))
        return origin

    def _settle(self, family: Family) -> Any:
        name = family.name
        if not (self.diversion.thread_is_after_all_tasks or forks.in_child()) and self._is_ambiguous(name):
            return family.new()
        origin = self._await(name, lambda: self.tails.get(name, UNSEEDED), "a later plain cell")
        self._load(family, self._usable(origin, family))
        return family.real

    def _load(self, family: Family, origin: Origin) -> None:
        with self._shared.lock:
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
        with self._shared.lock:
            everyones = (
                task.body.surroundings.generators for task in self._shared.live.values() if task.body
            )
            running = (own[name] for own in everyones if own and name in own and not own[name].ended)
            suspects = [each for each in running if (each.exact or each.own) and each.may_draw]
            outlook = streams.resolve(self.tails.get(name, UNSEEDED))
        if suspects and (outlook.seeded or any(each.own for each in suspects)) and callers.is_users_work():
            raise SequenceBroken(reasons.drawn_in_an_older_thread(suspects[0].library, suspects[0].cell.name))
        return bool(suspects)

    # Waiting

    def _await(self, name: str, source: Callable[[], Source | Fork], asker: str) -> Origin:
        shared, body = self._shared, self._shared.callers_body()
        conflict = Conflict(Cause.RANDOM, name.partition(":")[0])
        while True:
            with shared.lock:
                outlook = self._look(source())
                if (awaited := outlook.awaited) is None:
                    for stream in outlook.running:
                        stream.overtaken_by = stream.overtaken_by or asker
                    return Origin.independent() if outlook.decider else outlook.origin
                if body and body.ending:
                    raise Interruption
                self._check_that_it_can_wait(awaited)
                obstacle = Obstacle(awaited.cell, conflict)
                if body and body.turns:
                    body.turns.block_on([obstacle])
                    continue
                woken = shared.watch(obstacle.worth_watching())
            shared.notice(woken, reasons.waiting_for(conflict, awaited.cell.name), reasons.hint(conflict))

    def _look(self, source: Source | Fork) -> Outlook:
        outlook = streams.resolve(source)
        if outlook.running and not forks.in_child():
            self._shared.ledger.refresh(outlook.running[-1].cell)
            return streams.resolve(source)
        return outlook

    def _check_that_it_can_wait(self, awaited: Stream) -> None:
        if forks.in_child() or callers.is_compiler():
            place = "a forked process" if forks.in_child() else "torch.compile"
            raise SequenceBroken(reasons.cannot_wait_to_draw(awaited.library, awaited.cell.name, place))
        if callers.is_import():
            for thread, own in list(self._threads.items()):
                stream = own.get(awaited.name)
                if stream and stream.cell.order <= awaited.cell.order and callers.holds_up_import_by(thread):
                    raise _ImportedFor(stream)
            self._shared.helpers.run(lambda: self._nudge_soon(awaited.cell.number))

    def _nudge_soon(self, task: int) -> None:
        time.sleep(_IMPORT_CHECK)
        with self._shared.lock:
            self._shared.nudge(task)
