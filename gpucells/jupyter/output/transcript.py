"""A cell's messages, with clears and updates applied as a front end would apply them."""

from __future__ import annotations

import itertools
from typing import Any

Message = tuple[str, dict[str, Any]]
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Transcript:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._clear_pending = False

    def add(self, kind: str, content: dict[str, Any]) -> bool:
        """Return False for an update of a display that is not here."""
        if kind == "update_display_data":
            shown = [old for _, old in self.messages if old.get("transient") == content["transient"]]
            for old in shown:
                old.update(content)
            return bool(shown)
        clearing = kind == "clear_output"
        if not content["wait"] if clearing else self._clear_pending:
            self.messages.clear()
        self._clear_pending = clearing and content["wait"]
        if not clearing:
            self.messages.append((kind, dict(content)))
        return True


class Recording(Transcript):
    """For another run to show. Widgets will be gone by then, so only their text is kept."""

    MOST_MESSAGES = 2_000_000

    def add(self, kind: str, content: dict[str, Any]) -> bool:
        if _WIDGET in content.get("data", ()):
            content = content | {"data": {k: v for k, v in content["data"].items() if k != _WIDGET}}
        if not self.is_full and not super().add(kind, content):
            self.messages.append((kind, content))
        return True

    @property
    def is_full(self) -> bool:
        return len(self.messages) >= self.MOST_MESSAGES

    def joined(self) -> list[Message]:
        """With each run of writes to one stream as one message."""
        joined: list[Message] = []
        for name, run in itertools.groupby(self.messages, lambda message: message[1].get("name")):
            if name:
                joined.append(("stream", {"name": name, "text": "".join(each["text"] for _, each in run)}))
            else:
                joined += run
        return joined
