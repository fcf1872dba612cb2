"""The versions of installed packages, without importing them."""

from __future__ import annotations

import contextlib
from importlib import metadata


def installed(*distributions: str) -> str | None:
    """The version of the first of these that is installed."""
    for name in distributions:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None
