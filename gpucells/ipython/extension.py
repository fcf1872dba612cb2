"""Loading and unloading. There is one session per process."""

from __future__ import annotations

from typing import Any

from gpucells.ipython import lab, magics, misplaced, reports
from gpucells.ipython.session import Session

session: Session | None = None


def load(shell: Any) -> None:
    global session
    if session is None:
        session = Session(shell)
        magics.register(session)
        misplaced.explain(shell, session.patches)
        lab.link(session)
        reports.link(session)


def unload() -> None:
    global session
    if session is not None:
        session.close()
        session = None
