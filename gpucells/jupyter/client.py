"""What can be told about the front end from the request that it sent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from IPython.core.interactiveshell import InteractiveShell


@dataclass(frozen=True, slots=True)
class Request:
    message: dict[str, Any]  # empty in a terminal

    @classmethod
    def current(cls, shell: InteractiveShell) -> Request:
        get_parent = getattr(shell, "get_parent", None)
        return cls(dict(get_parent() or {}) if get_parent else {})

    @property
    def header(self) -> dict[str, Any]:
        return dict(self.message.get("header", {}))

    @property
    def cell_id(self) -> str | None:
        cell_id = self.message.get("metadata", {}).get("cellId")
        return cell_id if isinstance(cell_id, str) else None

    @property
    def from_runner(self) -> bool:
        """Whether one of gpucells' own runners sent it. They file late output, and nobody watches."""
        return bool(self.message.get("metadata", {}).get("gpucells"))

    @property
    def wants_reports(self) -> bool:
        return bool(self.message.get("metadata", {}).get("gpucells_reports"))

    @property
    def keeps_late_output(self) -> bool:
        """nbval, nbclient and papermill drop what arrives after a cell's reply, and none offers stdin."""
        return self.from_runner or bool(self.message.get("content", {}).get("allow_stdin", True))

    @property
    def ignores_updates(self) -> bool:
        """nbval applies neither `clear_output` nor display updates. Only it also keeps no history."""
        return not self.keeps_late_output and not self.message.get("content", {}).get("store_history", True)

    @property
    def shows_status(self) -> bool:
        return bool(self.message) and self.keeps_late_output and not self.from_runner


def send(shell: Any, request: Request, kind: str, content: dict[str, Any]) -> None:
    """Publish a message to the cell that made this request, from any thread."""
    publisher = shell.display_pub
    session = getattr(publisher, "session", None) or shell.kernel.session
    session.send(shell.kernel.iopub_socket, kind, content, request.header, ident=kind.encode())
