"""What cells show, with clears and updates applied as a front end applies them."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

Content = dict[str, Any]
Message = tuple[str, Content]  # with its type

DISPLAYS = frozenset({"display_data", "update_display_data", "execute_result"})
KINDS = DISPLAYS | {"stream", "error", "clear_output"}  # the types of message that change what a cell shows


@dataclass(eq=False, slots=True)
class Output:
    kind: str
    content: Content
    size: int = 0  # set by an area that limits what it keeps


def display_id(content: Content) -> str:
    """Empty if it has none."""
    return (content.get("transient") or {}).get("display_id") or ""


class OutputArea:
    """One cell's outputs."""

    def __init__(self) -> None:
        self.outputs: deque[Output] = deque()
        self.displays: dict[str, list[Output]] = {}  # by id
        self.clear_pending = False

    def add(self, kind: str, content: Content) -> bool:
        """Return False for an update of a display that is not here."""
        if kind == "update_display_data":
            return self.update(content)
        clearing = kind == "clear_output"
        if not content["wait"] if clearing else self.clear_pending:
            self.clear()
        self.clear_pending = clearing and content["wait"]
        if not clearing:
            self.append(Output(kind, dict(content)))
        return True

    def append(self, output: Output) -> None:
        self.outputs.append(output)
        if key := display_id(output.content):
            self.displays.setdefault(key, []).append(output)

    def update(self, content: Content) -> bool:
        shown = self.displays.get(display_id(content), ())
        for output in shown:
            output.content.update(data=content["data"], metadata=content.get("metadata", {}))
        return bool(shown)

    def clear(self) -> None:
        self.outputs.clear()
        self.displays.clear()

    def messages(self) -> list[Message]:
        """The outputs, with each run of writes to one stream as one message."""
        joined: list[Message] = []
        for name, run in itertools.groupby(self.outputs, lambda output: output.content.get("name")):
            if name:
                joined.append(("stream", {"name": name, "text": "".join(o.content["text"] for o in run)}))
            else:
                joined += ((output.kind, output.content) for output in run)
        return joined


Area = TypeVar("Area", bound=OutputArea)


class Page(Generic[Area]):
    """Files each message under the request that it answers, however late it comes."""

    def __init__(self) -> None:
        self.areas: dict[str, Area] = {}  # by request
        self.default: Area | None = None  # for output of any other request
        self._catching: dict[str, str] = {}  # the request whose output each Output widget takes

    def file(self, request: str, kind: str, content: Content) -> None:
        match kind, content:
            case "comm_msg", {"comm_id": widget, "data": {"method": "update", "state": {"msg_id": caught}}}:
                self._catching.pop(widget, None)
                if caught:
                    self._catching[widget] = caught
        self.update(kind, content)
        if kind in KINDS and kind != "update_display_data" and not self.catchers(request):
            if area := self.areas.get(request, self.default):
                area.add(kind, content)

    def update(self, kind: str, content: Content) -> None:
        """Any cell may update a display, also by showing another with the same id."""
        if kind in DISPLAYS and (key := display_id(content)):
            for area in self.areas.values():
                if key in area.displays:
                    area.update(content)

    def catchers(self, request: str) -> list[str]:
        return sorted(widget for widget, caught in self._catching.items() if caught == request)
