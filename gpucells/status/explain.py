"""A task's snapshot, with the story that `%gpuwhy` tells."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

from gpucells.core import advice, reasons
from gpucells.core.reasons import place
from gpucells.core.task import Task
from gpucells.model import free_threading, slice_names
from gpucells.model.devices import needs_worker
from gpucells.model.snapshots import State, TaskInfo
from gpucells.model.spec import CPU, WORKER_BACKENDS
from gpucells.model.units import size_option, size_text
from gpucells.status import blockers
from gpucells.status.queued import Queued, Reason

_ROUTES = {
    "peer": "directly",
    "host": "through host memory",
    "device": "within the GPU",
    "network": "over the network",
}
_ENOUGH_POLLS = 5


def snapshot(task: Task, queued: Queued, with_why: bool = True) -> TaskInfo:
    """Under the core's lock."""
    waiting = blockers.waiting_part(task)
    wait, reason, what, hint = waiting.current_wait, None, None, None
    if wait:
        reason = queued.reason(waiting, with_why) if wait.is_for_room else None
        what, hint = (reason.line, reason.hint) if reason else (wait.what, wait.hint)
        what += f" (line {wait.line})" if wait.line else ""
    return TaskInfo(
        name=task.spec.name,
        state=task.state,
        device=", ".join(task.devices),
        why=slice_names.in_text("\n".join(_story(task, reason))) if with_why else "",
        waiting_for=what and slice_names.in_text(what),
        hint=hint or None,
        error=task.error,
        attempts=task.attempts,
        cached=task.cached,
        submitted_at=task.submitted_at,
        started_at=task.started_at,
        ended_at=task.ended_at,
        peak_bytes=_peak(task),
        transfers=tuple(task.transfers),
        progress=task.progress,
    )


def _peak(task: Task) -> int | None:
    body = task.body
    running = (
        [each for each in (task, *body.items.values()) if each.slot and each.device != CPU] if body else []
    )
    peaks = [each.body.meter.peak for each in running if each.body and each.body.meter]
    return max(peaks if task.usage.peak is None else [*peaks, task.usage.peak], default=None)


def _story(task: Task, queued: Reason | None) -> Iterator[str]:
    headline = f"T{reasons.label(task.spec.name)[1:]}: {task.state}"
    if task.started_at is not None:
        elapsed = (task.ended_at or time.time()) - task.started_at
        places = ", ".join(map(place, task.devices))
        if task.state.finished and not task.demand.share and task.usage.touched_gpu is False:
            places = place(CPU)
        headline += f", {elapsed:.2f} s"
        if (
            task.default_gpu is not None or not task.foreground
        ):  # else it may have been the first to use a GPU
            workers = " in workers" if task.spec.fans_out else " in a worker"
            headline += f"{workers if _used_workers(task) else ''} on {places}"
    yield headline + "."
    if task.error:
        yield task.error
    yield from blockers.story(task, queued)
    yield from _copies(task)
    yield from _memory(task)
    if task.state.finished and task.attempts and not task.cached:
        yield from _times(task)
    yield from _overlap(task)
    yield from task.notes
    yield from blockers.way_out(task)


def _used_workers(task: Task) -> bool:
    by_choice = task.spec.backend in WORKER_BACKENDS and not task.foreground
    return by_choice or any(map(needs_worker, task.usage.devices.copy()))


def _copies(task: Task) -> Iterator[str]:
    sizes: Counter[tuple[str, str, str, str]] = Counter()
    for each in task.transfers:
        sizes[each.name, each.source, each.target, each.route] += each.nbytes
    for (name, source, target, route), size in sizes.items():
        way = "" if CPU in (source, target) and route == "host" else f", {_ROUTES[route]}"
        yield f"It copied {size_text(size)} of `{name}` from {place(source)} to {place(target)}{way}."
    if not sizes and task.state is State.DONE:
        yield "No input was copied."


def _memory(task: Task) -> Iterator[str]:
    peak, wanted = _peak(task), task.spec.resources
    if task.default_gpu is None:
        given = {
            "--mem": wanted.memory,
            "--mem-limit": wanted.memory_limit,
            "--sms": wanted.sms,
            "--device": wanted.device,
            "--mig": wanted.mig,
        }
        if ignored := [option for option, value in given.items() if value not in (None, CPU)]:
            yield f"There is no GPU, so {', '.join(ignored)} had no effect."
    if not peak:
        return
    reserved = (task.slot or task.demand.slots[0]).memory
    line = f"{'Its largest item' if task.spec.fans_out else 'It'} peaked at {size_text(peak)}"
    if wanted.memory and peak > reserved:
        yield f"{line}, over its --mem of {size_text(reserved)}. Reserve `--mem {size_option(peak)}`."
    elif reserved:
        source = "its --mem" if wanted.memory else "its last run's peak"
        yield f"{line}, and had reserved {source} of {size_text(reserved)}."
    else:
        yield line + "."


def _times(task: Task) -> Iterator[str]:
    usage = task.usage
    summed = ", summed over its items" if task.spec.fans_out else ""
    what = "Python and GPU work" if usage.peak and _used_workers(task) else "Python"
    yield f"Its {what} ran for {usage.python:.2f} s{summed}, {usage.processor:.2f} s of that on a core."
    if usage.peak is None:
        return
    if usage.touched_gpu is False:
        if task.demand.share:
            yield (
                'It did not use the GPU that it reserved. Create its tensors on "cuda", or add `--gpus 0` to '
                "free its share."
            )
        return
    if usage.peak and not task.demand.share:
        yield "It used the GPU, though `--gpus 0` reserved no share of it."
    if _used_workers(task):  # their streams cannot be watched from here
        return
    if usage.polls >= _ENOUGH_POLLS:
        busy = usage.busy_polls / usage.polls
        verdict = (
            " Python, not the GPU, set its pace." if busy < 0.3 and usage.drain < 0.1 * usage.python else ""
        )
        yield f"Its stream had work for about {busy * usage.python + usage.drain:.2f} s.{verdict}"
    if usage.drain >= 0.01:
        yield f"The GPU worked on for {usage.drain:.2f} s after its Python had ended."
    elif usage.polls < _ENOUGH_POLLS:
        yield "The GPU had finished when its Python ended."


def _overlap(task: Task) -> Iterator[str]:
    """Why running beside others did not help, and what would."""
    usage = task.usage
    if blockers.is_noticeable(usage.in_turns, task):
        way = "`--backend process` gives a task a GIL of its own; larger"
        yield (
            f"For {usage.in_turns:.2f} s it was bound by Python, and so was another cell. They took turns at "
            f"the GIL, so overlap saved no time. {way if advice.could_use_worker(task) else 'Larger'} "
            "batches leave the GIL free for longer."
        )
        if not free_threading.FREE_THREADED:
            yield "On free-threaded Python they would run in parallel: see `gpucells doctor`."
    is_beside_others = task.attempts and not (task.foreground or task.cached or _used_workers(task))
    if is_beside_others and (cause := free_threading.gil_turned_on_by()):
        yield (
            f"{cause} has turned the GIL on, so only one cell runs Python at a time. `gpucells add-kernel` "
            "adds a kernel that keeps it off."
        )
    if blockers.is_noticeable(usage.for_autocast, task):
        way = ", or add `--backend process`" * advice.could_use_worker(task)
        yield (
            f"For {usage.for_autocast:.2f} s it waited for other cells to leave `autocast`, whose cache of "
            f"weights they all share. Keep those blocks to one forward pass{way}."
        )
    if blockers.is_noticeable(usage.short_of_cores, task):
        yield (
            f"For {usage.short_of_cores:.2f} s every core was busy, and it got less than one. More tasks at "
            "once gain nothing then; `GPUCells.max_parallel` lets the first ones finish sooner."
        )
    if usage.shared_polls >= max(_ENOUGH_POLLS, 0.8 * usage.polls):
        yield (
            "The GPU set its pace, and other tasks were using it too. Overlap helps only as far as their "
            "kernels leave room; `--device any` spreads tasks over the GPUs."
        )
