"""Copies of what task cells show, for a page that has been reloaded and has lost it."""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any

from gpucells.core.task import Task
from gpucells.model.units import MIB, size_text

MOST_PER_CELL = 2 * MIB  # characters; beyond that the oldest output is dropped
MOST_IN_ALL = 32 * MIB  # beyond that whole cells are, finished ones first
MOST_CELLS = 1_000
_OVERHEAD = 100  # what an output counts for beside its content, so that empty ones are limited too
_OUTPUTS = frozenset({"stream", "display_data", "execute_result", "error"})
_DROPPED = f"[gpucells: earlier output was lost in a reload. {size_text(MOST_PER_CELL)} of a cell is kept.]\n"


@dataclass(eq=False, slots=True)
class _Output:
    kind: str
    content: dict[str, Any]
    size: int


def _size(content: dict[str, Any]) -> int:
    parts = [*content["data"].values(), content.get("metadata")] if "data" in content else content.values()
    return _OVERHEAD + sum(len(part if isinstance(part, str) else repr(part)) for part in parts)


def _display_id(content: dict[str, Any]) -> str | None:
    return (content.get("transient") or {}).get("display_id")


def _redraws_line(output: _Output) -> bool:
    return (
        output.kind == "stream" and output.content["text"][:1] == "\r" and "\n" not in output.content["text"]
    )


def _width(output: _Output) -> int:
    return max(map(len, output.content["text"].split("\r")))


class Recording:
    """One cell's outputs, with clears and updates applied."""

    def __init__(self, task: Task, cell_id: str) -> None:
        self.task = task
        self.cell_id = cell_id
        self.size = 0
        self.caught_by: set[str] = set()  # Output widgets, which show what they catch themselves
        self._outputs: deque[_Output] = deque()
        self.displays: dict[str, list[_Output]] = {}
        self.indexed: set[str] = set()  # the displays under which the recorder lists it
        self._clear_pending = False
        self._dropped = False

    def clear(self, wait: bool) -> None:
        self._clear_pending = wait
        if not wait:
            self._outputs.clear()
            self.displays.clear()
            self.size, self._dropped = 0, False

    def add(self, kind: str, content: dict[str, Any]) -> None:
        if self._clear_pending:
            self.clear(wait=False)
        if kind == "stream" and len(content["text"]) > MOST_PER_CELL // 2:
            self.clear(wait=False)
            content, self._dropped = content | {"text": content["text"][-MOST_PER_CELL // 2 :]}, True
        new = _Output(kind, content, _size(content))
        if self._outputs and _redraws_line(new) and _redraws_line(last := self._outputs[-1]):
            # Or a progress bar would push everything else out.
            if last.content["name"] == content["name"] and _width(last) <= _width(new):
                self.size -= self._outputs.pop().size
        self._outputs.append(new)
        self.size += new.size
        if display_id := _display_id(content):
            self.displays.setdefault(display_id, []).append(new)
        self._trim()

    def update(self, display_id: str, content: dict[str, Any]) -> None:
        for output in self.displays.get(display_id, ()):
            size = _size(content)
            self.size += size - output.size
            output.content, output.size = output.content | content, size
        self._trim()

    def _trim(self) -> None:
        while self._outputs and self.size > MOST_PER_CELL:
            oldest = self._outputs.popleft()
            self.size -= oldest.size
            self._dropped = True
            if display_id := _display_id(oldest.content):
                self.displays[display_id].remove(oldest)
                if not self.displays[display_id]:
                    del self.displays[display_id]

    def messages(self) -> list[tuple[str, dict[str, Any]]]:
        """The fewest messages that bring an empty cell to this state."""
        messages: list[tuple[str, dict[str, Any]]] = []
        if self._dropped:
            messages.append(("stream", {"name": "stderr", "text": _DROPPED}))
        for stream, outputs in itertools.groupby(self._outputs, lambda output: output.content.get("name")):
            if stream:
                text = "".join(output.content["text"] for output in outputs)
                messages.append(("stream", {"name": stream, "text": text}))
            else:
                messages.extend((output.kind, output.content) for output in outputs)
        if self._clear_pending:
            messages.append(("clear_output", {"wait": True}))
        return messages


class Recorder:
    """Files outgoing messages under the requests that they answer, as a page does. Not thread-safe."""

    def __init__(self) -> None:
        self.recordings: dict[str, Recording] = {}  # by request, oldest first
        self._size = 0
        self._showing: dict[str, set[Recording]] = {}  # by the id of a display: who has shown it

    def begin(self, request_id: str, cell_id: str, task: Task) -> None:
        if request_id in self.recordings:  # one cell can submit several tasks
            self.recordings[request_id].task = task
        else:
            self.recordings[request_id] = Recording(task, cell_id)
            self._evict()

    def forget(self, cell_id: str) -> None:
        for request_id in [key for key, each in self.recordings.items() if each.cell_id == cell_id]:
            self._drop(request_id)

    def note(self, request_id: str | None, kind: str, content: dict[str, Any]) -> None:
        display_id = _display_id(content)
        for each in self._showing.get(display_id or "", ()):  # any cell may update a display
            before = each.size
            each.update(display_id or "", content)
            self._size += each.size - before
        if recording := self.recordings.get(request_id or ""):
            before = recording.size
            self._file(recording, kind, content)
            self._size += recording.size - before
            if display_id in recording.displays:
                self._showing.setdefault(display_id, set()).add(recording)
                recording.indexed.add(display_id)
            if len(recording.indexed) > 2 * len(recording.displays) + 16:
                self._unindex(recording, recording.indexed - recording.displays.keys())
        self._evict()

    def _file(self, recording: Recording, kind: str, content: dict[str, Any]) -> None:
        if kind == "comm_msg":
            match content:
                case {"comm_id": widget, "data": {"method": "update", "state": {"msg_id": catching}}}:
                    (recording.caught_by.add if catching else recording.caught_by.discard)(widget)
        elif recording.caught_by:
            return
        elif kind == "clear_output":
            recording.clear(content["wait"])
        elif kind in _OUTPUTS:
            recording.add(kind, content)

    def _evict(self) -> None:
        recordings = self.recordings
        while recordings and (self._size > MOST_IN_ALL or len(recordings) > MOST_CELLS):
            finished = (key for key, each in recordings.items() if each.task.ended_at)
            self._drop(next(finished, None) or next(iter(recordings)))

    def _drop(self, request_id: str) -> None:
        recording = self.recordings.pop(request_id)
        self._size -= recording.size
        self._unindex(recording, recording.indexed.copy())

    def _unindex(self, recording: Recording, display_ids: set[str]) -> None:
        recording.indexed -= display_ids
        for display_id in display_ids:
            self._showing[display_id].remove(recording)
            if not self._showing[display_id]:
                del self._showing[display_id]
