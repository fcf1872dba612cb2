"""Let two cells import transformers at once.

Each of its packages ends by putting a lazy module in its own place in `sys.modules`. A thread that was
waiting for that import is handed the first module, which has none of the names.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from gpucells.patching import table
from gpucells.patching.patches import Patches


def forward_to_lazy_modules(patches: Patches) -> None:
    patches.when_supported(
        table.LAZY_MODULES, lambda imports: patches.wrap(imports._LazyModule, "__init__", _forward)
    )


def _forward(initialise: Callable[..., None], lazy: Any, /, *args: Any, **kwargs: Any) -> None:
    initialise(lazy, *args, **kwargs)
    first = sys.modules.get(lazy.__name__)
    if first is not None and type(first) is not type(lazy):
        vars(first).update(__getattr__=functools.partial(getattr, lazy), __dir__=lazy.__dir__)
