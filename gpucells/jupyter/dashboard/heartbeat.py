"""Has a dashboard say that it is no longer live, which a kernel that has died cannot tell it.

The notice is always there, hidden for a while by an animation, which each new one starts again.
"""

from __future__ import annotations

import math
import time
from typing import Any

import ipywidgets

from gpucells.jupyter.status_lines import clock_time

_EVERY, _OVERDUE = 10, 30  # seconds

# ipywidgets gives its views that last class at a restart, and the JupyterLab extension does at a crash.
STYLESHEET = f"""
.gc-dash {{ position: relative; }}
.gc-dash > .gc-heartbeat {{ position: static; }}
.gc-dash .gc-overdue {{
  position: absolute; inset: 0; z-index: 1; padding: 12px 16px; font-weight: 600; pointer-events: none;
  background: linear-gradient(var(--gc-paper) 48px, color-mix(in srgb, var(--gc-paper) 75%, #0000) 0);
  visibility: hidden; animation: gc-appear 0s {_OVERDUE}s forwards;
}}
@keyframes gc-appear {{ to {{ visibility: visible; }} }}
.gc-dash .gc-disconnected {{ display: none; padding-top: 12px; }}
.gc-dash.jupyter-widgets-disconnected .gc-disconnected {{ display: block; }}
.gc-dash.jupyter-widgets-disconnected > :not(.gc-heartbeat),
.gc-dash.jupyter-widgets-disconnected .gc-overdue,
.gc-dash.jupyter-widgets-disconnected::before,
.gc-dash .jupyter-widgets-disconnected::before {{ display: none; }}
"""


class Heartbeat:
    def __init__(self, layout: Any) -> None:
        self.widget = ipywidgets.HTML(layout=layout, _dom_classes=["gc-heartbeat"])
        self._sent_at = -math.inf

    def beat(self) -> None:
        if time.monotonic() - self._sent_at >= _EVERY:
            self._sent_at = time.monotonic()
            self.widget.value = (
                f'<div class="gc-overdue">Disconnected, or the kernel is not answering. This is how things '
                f"stood at about {clock_time()}.</div>"
                '<div class="gc-disconnected"><b>Disconnected.</b> The kernel has stopped or restarted, and '
                "its tasks ended with it. Run this cell again for a new dashboard.</div>"
            )
