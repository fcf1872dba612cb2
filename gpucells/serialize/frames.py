"""pandas shares memory between frames until one is written to, and a pickle loses track of which do."""

from __future__ import annotations

import sys
from typing import Any


class _Reader:
    """Stands for the frames that may share a block."""


_READER = _Reader()


def mark_shared(thing: Any) -> None:
    """If this holds a frame's blocks, have the next write to each make a copy first."""
    managers = sys.modules.get("pandas.core.internals.managers")
    if managers and issubclass(type(thing), getattr(managers, "BaseBlockManager", ())):
        for block in thing.blocks:
            if (readers := getattr(block, "refs", None)) is not None:
                readers.add_index_reference(_READER)
