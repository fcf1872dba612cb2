"""Let cells plot with plotly and seaborn at once, by locking the calls that touch what all figures share."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from gpucells.model import forks
from gpucells.patching import table
from gpucells.patching.patches import Patches


def guard(patches: Patches) -> None:
    patches.when_supported(table.PLOTLY_TEMPLATES, lambda express: _lock_templates(patches, express))
    patches.when_supported(table.SEABORN_GRIDS, lambda grids: _lock_layout(patches, grids))


def _lock_templates(patches: Patches, express: Any) -> None:
    """A template builds its traces when first read. In older releases a second reader replaces them."""
    lock = forks.rlock()

    def read(original: Any, *args: Any, **kwargs: Any) -> Any:
        with lock:
            return original(*args, **kwargs)

    patches.wrap(express._core, "apply_default_cascade", read)


def _lock_layout(patches: Patches, grids: Any) -> None:
    """A grid turns `figure.autolayout` off while it makes its figure, and then puts back what it found."""
    lock, disable = forks.rlock(), grids._disable_autolayout

    @contextlib.contextmanager
    def without_layout() -> Iterator[None]:
        with lock, disable():
            yield

    def make(original: Any, *args: Any, **kwargs: Any) -> None:
        with lock:
            original(*args, **kwargs)

    patches.set(grids, "_disable_autolayout", without_layout)
    patches.wrap(sys.modules["matplotlib.figure"].Figure, "__init__", make)
