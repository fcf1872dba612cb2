"""Let cells fit scikit-learn's estimators at once, despite what it and joblib keep once per process."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from gpucells.model import forks
from gpucells.model.context import current_task
from gpucells.patching import table
from gpucells.patching.patches import Patches, subclass

_KEEP_SEED = -1  # for libsvm
_DRAWS = {  # whether a call of the solver does, which in libsvm depends on `probability`
    "train_wrap": lambda args, kwargs: True,
    "fit": lambda args, kwargs: kwargs.get("probability", True),
    "libsvm_sparse_train": lambda args, kwargs: len(args) != 21 or args[18],
}


class Estimators:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches
        patches.when_imported("sklearn.svm._base", self._lock_generators)
        patches.when_supported(table.BLAS_LIMIT, self._share_limit)
        patches.when_supported(table.JOBLIB_POOLS, self._separate_pools)

    def _lock_generators(self, svm: Any) -> None:
        """liblinear and libsvm each seed one C generator, then draw from it without the GIL."""
        for module, name in table.SVM_SOLVERS.places():
            self._lock_solver(module, name, _DRAWS[name])

    def _lock_solver(self, module: Any, name: str, draws: Any) -> None:
        solver, lock = getattr(module, name), forks.lock()

        def solve(*args: Any, **kwargs: Any) -> Any:
            if draws(args, kwargs):
                with lock:
                    return solver(*args, **kwargs)
            if kwargs:
                return solver(*args, **kwargs | {"random_seed": _KEEP_SEED})
            return solver(*args[:-1], _KEEP_SEED)

        self._patches.set(module, name, solve)

    def _share_limit(self, parallel: Any) -> None:
        """Of two calls that limit BLAS to one thread, the later would put the limit back for good."""
        controller = parallel.ThreadpoolController
        lock, users, undo = forks.lock(), set[object](), contextlib.ExitStack()

        @contextlib.contextmanager
        def limit(self: Any, **limits: Any) -> Iterator[None]:
            user = object()
            try:
                with lock:
                    if not users:
                        undo.enter_context(controller.limit(self, **limits))
                    users.add(user)
                yield
            finally:
                with lock:
                    users.discard(user)
                    if not users:
                        undo.close()

        self._patches.set(parallel, "ThreadpoolController", subclass(controller, {"limit": limit}))
        self._patches.set(parallel, "_threadpool_controller", None)
        self._patches.on_undo(lambda: setattr(parallel, "_threadpool_controller", None))

    def _separate_pools(self, backends: Any) -> None:
        """A `Parallel` call that fails, or has other options, shuts down the one pool of processes."""
        places = [
            (sys.modules["joblib.executor"], "_executor_args"),
            (sys.modules["joblib.externals.loky.reusable_executor"], "_executor"),
        ]
        get_shared, lock, own = backends.get_memmapping_executor, forks.rlock(), threading.local()

        def exchange(values: list[Any]) -> list[Any]:
            previous = [getattr(*place) for place in places]
            for (module, name), value in zip(places, values, strict=True):
                setattr(module, name, value)
            return previous

        def get(*args: Any, **kwargs: Any) -> Any:
            task = current_task()
            with lock:
                if task is None or task.foreground:
                    return get_shared(*args, **kwargs)
                shared = exchange(getattr(own, "pool", [None, None]))
                try:
                    return get_shared(*args, **kwargs)
                finally:
                    own.pool = exchange(shared)

        self._patches.set(backends, "get_memmapping_executor", get)
