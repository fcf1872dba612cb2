"""What a polars object holds in compiled code, where the garbage collector cannot show it."""

from __future__ import annotations

import contextlib
import re
from typing import Any

CLASSES = ("polars.DataFrame", "polars.Series", "polars.Expr", "polars.LazyFrame")
_MOST_COLUMNS = 256
_CALLS_PYTHON = re.compile(r"python|map|fold|reduce|cumulative_eval", re.I)  # in the text of a plan


def arrays(thing: Any, name: str) -> list[object] | None:
    """Views of the columns, which may be the memory of the arrays that made them. None if that is hidden."""
    if name == "polars.Expr":
        return None if "Series" in str(thing) else []
    if name == "polars.LazyFrame" or (name == "polars.DataFrame" and thing.width > _MOST_COLUMNS):
        return None
    views = []
    for column in thing.get_columns() if name == "polars.DataFrame" else [thing]:
        if column.dtype.is_numeric() or column.dtype.is_temporal() or column.dtype.is_nested():
            for chunk in column.get_chunks():
                with contextlib.suppress(RuntimeError):  # it is not laid out as an array
                    views.append(chunk.to_numpy(allow_copy=False))
    return views


def may_call_python(thing: Any, name: str) -> bool:
    if name not in ("polars.Expr", "polars.LazyFrame"):
        return False
    try:
        text = str(thing) if name == "polars.Expr" else thing.explain(optimized=False)
    except Exception:  # its files may be still to come
        return True
    return bool(_CALLS_PYTHON.search(re.sub(r'"[^"]*"', "", text)))
