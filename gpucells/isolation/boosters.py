"""Let cells share an XGBoost matrix or booster, which fill caches of their own as they are used."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches


class Boosters:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        self._guard = forks.lock()
        self._locks = weakref.WeakValueDictionary[int, Any]()  # by handle
        patches.when_imported("xgboost", self._patch)

    def _patch(self, xgboost: Any) -> None:
        plain = xgboost.train

        def train(*args: Any, **options: Any) -> Any:
            return self._train(plain, *args, **options)

        for owner, name in table.XGBOOST_CACHES.places():
            if name == "train":
                self._patches.set(owner, name, train)
            else:
                self._patches.wrap(owner, name, self._call)

    def _call(self, function: Callable[..., int], *args: Any) -> int:
        """One round or prediction. The user's objectives and callbacks run between those."""
        with self._holding(args):
            return function(*args)

    def _train(self, train: Callable[..., Any], params: Any, dtrain: Any, *args: Any, **options: Any) -> Any:
        """`approx` may keep the bins of its first round in the matrix, and could not make them again."""
        settings = dict(params or ())
        keeps_bins = settings.get("tree_method") == "approx" or "updater" in settings
        matrices = [dtrain, *(each for each, _ in options.get("evals") or ())] if keeps_bins else []
        with self._holding(getattr(each, "handle", None) for each in matrices):
            return train(params, dtrain, *args, **options)

    @contextlib.contextmanager
    def _holding(self, args: Iterable[object]) -> Iterator[None]:
        with self._guard:
            locks = [self._locks.setdefault(handle, forks.rlock()) for handle in sorted({*_handles(args)})]
        with contextlib.ExitStack() as held:
            for lock in locks:
                held.enter_context(lock)
            yield


def _handles(args: Iterable[object]) -> Iterator[int]:
    for each in args:
        if isinstance(each, ctypes.c_void_p) and each.value:
            yield each.value
        elif isinstance(each, ctypes.Array) and isinstance(each, ctypes.c_void_p * len(each)):
            yield from filter(None, each)
