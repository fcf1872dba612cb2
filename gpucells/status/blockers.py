"""The part of `%gpuwhy` about waits: those that happened, all that was behind them, and a line to paste."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator

from gpucells.core import advice, reasons
from gpucells.core.task import Blocker, Task, Wait
from gpucells.model.claims import Cause, Conflict
from gpucells.model.snapshots import State
from gpucells.status.queued import Reason

_MOST_LISTED = 12  # conflicts
_MOST_NAMED = 6  # tasks for each


def waiting_part(task: Task) -> Task:
    """A map waits when all of its items do, and then the first stands for it."""
    items = task.body.items.values() if task.body else ()
    return next(iter(items)) if items and all(item.current_wait for item in items) else task


def is_noticeable(seconds: float, task: Task) -> bool:
    return seconds >= max(0.1, 0.1 * task.usage.python)


def _waits(task: Task) -> list[tuple[str, Wait]]:
    waits = [*(("it", wait) for wait in task.waits), *task.item_waits]
    if (present := waiting_part(task).current_wait) and present is not task.current_wait:
        waits.append(("its next item", present))
    return waits


def _blockers(task: Task) -> list[Blocker]:
    """By line, and then by task. Until it has waited, only those that are still ahead of it."""
    found = list(task.blockers.values())
    if not _waits(task):
        found = [each for each in found if not (task.state.finished or each.cell.exited)]
    return sorted(found, key=lambda each: (each.line or 0, each.cell.number))


def story(task: Task, queued: Reason | None) -> Iterator[str]:
    """`queued` is its present wait for room, as things stand."""
    waits, given = _waits(task), {""}
    alike: dict[tuple[str, str, int | None], list[Wait]] = {}
    for who, wait in waits:  # in a queue, it is woken again and again
        alike.setdefault((who, wait.what, wait.line), []).append(wait)
    for (who, *_), same in alike.items():
        seconds, wait = sum((each.ended or time.monotonic()) - each.began for each in same), same[-1]
        verb = "waited" if wait.ended else "has been waiting"
        now = None if wait.ended else queued
        what, hint = (now.what, now.hint) if now else (wait.what, wait.hint)
        yield f"{_place(wait.line)}, {who} {verb} {seconds:.2f} s for {what}."
        if now:
            yield from now.details
        elif wait.held_by:
            yield f"  At first that was held by {wait.held_by}."
        if hint not in given:
            given.add(hint)
            yield f"  To avoid it: {hint}."
    if task.usage.item_waits > 1:
        yield f"{task.usage.item_waits} items waited in all."
    if not waits and task.state is not State.QUEUED:
        yield "It waited for nothing." if task.state.finished else "It has not waited for anything."
    yield from _others(task, {wait.what for _, wait in waits}, given)


def _others(task: Task, told: set[str], given: set[str]) -> Iterator[str]:
    groups: dict[Conflict, list[Blocker]] = {}
    for each in _with_generators_joined(_blockers(task), told):
        if _what(each) not in told:
            groups.setdefault(each.conflict, []).append(each)
    if groups:
        yield "Also in its way:" if told else "In its way:"
    for first, *rest in list(groups.values())[:_MOST_LISTED]:
        likewise = f" Likewise {_tasks(rest)}." if rest else ""
        yield f"  {_place(first.line)}: {_what(first)}.{likewise}"
        if not any(hint.startswith(first.hint) for hint in given):
            given.add(first.hint)
            yield f"    To avoid it: {first.hint}."
    if len(groups) > _MOST_LISTED:
        yield f"  And {_subjects([each[0] for each in list(groups.values())[_MOST_LISTED:]], most=None)}."
    if told and task.has_more_blockers:
        yield "In so long a queue, only the nearest tasks are listed."


def _with_generators_joined(blockers: list[Blocker], told: set[str]) -> Iterator[Blocker]:
    """Undescribed code may draw from every library, which is one blocker to the user."""
    drawing: dict[int, list[Blocker]] = {}
    for each in blockers:
        if each.conflict.cause is Cause.RANDOM and _what(each) not in told:
            drawing.setdefault(each.cell.number, []).append(each)
    for each in blockers:
        if each.conflict.cause is not Cause.RANDOM:
            yield each
        elif same := drawing.pop(each.cell.number, None):
            libraries = "`, `".join(sorted(one.conflict.subject for one in same))
            yield dataclasses.replace(same[0], conflict=Conflict(Cause.RANDOM, libraries))


def _place(line: int | None) -> str:
    return f"At line {line}" if line else "Before starting"


def _what(blocker: Blocker) -> str:
    return reasons.waiting_for(blocker.conflict, blocker.cell.name)


def _tasks(blockers: list[Blocker]) -> str:
    return reasons.listed([reasons.label(each.cell.name) for each in blockers], _MOST_NAMED)


def _subjects(blockers: list[Blocker], most: int | None) -> str:
    return reasons.listed([reasons.briefly(each.conflict, each.cell.name) for each in blockers], most)


def way_out(task: Task) -> Iterator[str]:
    """Never `--readonly`, which gpucells cannot vouch for, nor `--copy`, which drops a change."""
    spec, usage, left = task.spec, task.usage, _blockers(task)
    for_room = {wait.hint for _, wait in _waits(task) if wait.is_for_room}
    options: dict[str, str] = {}
    if any(each.conflict.cause is Cause.RANDOM for each in left) and spec.seed is None:
        left = [each for each in left if each.conflict.cause is not Cause.RANDOM]
        # Not one seed for all, with which several tasks would draw the same numbers.
        options[f"--seed {spec.count}"] = (
            "gives it random numbers of its own, so it and later cells get other ones than top to bottom"
        )
    lifted = [each for each in left if each.is_lifted_in_worker]
    is_slowed = is_noticeable(usage.in_turns, task) or is_noticeable(usage.for_autocast, task)
    if (lifted or is_slowed) and advice.could_use_worker(task):
        left = [each for each in left if not each.is_lifted_in_worker]
        states = [f"`{each.conflict.subject}`" for each in lifted if each.conflict.cause is Cause.STATE]
        own = reasons.listed(states, _MOST_NAMED) if states else ""
        options["--backend process"] = "runs it in a worker" + (
            f" with its own {own}, which may lack what earlier tasks set there" if own else ""
        )
    if reasons.LOWER_SHARE in for_room and not (spec.fans_out or "--gpus" in spec.line):
        for_room.remove(reasons.LOWER_SHARE)
        options["--gpus 0"] = "starts it without a share, so it competes with the running tasks"
    if not options:
        return
    yield from (f"`{option}` {effect}." for option, effect in options.items())
    still = [_subjects(left, _MOST_NAMED)] if left else []
    still += ["room"] * bool(for_room)
    if still:
        yield f"That lifts only some of its waits. It would still wait for {', and for '.join(still)}."
    yield "Paste this over the cell's first line:"
    yield " ".join(filter(None, ["%%gputask", spec.line, *options]))
