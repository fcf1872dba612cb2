"""Loading and unloading. There is one session per process."""

from __future__ import annotations

from typing import Any

from gpucells.jupyter import reports
from gpucells.jupyter.lab import comm
from gpucells.jupyter.magics import commands, misplaced
from gpucells.jupyter.session import Session

session: Session | None = None


def load(shell: Any) -> None:
    global session
    if session is None:
        session = Session(shell)
        commands.register(session)
        misplaced.explain(shell, session.patches)
        comm.link(session)
        reports.link(session)


def unload() -> None:
    global session
    if session is not None:
        session.close()
        session = None
