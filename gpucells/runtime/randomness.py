"""Deal each cell its own random generators."""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any

from gpucells.adapters.generators.diversion import Diversion
from gpucells.adapters.generators.family import Family
from gpucells.model import forks
from gpucells.model.claims import Cause, Conflict
from gpucells.model.context import current_task, originating_task
from gpucells.model.errors import Interruption
from gpucells.model.patches import Patches, loaded
from gpucells.runtime import reasons
from gpucells.runtime.cells import Obstacle
from gpucells.runtime.state import Shared
from gpucells.runtime.streams import UNSEEDED, Fork, Origin, Source, Stream, resolve
from gpucells.runtime.task import Task

_LIBRARIES = ("random", "numpy", "cupy", "torch")
_SHORTEN_EVERY = 32  # tasks. Not each, since an undecided one would have the whole chain walked in vain
_STATES = (  # a module, how to get its state and how to set it
    ("random", "getstate", "setstate"),
    ("numpy.random", "get_state", "set_state"),
    ("torch", "get_rng_state", "set_rng_state"),
    ("torch.cuda", "get_rng_state_all", "set_rng_state_all"),
)
# An earlier task may need the import lock or the compiler's lock before it can seed.
_HOLDING_A_LOCK = ("<frozen importlib._bootstrap>", os.path.join("_dynamo", "convert_frame.py"))


class Randomness:
    def __init__(self, shared: Shared, patches: Patches) -> None:
        self._shared = shared
        self.diversion = Diversion(self, shared.notebook.namespace, patches)
        self._tails: dict[str, Stream] = {}  # the notebook's next numbers come after these
        self._settled: dict[str, tuple[int, int | None]] = {}  # a digest, and the key that led to it
        self._dealt = itertools.count(1)
        patches.on_undo(self.rest)

    # The runtime's side

    def deal(self, task: Task, exact: bool) -> None:
        """Expects the lock to be held, and the diversion to have begun."""
        streams: dict[str, Stream] = {}
        for name in {*_LIBRARIES, *self.diversion.families}:
            will_seed = name.partition(":")[0] in task.cell.claims.seeds and not task.spec.fans_out
            before = self._tails.get(name) or self._present(name)
            streams[name] = self._tails[name] = Stream(task.number, before, exact, will_seed)
        self._give(task, streams)
        if task.body and not next(self._dealt) % _SHORTEN_EVERY:
            # Nothing else frees the chain of a library that no task draws from.
            task.body.on_exit += [functools.partial(resolve, stream) for stream in streams.values()]

    def deal_item(self, item: Task, whole: dict[str, Stream], index: int) -> None:
        starts = {name: Fork(stream, index) for name, stream in list(whole.items())}
        self._give(item, {name: Stream(item.number, fork, False, False) for name, fork in starts.items()})

    def _give(self, task: Task, streams: dict[str, Stream]) -> None:
        assert task.body is not None
        task.body.surroundings.generators = streams
        task.body.surroundings.thread_setups.append(self.diversion.on_this_thread)
        task.body.on_exit.append(lambda: self._close(streams))

    def rewind(self, streams: dict[str, Stream] | None) -> None:
        """For another attempt."""
        for stream in (streams or {}).values():
            stream.generator, stream.drew = None, False

    def save(self) -> list[Callable[[], object]]:
        """How to rewind the libraries' own generators, which a task in the foreground draws from."""
        return [
            functools.partial(getattr(module, restore), getattr(module, get)())
            for name, get, restore in _STATES
            if (module := loaded(name)) and (name != "torch.cuda" or self._shared.cuda.started)
        ]

    def _present(self, name: str) -> Origin:
        family = self.diversion.families.get(name)
        state = family.state(family.real) if family else None
        if family is None or state is None:
            return UNSEEDED
        # The key must not depend on whether the notebook happened to be idle between two tasks.
        now, (then, key) = family.digest(state), self._settled.pop(name, (None, None))
        return Origin(key if now == then and key is not None else now, state)

    def _close(self, streams: dict[str, Stream]) -> None:
        for name, stream in streams.items():
            family = self.diversion.families.get(name)
            if stream.exact and family and stream.generator is not None:
                state = family.state(stream.generator)
                stream.handed_on = UNSEEDED if state is None else Origin(family.digest(state), state)
            stream.ended, stream.generator = True, None
            if stream.handed_on:
                stream.before = UNSEEDED  # or the chain of streams would never be freed

    def prepare(self, libraries: set[str]) -> None:
        """A thread can opt in to torch's diversion only once torch is there, so import it a little early."""
        if "torch" in libraries and self.diversion.active and not loaded("torch"):
            importlib.import_module("torch")
        self.diversion.follow()

    def rest(self) -> None:
        """Called before code runs in the foreground. With no task left, the libraries are put back."""
        with self._shared.lock:
            if self.diversion.active and all(task.foreground for task in self._shared.unfinished.values()):
                for name, family in self.diversion.families.items():
                    if name in self._tails:
                        self.to_draw(family)
                self._tails.clear()
                self.diversion.end()
        self.diversion.follow()

    def origin(self, task: Task, name: str) -> Origin:
        """On the task's thread: where its numbers start."""
        stream = _stream_named(task, name)
        origin = self._slowly(lambda: self._await(name, lambda: stream.before)) if stream else UNSEEDED
        if origin is None:
            raise Interruption
        return origin

    def hand_on_from_elsewhere(self, task: Task, name: str, key: int, plain: Any) -> None:
        """What a worker or a stored run has left for later cells."""
        if stream := _streams(task).get(name):
            family = self.diversion.families.get(name)
            stream.handed_on = Origin(key, family.from_plain(plain) if family and plain is not None else None)

    # A worker's side

    def origin_for_worker(self, task: Task, name: str) -> tuple[int | None, Any]:
        """On the task's thread: a key, and the state if there is one to send."""
        if stream := _stream_named(task, name):
            stream.inherit()
        origin, family = self.origin(task, name), self.diversion.families.get(name)
        return origin.key, family.to_plain(origin.state) if family and origin.state is not None else None

    def seeded_in_worker(self, task: Task, name: str, digest: int) -> None:
        with self._shared.lock:
            if (stream := _streams(task).get(name)) and stream.undecided and not stream.exact:
                stream.handed_on = Origin(digest).next()
                self._shared.nudge(stream.task)

    def ended_in_worker(self, task: Task, name: str, digest: int, plain: Any) -> None:
        if (stream := _streams(task).get(name)) and stream.exact:
            self.hand_on_from_elsewhere(task, name, digest, plain)

    # The libraries' side

    def to_draw(self, family: Family) -> Any:
        task = originating_task()  # whose generators are gone once it has ended
        stream = task.generators.get(family.name) if task and task.generators else None
        if stream and stream.drew and stream.generator is not None:  # nearly every draw
            return stream.generator
        stream = self._stream(family)
        if stream is None:
            return (
                family.real if family.name not in self._tails else self._slowly(lambda: self._settle(family))
            )
        stream.drew = True
        if stream.generator is None:
            return self._slowly(lambda: self._start(family, stream))
        return stream.generator

    def to_seed(self, family: Family) -> Any:
        stream = self._stream(family)
        if stream is None:
            if family.name in self._tails and _holds_a_lock():
                return family.new()
            self._tails.pop(family.name, None)
            self._settled.pop(family.name, None)
            return family.real
        if stream.generator is None:
            if stream.drew and _holds_a_lock():  # the compiler puts back what it was lent
                return family.new()
            stream.generator = family.new()
        return stream.generator

    def seeded(self, family: Family, restored: bool) -> None:
        stream = self._stream(family)
        if stream is None or stream.exact or not stream.undecided or forks.in_child():
            return
        if stream.generator is not None and not (restored and stream.drew):  # not the end of `fork_rng`
            self._slowly(lambda: self._hand_on(family, stream))

    def _stream(self, family: Family) -> Stream | None:
        task = current_task()
        streams: dict[str, Stream] | None = task.generators if task else None
        if task is None or streams is None:
            return None
        if family.name not in streams:  # CUDA started after it did
            streams[family.name] = Stream(task.number, UNSEEDED, exact=False, will_seed=False)
        return streams[family.name]

    def _slowly(self, work: Callable[[], Any]) -> Any:
        body = self._shared.callers_body()
        return body.interrupter.shielded(work) if body and not forks.in_child() else work()

    def _hand_on(self, family: Family, stream: Stream) -> None:
        origin = Origin(family.digest(family.state(stream.generator))).next()
        with self._shared.lock:
            stream.handed_on = origin
            self._shared.nudge(stream.task)

    def _start(self, family: Family, stream: Stream) -> Any:
        stream.inherit()
        generator = family.new()
        if origin := self._await(family.name, lambda: stream.before):
            origin.load(family, generator)
            if stream.generator is None:  # unless another of its threads came first
                stream.generator = generator
            return stream.generator
        return generator

    def _settle(self, family: Family) -> Any:
        origin = self._await(family.name, lambda: self._tails.get(family.name, UNSEEDED))
        if origin is None:
            return family.new()
        if self._tails.pop(family.name, None) and origin.key is not None:
            origin.load(family, family.real)
            self._settled[family.name] = family.digest(family.state(family.real)), origin.key
        return family.real

    def _await(self, name: str, source: Callable[[], Source]) -> Origin | None:
        """None if it would have to wait, and may not."""
        shared = self._shared
        if forks.in_child():  # where no other task will ever decide
            return found if isinstance(found := resolve(source()), Origin) else None
        body = shared.callers_body()
        conflict = Conflict(Cause.RANDOM, name.partition(":")[0])
        while True:
            with shared.lock:
                found = resolve(source())
                if isinstance(found, Origin):
                    return found
                if _holds_a_lock() or (body and body.ending):
                    return None
                decider = shared.unfinished[found.task].cell
                if body and body.turns:
                    body.turns.block_on([Obstacle(decider, conflict)])
                    continue
                woken = shared.watch([decider])
            shared.notice(woken, reasons.waiting_for(conflict, decider.name), reasons.hint(conflict))


def _streams(task: Task) -> dict[str, Stream]:
    assert task.body is not None
    return task.body.surroundings.generators or {}


def _stream_named(task: Task, name: str) -> Stream | None:
    streams = _streams(task)
    return streams.get(name) or streams.get(name.partition(".")[0])  # the kernel may have no GPU


def _holds_a_lock() -> bool:
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename.endswith(_HOLDING_A_LOCK):
            return True
        frame = frame.f_back
    return False
