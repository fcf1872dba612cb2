"""The cells that `--cache` refuses: skipping them would skip something that is not a result."""

from __future__ import annotations

from gpucells.model import paths
from gpucells.model.claims import Claims
from gpucells.model.errors import BadRequest

# `model.to(device)`, or a `pop` from a batch of a data set, mostly leaves their objects as they were.
_SELDOM_CHANGED = ("transformers", "sentence_transformers", "datasets")


class Uncacheable(Exception):
    """The task runs, and nothing is stored. Its text completes "..., because"."""


def refuse_side_effects(claims: Claims) -> None:
    """A change that is only assumed is checked after the run."""
    for touch in claims.changes:
        packages = {str(cls.__module__).partition(".")[0] for cls in touch.region.types}
        may_be_none = not (claims.backward or packages.isdisjoint(_SELDOM_CHANGED))
        if touch.region and not (touch.assumed or may_be_none):
            raise BadRequest(
                f"--cache cannot be used on this cell, because it changes `{touch.variable}` in place, and a "
                f"hit would skip that. Make a new value instead, or add `--copy {touch.variable}` if the "
                "change need not last."
            )
    for pattern in sorted(claims.files_written):
        what = "a file" if pattern == paths.WILDCARD else f"the file {paths.shown(pattern)}"
        raise BadRequest(
            f"--cache cannot be used on this cell, because it writes {what}, and a hit would skip that. "
            "Write it in a cell of its own."
        )
