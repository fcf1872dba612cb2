"""The widgets, for a page that has been reloaded.

It asks ipywidgets for them too, but that request queues behind every cell of a Run All.
"""

from __future__ import annotations

from typing import Any

from gpucells.model.faults import survive
from gpucells.patching.patches import loaded

_ATTEMPTS = 3  # a task may open or close a widget meanwhile


def widget_states() -> dict[str, Any]:
    """By model id, as ipywidgets stores them in a notebook."""
    states: dict[str, Any] = {}
    if ipywidgets := loaded("ipywidgets"):
        for _ in range(_ATTEMPTS):
            if survive("list widgets", lambda: states.update(ipywidgets.Widget.get_manager_state()["state"])):
                break
    return states
