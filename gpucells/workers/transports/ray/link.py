"""The link to a worker that is a Ray actor."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayActorError, RayError

from gpucells.model.context import on_behalf_of
from gpucells.model.errors import describe
from gpucells.tensors.blocks import Block
from gpucells.workers.messages import Call, Died, Receiver, Reply
from gpucells.workers.transports.payloads import Payload
from gpucells.workers.transports.ray.connection import Connection
from gpucells.workers.transports.ray.store import through_object_store

_CHECK_EVERY = 1.0  # seconds
_VERDICT = 60.0  # seconds for Ray to decide whether a silent node is dead; its defaults take about 20


@dataclass(frozen=True, slots=True)
class Place:
    node: str  # as errors name it
    has_gpu: bool
    reserve: Callable[[], dict[str, Any]]  # gives the options that put an actor there
    is_lost: Callable[[], bool]


class _Gone(Exception):
    """Its text completes "The worker ..."."""


@functools.cache
def _actor_class() -> type:
    """A local class is sent by value, so a node can load it and say that it lacks gpucells."""

    class GPUCellsWorker:
        def version(self) -> str | None:
            try:
                return str(importlib.import_module("gpucells").__version__)
            except ModuleNotFoundError:
                return None

        def start(self, has_gpu: bool) -> None:
            if not has_gpu:  # Ray would leave it all of the node's
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
            self._service = importlib.import_module("gpucells.workers.transports.ray.actor").Service()

        def deliver(self, messages: Any) -> None:
            self._service.deliver(messages)

        def collect(self) -> Any:
            return self._service.collect()

    return GPUCellsWorker


class RayLink:
    """One thread does all the talking. It never waits inside Ray, which the user may shut down."""

    local = False

    def __init__(self, connection: Connection, place: Place, receive: Receiver) -> None:
        self._connection = connection
        self._place = place
        self._receive = receive
        self._outbox: deque[Call | Reply] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a finaliser
        self._ended = False
        self._actor: Any = None
        with on_behalf_of(None):
            threading.Thread(target=self._live, name="gpucells link", daemon=True).start()

    def send(self, message: Call | Reply) -> None:
        if not self._ended:
            self._outbox.append(message)
            self._bell.put(None)

    def pack(self, block: Block) -> tuple[Payload, object]:
        return through_object_store(block)

    def end(self) -> None:
        self._ended = True
        self._bell.put(None)

    def _live(self) -> None:
        try:
            self._supervise()
        except _Gone as gone:
            how = str(gone)
        except Exception as error:
            how = f"failed on {self._place.node} ({describe(getattr(error, 'cause', None) or error)})"
        self._ended = True
        self._outbox.clear()
        with contextlib.suppress(Exception):  # the cluster itself may have gone
            if self._actor is not None and self._connection.is_open:
                ray.kill(self._actor)
        self._actor = None
        self._receive(Died(how))

    def _supervise(self) -> None:
        try:
            self._start()
            self._relay()
        except RayError as error:
            if isinstance(error, ActorUnavailableError):
                self._await_verdict()
            self._check_node()
            if isinstance(error, RayActorError):
                raise _Gone(
                    f"died on {self._place.node}, as after a crash or a kill; Ray's logs there say more"
                ) from None
            raise

    def _start(self) -> None:
        place = self._place
        self._check()
        self._check_node()
        options = {"num_cpus": 0, "max_concurrency": 2, "max_restarts": 0, **place.reserve()}
        self._actor = ray.remote(**options)(_actor_class()).remote()
        theirs = self._while_starting(self._actor.version.remote())
        if theirs != (ours := importlib.import_module("gpucells").__version__):
            found = f"has gpucells {theirs}" if theirs else "lacks gpucells"
            raise _Gone(f"could not be started ({place.node} {found}; install gpucells=={ours} there)")
        self._while_starting(self._actor.start.remote(place.has_gpu))

    def _while_starting(self, reference: Any) -> Any:
        """Ray keeps an actor waiting for a GPU even when the GPU's node has gone."""
        future = self._watch(reference)
        while not future.done():
            self._pause()
            self._check_node()
        return future.result()

    def _relay(self) -> None:
        collecting, delivering = self._watch(self._actor.collect.remote()), None
        while True:
            if collecting.done():
                self._pass_on(collecting.result())
                collecting = self._watch(self._actor.collect.remote())
            if delivering and delivering.done():
                delivering = delivering.result()
            if self._outbox and not delivering:  # Ray keeps no order between an actor's threads
                delivering = self._watch(self._actor.deliver.remote(self._take_outbox()))
            self._pause()

    def _pass_on(self, messages: list[Call | Reply]) -> None:
        for message in messages:
            self._receive(message)

    def _take_outbox(self) -> list[Call | Reply]:
        return [self._outbox.popleft() for _ in range(len(self._outbox))]

    def _await_verdict(self) -> None:
        """Until Ray knows whether the node is dead, the next task would be sent there too."""
        deadline = time.monotonic() + _VERDICT
        while time.monotonic() < deadline:
            asked = self._watch(self._actor.version.remote())
            again = time.monotonic() + _CHECK_EVERY
            while time.monotonic() < (again if asked.done() else deadline):
                self._pause()
                self._check_node()
            if not asked.done() or asked.exception() is None:
                break
            if not isinstance(asked.exception(), ActorUnavailableError):
                return
        # A message may have been lost, so the worker is of no use even if it answers again.
        raise _Gone(f"could not be reached on {self._place.node}, and was ended")

    def _watch(self, reference: Any) -> Future[Any]:
        future: Future[Any] = reference.future()
        future.add_done_callback(lambda _: self._bell.put(None))
        return future

    def _pause(self) -> None:
        with contextlib.suppress(Empty):
            self._bell.get(timeout=_CHECK_EVERY)
        self._check()

    def _check(self) -> None:
        if self._ended:
            raise _Gone("was ended")
        if not self._connection.is_open:
            raise _Gone("ended when Ray was shut down")

    def _check_node(self) -> None:
        if self._place.is_lost():
            raise _Gone(f"went down with {self._place.node}") from None
