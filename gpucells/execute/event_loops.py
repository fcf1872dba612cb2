"""The event loop on which a task's `await` runs."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import contextvars
import sys
from collections.abc import Coroutine, Iterator
from typing import Any


class OwnLoop:
    """Of a task in the background."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = self._runner.get_loop()

    def run(self, statement: Coroutine[Any, Any, None]) -> None:
        self._runner.run(statement, context=contextvars.copy_context())

    def close(self) -> None:
        self._runner.close()


class _Runnable(collections.deque[Any]):
    """ipykernel's next request shares the context of the present one, which cannot be entered twice."""

    def __init__(self) -> None:
        self.held_back: list[asyncio.Handle] = []
        self._running: Any = None

    def append(self, handle: Any) -> None:
        try:
            if handle._context is not self._running:
                handle._context.run(int)
        except RuntimeError:
            self.held_back.append(handle)
        else:
            super().append(handle)

    def popleft(self) -> Any:
        handle = super().popleft()
        self._running = handle._context
        return handle


class NotebooksLoop:
    """For a task in the foreground, whose locks and futures plain cells may share."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop

    def run(self, statement: Coroutine[Any, Any, None]) -> None:
        step = self.loop.create_task(statement)
        try:
            if not self.loop.is_running():
                return self.loop.run_until_complete(step)  # type: ignore[no-any-return]
            with self._suspended():
                while not step.done():
                    self.loop._run_once()
            return step.result()  # type: ignore[no-any-return]
        finally:
            step.cancel()

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        """A magic cannot await, so the kernel's request is set aside as if it had."""
        loop, request, outer = self.loop, asyncio.current_task(), self.loop._ready
        ready = loop._ready = _Runnable()
        queued = len(outer)
        while outer:
            ready.append(outer.popleft())
        if request:
            asyncio._leave_task(loop, request)
        try:
            yield
        finally:
            loop._ready = outer
            outer.extend([*ready.held_back, *ready])
            for _ in range(queued):  # the round that was under way expects this many callbacks
                loop.call_soon(int)
            if request:
                asyncio._enter_task(loop, request)

    def close(self) -> None:
        """It goes on."""


def choose(foreground: bool) -> OwnLoop | NotebooksLoop:
    if running := asyncio._get_running_loop():
        return NotebooksLoop(running)
    of_terminal = getattr(sys.modules.get("IPython.core.async_helpers"), "get_asyncio_loop", None)
    return NotebooksLoop(of_terminal()) if foreground and of_terminal else OwnLoop()
