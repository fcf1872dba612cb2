"""Copies of what tasks and the cells beside them show, for a page that has been reloaded and has lost it."""

from __future__ import annotations

import time

from gpucells.core.task import Task
from gpucells.model.outputs import Content, Message, Output, OutputArea, Page, display_id
from gpucells.model.units import MIB, size_text

MOST_PER_CELL = 2 * MIB  # characters; beyond that the oldest output is dropped
MOST_IN_ALL = 32 * MIB  # beyond that whole cells are, finished ones first, and of those plain ones
MOST_CELLS = 1_000
_OVERHEAD = 100  # what an output counts for beside its content, so that empty ones are limited too
_DROPPED = f"[gpucells: earlier output was lost in a reload. {size_text(MOST_PER_CELL)} of a cell is kept.]\n"


def _size(content: Content) -> int:
    parts = [*content["data"].values(), content.get("metadata")] if "data" in content else content.values()
    return _OVERHEAD + sum(len(part if isinstance(part, str) else repr(part)) for part in parts)


def _overwrites(new: Output, old: Output) -> bool:
    """As one frame of a progress bar does the last."""
    if not (new.kind == old.kind == "stream" and new.content["name"] == old.content["name"]):
        return False
    texts = old.content["text"], new.content["text"]
    if not all(text.startswith("\r") and "\n" not in text for text in texts):
        return False
    before, after = (max(map(len, text.split("\r"))) for text in texts)
    return before <= after


class Replay(OutputArea):
    """The latest outputs of one cell."""

    def __init__(self, cell_id: str, count: int, source: str) -> None:
        super().__init__()
        self.cell_id = cell_id
        self.count = count
        self.source = source
        self.tasks: list[Task] = []  # one cell can submit several
        self.answered_at: float | None = None
        self.size = 0
        self.dropped = False

    @property
    def ended_at(self) -> float | None:
        ends = [self.answered_at, *(task.ended_at for task in self.tasks)]
        return None if None in ends else max(filter(None, ends))

    def append(self, output: Output) -> None:
        if output.kind == "stream" and len(text := output.content["text"]) > MOST_PER_CELL // 2:
            self.clear()
            output.content["text"], self.dropped = text[-MOST_PER_CELL // 2 :], True
        if self.outputs and _overwrites(output, self.outputs[-1]):  # or it would push everything else out
            self.size -= self.outputs.pop().size
        super().append(output)
        self._measure([output])

    def update(self, content: Content) -> bool:
        found = super().update(content)
        self._measure(self.displays.get(display_id(content), []))
        return found

    def clear(self) -> None:
        super().clear()
        self.size, self.dropped = 0, False

    def messages(self) -> list[Message]:
        """The fewest that bring an empty cell to this state."""
        notice: Message = "stream", {"name": "stderr", "text": _DROPPED}
        clear: Message = "clear_output", {"wait": True}
        return [notice] * self.dropped + super().messages() + [clear] * bool(self.clear_pending)

    def _measure(self, changed: list[Output]) -> None:
        """Drop the oldest outputs, if these no longer leave room for them."""
        for output in changed:
            before, output.size = output.size, _size(output.content)
            self.size += output.size - before
        while self.outputs and self.size > MOST_PER_CELL:
            oldest = self.outputs.popleft()
            self.size -= oldest.size
            self.dropped = True
            if key := display_id(oldest.content):
                self.displays[key].remove(oldest)
                if not self.displays[key]:
                    del self.displays[key]


class Replays(Page[Replay]):
    """Not thread-safe."""

    def begin(self, request: str, replay: Replay, task: Task | None) -> None:
        self.areas.setdefault(request, replay).tasks += [task] if task else []
        self._evict()

    def answer(self, request: str) -> None:
        if area := self.areas.get(request):
            area.answered_at = time.time()

    def forget(self, cell_id: str) -> None:
        self.areas = {request: area for request, area in self.areas.items() if area.cell_id != cell_id}

    def file(self, request: str, kind: str, content: Content) -> None:
        super().file(request, kind, content)
        self._evict()

    def _evict(self) -> None:
        areas = self.areas
        while len(areas) > MOST_CELLS or sum([area.size for area in areas.values()]) > MOST_IN_ALL:
            finished = [request for request, area in areas.items() if area.ended_at]
            del areas[min(finished or areas, key=lambda request: bool(areas[request].tasks))]
