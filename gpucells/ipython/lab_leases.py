"""Sampling for as long as some page says that it is looking."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from gpucells.ipython.sampler import Sampler
from gpucells.model.overview import Overview


class Leases:
    """A page that crashes or goes offline says no goodbye, so each must keep renewing its lease."""

    def __init__(
        self, sampler: Sampler, listener: Callable[[Overview], None], can_hear: Callable[[], bool]
    ) -> None:
        self._sampler = sampler
        self._listener = listener
        self._can_hear = can_hear
        self._lock = threading.Lock()
        self._until: dict[str, float] = {}
        self._unsubscribe: Callable[[], None] | None = None

    def grant(self, page: str, seconds: float) -> None:
        with self._lock:
            self._until[page] = time.monotonic() + seconds
            self._unsubscribe = self._unsubscribe or self._sampler.subscribe(self._on_sample)

    def end(self, *pages: str) -> None:
        with self._lock:
            self._end(pages)

    def end_all(self) -> None:
        with self._lock:
            self._end(tuple(self._until))

    def _end(self, pages: tuple[str, ...]) -> None:
        for page in pages:
            self._until.pop(page, None)
        if not self._until and self._unsubscribe:
            self._unsubscribe()
            self._unsubscribe = None

    def _on_sample(self, overview: Overview) -> None:
        self._listener(overview)
        if self._can_hear():
            with self._lock:
                self._end(tuple(page for page, until in self._until.items() if until < time.monotonic()))
