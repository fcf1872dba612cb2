"""Keep the warning filters whole when libraries use `catch_warnings` in several cells at once.

Each block puts back what it found. If an earlier one ends first, the later would put back the earlier one's
filters for good. So the earlier one hands on what it found instead.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from typing import Any

from gpucells.model import forks
from gpucells.patching.patches import Patches

_FOUND = ("_filters", "_showwarning", "_showwarnmsg_impl")
# As on free-threaded Python. Each cell then has its own filters, but `showwarning` is still the process's.
_BY_CONTEXT = getattr(sys.flags, "context_aware_warnings", False)


def mend_catch_warnings(patches: Patches) -> None:
    catcher: Any = warnings.catch_warnings
    plain_enter, plain_exit = catcher.__enter__, catcher.__exit__
    lock = forks.rlock()
    blocks: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # the open ones, oldest first

    def enter(self: Any) -> Any:
        with lock:
            log = plain_enter(self)
            blocks[self] = None
            return log

    def leave(self: Any, *error: Any) -> None:
        with lock:
            order = list(blocks)
            later = order[order.index(self) + 1 :] if self in order else []
            blocks.pop(self, None)
            if later:
                vars(later[0]).update({name: vars(self)[name] for name in _FOUND if name in vars(self)})
                self._showwarning = warnings.showwarning
            if _BY_CONTEXT or not later:
                plain_exit(self, *error)

    patches.set(catcher, "__enter__", enter)
    patches.set(catcher, "__exit__", leave)
