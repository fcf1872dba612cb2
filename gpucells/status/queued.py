"""What a task that queues for room waits for at this moment, and who holds that."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpucells.core import reasons
from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.model.units import size_text
from gpucells.scheduler.capacity import Resource, Shortage

_MOST_NAMED, _MOST_LISTED = 3, 12  # holders: on one line, and in `%gpuwhy`
_MOST_DEVICES = 2  # on one line
_LINES_A_SECOND = 50


class Holder(NamedTuple):
    who: str
    amount: float
    figure: str
    in_full: str = ""  # `who`, where there is room for more


class Reason(NamedTuple):
    line: str  # completes "waiting for"
    hint: str
    what: str  # the same without the holders, which `details` lists
    details: list[str]


class Queued:
    """Use it under the core's lock. All tasks that wait for one thing share one list of its holders."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._apart_from_tasks: dict[str, list[Holder]] = {}  # of memory, by device
        self._holders: dict[tuple[Resource, str], list[Holder]] = {}
        self._recent: dict[tuple[int, int], Reason | None] = {}
        self._recent_until = 0.0
        core.observers.append(self._holders.clear)

    def note_memory(self, apart_from_tasks: dict[str, list[Holder]]) -> None:
        self._apart_from_tasks = apart_from_tasks
        self._holders.clear()

    def reason(self, task: Task, with_details: bool) -> Reason | None:
        """Every line of a queue changes with each holder, so in a long one status lines change less often."""
        if with_details:
            return self._reason(task, with_details)
        if (now := time.monotonic()) > self._recent_until:
            self._recent, self._recent_until = {}, now + len(self._core.unfinished) / _LINES_A_SECOND
        if (key := (task.number, len(task.waits))) not in self._recent:
            self._recent[key] = self._reason(task, with_details)
        return self._recent[key]

    def _reason(self, task: Task, with_details: bool) -> Reason | None:
        if not (shortages := self._core.scheduler.shortages(task.number)):
            return None
        line = "; or for ".join(self._line(task, each) for each in shortages[:_MOST_DEVICES])
        if rest := len(shortages[_MOST_DEVICES:]):
            line += f"; or for room on {rest} more"
        what, hint = reasons.queued_for(shortages[0], task.spec, task.demand, is_now=True)
        details = [text for each in shortages for text in self._details(each)] if with_details else []
        return Reason(line, hint, what, details)

    def _line(self, task: Task, shortage: Shortage) -> str:
        if ahead := self._core.live.get(shortage.ahead or -1):
            return reasons.queued_behind(shortage, task.demand, reasons.label(ahead.cell.name))
        if not (holders := self._of(shortage)):
            return reasons.queued_for(shortage, task.spec, task.demand, is_now=True)[0]
        named = [f"{each.who} ({each.figure})" if each.figure else each.who for each in holders[:_MOST_NAMED]]
        named += [f"{len(holders) - _MOST_NAMED} more"] * (len(holders) > _MOST_NAMED)
        return reasons.held_by(shortage, task.demand, reasons.listed(named))

    def _details(self, shortage: Shortage) -> Iterator[str]:
        if ahead := self._core.live.get(shortage.ahead or -1):
            yield f"  On {shortage.device}, {reasons.label(ahead.cell.name)} goes first."
        elif holders := self._of(shortage):
            what = reasons.RESOURCES[shortage.resource].format(reasons.place(shortage.device))
            yield f"  Now holding {what}:"
            for each in holders[:_MOST_LISTED]:
                yield f"    {each.in_full or each.who}{f': {each.figure}' if each.figure else ''}"
            if rest := len(holders[_MOST_LISTED:]):
                yield f"    {rest} more"

    def _of(self, shortage: Shortage) -> list[Holder]:
        key = resource, device = shortage.resource, shortage.device
        if key not in self._holders:
            found = list(self._tasks(resource, device))
            found += self._apart_from_tasks.get(device, ()) if resource is Resource.MEMORY else ()
            self._holders[key] = sorted(found, key=lambda each: -each.amount)
        return self._holders[key]

    def _tasks(self, resource: Resource, device: str) -> Iterator[Holder]:
        """The items of a map are one holder."""
        core, held = self._core, self._core.scheduler.holders(resource, device)
        amounts, in_use, items = Counter[str](), Counter[str](), Counter[str]()
        for number, task in core.placed.items():
            meter = task.body.meter if task.body and resource is Resource.MEMORY else None
            used = meter.current_on(device) if meter else 0
            if amount := max(used, held.get(number, 0)):
                name = (task.cell.parent or task.cell).name
                amounts[name] += amount  # type: ignore[assignment]
                in_use[name] += used
                items[name] += task.cell.parent is not None
        for name, amount in amounts.items():
            count = items[name]
            who = (f"{count} item{'s' * (count > 1)} of " if count else "") + reasons.label(name)
            yield Holder(who, amount, _figure(resource, amount, in_use[name]))


def _figure(resource: Resource, amount: float, in_use: int) -> str:
    match resource:
        case Resource.MEMORY if amount > in_use:
            return f"{size_text(int(amount))} reserved, {size_text(in_use)} in use"
        case Resource.MEMORY:
            return size_text(in_use)
        case Resource.SHARE:
            return f"{float(amount):.3g}"
        case Resource.SMS:
            return f"{float(amount):.0%}"
    return ""
