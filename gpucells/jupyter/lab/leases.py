"""Sampling for as long as some page says that it is looking."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from gpucells.jupyter.dashboard.sampler import Sampler
from gpucells.model import forks
from gpucells.model.overview import Overview


class _Lease(NamedTuple):
    until: float
    subshell: threading.Thread | None

    def is_over(self, can_hear: bool) -> bool:
        if self.subshell and not self.subshell.is_alive():
            return True
        return can_hear and self.until < time.monotonic()


class Leases:
    """A page that crashes or goes offline says no goodbye, so each must keep renewing its lease."""

    def __init__(
        self, sampler: Sampler, listener: Callable[[Overview], None], can_hear: Callable[[], bool]
    ) -> None:
        self._sampler = sampler
        self._listener = listener
        self._can_hear = can_hear
        self._lock = forks.lock()
        self._by_page: dict[str, _Lease] = {}
        self._unsubscribe: Callable[[], None] | None = None

    def grant(self, page: str, seconds: float, subshell: threading.Thread | None = None) -> None:
        """The lease also ends with `subshell`, which a page deletes as its goodbye."""
        with self._lock:
            self._by_page[page] = _Lease(time.monotonic() + seconds, subshell)
            self._unsubscribe = self._unsubscribe or self._sampler.subscribe(self._on_sample)

    def end(self, *pages: str) -> None:
        with self._lock:
            self._end(pages)

    def end_all(self) -> None:
        with self._lock:
            self._end(tuple(self._by_page))

    def _end(self, pages: tuple[str, ...]) -> None:
        for page in pages:
            self._by_page.pop(page, None)
        if not self._by_page and self._unsubscribe:
            self._unsubscribe()
            self._unsubscribe = None

    def _on_sample(self, overview: Overview) -> None:
        self._listener(overview)
        can_hear = self._can_hear()
        with self._lock:
            self._end(tuple(page for page, lease in self._by_page.items() if lease.is_over(can_hear)))
