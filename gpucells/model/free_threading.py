"""Whether this Python can run without the GIL, and whether it does."""

from __future__ import annotations

import re
import sys
import sysconfig

FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_WARNING = re.compile(r"GIL\) has been enabled to load module '([\w.]+)'")


def has_gil() -> bool:
    """On a free-threaded build an import can turn it on at any time."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def gil_turned_on_by() -> str | None:
    """What brought the GIL back to a free-threaded build, as the subject of a sentence."""
    if not (FREE_THREADED and has_gil()):
        return None
    if getattr(sys.flags, "gil", None):
        return "`PYTHON_GIL=1` or `-X gil=1`"
    # Only Python's warning names the module. Unless it was ignored, it is listed so as not to be repeated.
    shown = vars(sys.modules["importlib._bootstrap"]).get("__warningregistry__", {})
    found = _WARNING.search(str(list(shown)))
    return f"Importing `{found[1]}`" if found else "An import"
