"""Which notebook a kernel serves. Jupyter does not say, but each front end leaves a trace."""

from __future__ import annotations

import os
from typing import Any


def notebook_path(namespace: dict[str, Any]) -> str:
    """Its file, or else the folder that the kernel works in."""
    traces = (
        os.environ.get("GPUCELLS_NOTEBOOK"),
        namespace.get("__vsc_ipynb_file__"),
        os.environ.get("JPY_SESSION_NAME"),
    )
    known = (trace for trace in traces if isinstance(trace, str) and trace.endswith(".ipynb"))
    return os.path.realpath(next(known, "."))
