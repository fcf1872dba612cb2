"""The outputs that JupyterLab would save for each cell, kept as messages so that nbval can read them."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

Message = dict[str, Any]

_OUTPUTS = frozenset({"stream", "display_data", "execute_result", "error"})
_STATUS_LINE = '<div class="gpucells-status"'


class Outputs:
    def __init__(self) -> None:
        self._shown: defaultdict[str, list[Message]] = defaultdict(list)  # by request id
        self._clear_before_next: set[str] = set()
        self._displays: defaultdict[str, list[Message]] = defaultdict(list)  # by display id
        self._status_lines: set[str] = set()
        self._caught: dict[str, str] = {}  # the request whose output each Output widget is catching

    def of(self, request: str) -> list[Message]:
        return [each for each in self._shown[request] if _display_id(each) not in self._status_lines]

    def may_be_updated(self, request: str) -> bool:
        return any(map(_display_id, self.of(request)))

    def absorb(self, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        request = message["parent_header"].get("msg_id")
        if display_id := _display_id(message):
            self._update(display_id, message)
        if kind == "comm_msg":
            self._follow_widget(content)
        elif request in self._caught.values() or display_id in self._status_lines:
            return
        elif kind == "clear_output" and content["wait"]:
            self._clear_before_next.add(request)
        elif kind == "clear_output":
            self._clear(request)
        elif kind in _OUTPUTS:
            if request in self._clear_before_next:
                self._clear(request)
            self._shown[request].append(message)
            if display_id:
                self._displays[display_id].append(message)

    def _clear(self, request: str) -> None:
        self._shown[request].clear()
        self._clear_before_next.discard(request)

    def _update(self, display_id: str, message: Message) -> None:
        data, metadata = message["content"]["data"], message["content"]["metadata"]
        # A task's line may be emptied just after the task ends, so it is also known by its markup.
        emptied = message["msg_type"] == "update_display_data" and not data
        if emptied or str(data.get("text/html")).startswith(_STATUS_LINE):
            self._status_lines.add(display_id)
        for shown in self._displays[display_id]:
            shown["content"].update(data=data, metadata=metadata)

    def _follow_widget(self, content: dict[str, Any]) -> None:
        match content["data"]:
            case {"method": "update", "state": {"msg_id": str(request)}}:
                self._caught[content["comm_id"]] = request


def _display_id(message: Message) -> str | None:
    return (message["content"].get("transient") or {}).get("display_id")
