"""Why a cell waits or did not run, in the names that the user chose."""

from __future__ import annotations

from gpucells.analysis.libraries.catalog import catalog
from gpucells.core.failures import Failure
from gpucells.model.claims import HIDDEN_GRAPH, Cause, Conflict
from gpucells.model.spec import CPU, TaskSpec
from gpucells.model.units import size_text
from gpucells.scheduler.capacity import Resource, Shortage
from gpucells.scheduler.messages import Demand, Slot

_WAITS = {
    Cause.SETS: "`{subject}`, which {task} sets",
    Cause.GLOBAL: "{task}, in which a function reads `{subject}`, before setting it",
    Cause.BOTH_SET: "{task}, which also sets `{subject}`, a name that functions or classes depend on",
    Cause.CHANGES: "`{subject}`, which {task} changes",
    Cause.USES: "{task}, which uses `{subject}`, before changing it",
    Cause.WRITES_FILE: "the file `{subject}`, which {task} may write",
    Cause.READS_FILE: "{task}, which may read the file `{subject}`, before writing it",
    Cause.MAY_MAKE_FILE: "`{subject}`, which {task} may create",
    Cause.FOLDER: "{task}, because one of the two makes the folder `{subject}`",
    Cause.STATE: "{task}, which also uses `{subject}`",
    Cause.SETTING: "{task}, because one of the two changes `{subject}`, which the whole process shares",
    Cause.MAY_SET: "{task}, because one of the two relies on `{subject}`, and the other may change it",
    Cause.PYPLOT: "pyplot's current figure, which {task} uses",
    Cause.ANY_NAME: "{task}, because this cell may read any variable: {subject}",
    Cause.LOG_VERSION: "{task} to take its `version_N` folders in `{subject}`",
    Cause.ALONE: "{task}, because one of the two must run alone: {subject}",
    Cause.EXCLUSIVE: "{task}, because one of the two needs the GPU to itself: {subject}",
    Cause.REPLAYS: "{task}, which may replay a CUDA graph that uses the memory of `{subject}`",
    Cause.COMPILED_OUTPUT: "{task}, which may read an output that this cell's compiled code would overwrite",
    Cause.AFTER: "{task}, as --after asks",
    Cause.WAIT: "{task}, in gpucells.wait()",
    Cause.RANDOM: "{task}, which determines the random numbers it gets from `{subject}`",
    Cause.EDITED: "{task}, which uses the module `{subject}` as it was before your edit",
}
_OTHER_NAME = "pass `{subject}` to the function as an argument, or give one of the two another name"
_SPELL_OUT = "give each cell its own file, named by constants or by variables that are already set"
_PLAIN_CELL = "move that line to a plain cell above the tasks"
_HINTS = {
    Cause.SETS: "if only a later part of the cell needs `{subject}`, use it later",
    Cause.GLOBAL: _OTHER_NAME,
    Cause.BOTH_SET: _OTHER_NAME,
    Cause.CHANGES: "give each cell its own copy of what changes, or use `{subject}` only at the end",
    Cause.USES: "change a copy of `{subject}` instead",
    Cause.WRITES_FILE: _SPELL_OUT,
    Cause.READS_FILE: _SPELL_OUT,
    Cause.MAY_MAKE_FILE: _SPELL_OUT,
    Cause.FOLDER: "make it in a plain cell above them",
    Cause.STATE: "a process has only one of it, so use it in one cell, or late in the second",
    Cause.SETTING: "set it once in a plain cell above the tasks, or alike at the start of each",
    Cause.MAY_SET: "read or set `{subject}` only in a plain cell above the tasks",
    Cause.PYPLOT: "use the inline backend, or plot in the last statement",
    Cause.ANY_NAME: _PLAIN_CELL,
    Cause.LOG_VERSION: "give each cell's logger its own `version`, or another folder",
    Cause.ALONE: _PLAIN_CELL,
    Cause.EXCLUSIVE: "do without that",
    Cause.REPLAYS: "capture a graph and replay it in one cell",
    Cause.COMPILED_OUTPUT: "make this cell a task, which has CUDA graphs of its own",
    Cause.AFTER: "remove --after",
    Cause.WAIT: "remove that call",
    Cause.RANDOM: "give either cell its own numbers with `%%gputask --seed N`, or seed this one first",
    Cause.EDITED: "cancel that task, or put the new code in a module of its own",
}
NO_GRADIENTS = (
    "if both cells only evaluate `{subject}`, put it in `eval()` mode in a cell above them, and use it under "
    "`torch.no_grad()`"
)
OWN_MODEL = "`{subject}` may be trained; to train from the same start, give each cell a `copy.deepcopy` of it"
OWN_OBJECT = "`{subject}` changes when it is used, so make one for each cell"
LOWER_SHARE = "lower --gpus here or on the running tasks"
_ASSUMED = (
    "any use of an object of unknown type counts as a change; "
    "if `{subject}` is only read, add `--readonly {subject}` to the tasks that use it"
)
_UNDESCRIBED = (
    "if that call only reads its arguments, draws no random numbers, touches no file that matters and can "
    'run in several threads at once, add its package to `%config GPUCells.assume_safe = ["..."]`'
)
RESOURCES = {
    Resource.SHARE: "a share of {}",
    Resource.MEMORY: "memory on {}",
    Resource.SMS: "multiprocessors on {}",
    Resource.PARALLEL: "a place under max_parallel",
}
_NEEDS = {
    Cause.SETS: "it reads `{subject}`, and {task}, which sets it,",
    Cause.CHANGES: "it uses `{subject}`, and {task}, which changes it,",
    Cause.WRITES_FILE: "it uses the file `{subject}`, and {task}, which may write it,",
    Cause.ANY_NAME: "it may read any variable, and {task}",
    Cause.AFTER: "it is to run after {task}, which",
}


def called(name: str) -> str:
    return "an earlier unnamed task" if name.startswith("[") else f"task '{name}'"


def label(name: str) -> str:
    return f"task {name}" if name.startswith("[") else f"task '{name}'"


def place(device: str) -> str:
    return "the CPU" if device == CPU else device


def listed(words: list[str], most: int | None = None) -> str:
    words = list(dict.fromkeys(words))
    if most and len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def waiting_for(conflict: Conflict, task: str) -> str:
    text = _WAITS[conflict.cause]
    if conflict.assumed:
        text = text.replace("changes", "may change").replace("before changing it", "and may change it")
    why = f": {problem}" if (problem := catalog.why_undescribed(conflict.by)) else ""
    because = f" (gpucells cannot see what `{conflict.by}` does{why})" if conflict.by else ""
    return text.format(subject=conflict.subject, task=label(task)) + because


def briefly(conflict: Conflict, task: str) -> str:
    return f"{label(task)} (`{conflict.subject}`)" if "`{subject}`" in _WAITS[conflict.cause] else label(task)


def hint(conflict: Conflict, may_assume_safe: bool = False) -> str:
    """By the conflict alone. `advice.py` looks at the objects first."""
    ways, subject = [], conflict.subject
    if subject.endswith(HIDDEN_GRAPH):
        return _HINTS[Cause.REPLAYS]
    if conflict.assumed and subject.isidentifier():
        way = "if that call only reads `{subject}`, add `--readonly {subject}` to its task"
        ways.append(way if conflict.by else _ASSUMED)
    if conflict.by and may_assume_safe:
        ways.append(_UNDESCRIBED)
    return "; ".join(ways or [_HINTS[conflict.cause]]).format(subject=subject)


def or_in_a_worker(hint: str) -> str:
    return f"{hint}; or add `--backend process`"


def for_host_memory(variable: str) -> tuple[str, str]:
    return (
        f"earlier cells' work on the GPU, which may still use the pinned or managed memory of `{variable}`",
        f"use `{variable}` later in the cell",
    )


def needs_failed(conflict: Conflict, task: str, failure: Failure) -> str:
    """Part of an error, so it names no execution count, which would differ from run to run."""
    need = _NEEDS[conflict.cause].format(subject=conflict.subject, task=called(task))
    if failure.task == task:
        return f"{need} {failure.what}"
    return f"{need} was skipped because {called(failure.task)} {failure.what}"


def hidden_change(names: list[str], cells: list[str], calls: list[str], readonly: tuple[str, ...]) -> str:
    """`cells` are those that used the variables at the same time, if any did."""
    listed = ", ".join(f"`{name}`" for name in names)
    what = f"{listed} changed while this task ran, though it was taken only to read that."
    if cells:
        what = (
            f"{listed} changed while {' and '.join(cells)} used it, though they were taken only to read it. "
            "Their results may differ from top to bottom."
        )
    if calls:
        fix = f"From now on {', '.join(f'`{call}`' for call in calls)} counts as changing its arguments."
        return f"{what} {fix}" + " Make the data anew, and run these cells again." * bool(cells)
    instead = " in place of --readonly" if set(names) & set(readonly) else ""
    return f"{what} Add `--writes {','.join(names)}`{instead} to the task that changes it."


def hidden_file(path: str, what: str, call: str) -> str:
    return (
        f"The file `{path}` {what}. That cell comes later but did not wait, since gpucells cannot see which "
        f"files `{call}` uses, so the results may differ from top to bottom. Add `--writes file:{path}` to "
        "the task that uses it unseen, and run both cells again."
    )


def for_autocast(task: str | None, could_use_worker: bool) -> tuple[str, str]:
    holder = label(task) if task else "a plain cell"
    way = "keep that block to one forward pass, or put `torch.no_grad()` around it"
    return (
        f"{holder} to leave `autocast`, whose cache of weights all cells share",
        or_in_a_worker(way) if could_use_worker else way,
    )


def queued_for(shortage: Shortage, spec: TaskSpec, demand: Demand, is_now: bool = False) -> tuple[str, str]:
    """What a task that needs nothing but room waits for, and what would lift the wait."""
    what, count = RESOURCES.get(shortage.resource, "").format(place(shortage.device)), shortage.at_once
    fit = "only 1 such task fits at once" if count == 1 else f"{count} such tasks fit at once"
    match shortage.resource:
        case Resource.SHARE:
            return f"{what}: it reserves {float(demand.share):.3g}, so {fit}", LOWER_SHARE
        case Resource.MEMORY:
            source = "" if spec.resources.memory else ", its peak when it last ran,"
            free = f"{size_text(shortage.free)} {'is' if is_now else 'was'} free"
            sizes = f"it reserves {size_text(_slot(shortage, demand).memory)}{source} and {free}"
            return f"{what}: {sizes}; {fit}", "give a smaller --mem, or delete variables"
        case Resource.SMS:
            return f"{what}: {fit}", "lower --sms here or on the running tasks"
        case Resource.PARALLEL:
            return f"{what}: {fit}", "raise GPUCells.max_parallel"
        case Resource.EARLIER:
            return queued_behind(shortage, demand, "an earlier task"), ""
        case Resource.QUEUE_ORDER:
            return queued_behind(shortage, demand, "another task"), ""
        case Resource.THREAD:
            return "a thread: too many earlier tasks are waiting part-way", ""


def queued_behind(shortage: Shortage, demand: Demand, task: str) -> str:
    device = place(shortage.device)
    if shortage.resource is Resource.QUEUE_ORDER:
        return f"its turn on {device}, after {task}, which has queued for long"
    kind = "memory" if _slot(shortage, demand).memory else "multiprocessors"
    return f"{kind} on {device}, which {task} needs first, since this one may have to wait for it"


def held_by(shortage: Shortage, demand: Demand, holders: str) -> str:
    slot, need = _slot(shortage, demand), ""
    match shortage.resource:
        case Resource.SHARE:
            need = f" (needs {float(demand.share):.3g})"
        case Resource.MEMORY:
            need = f" (needs {size_text(slot.memory)}, {size_text(shortage.free)} free)"
        case Resource.SMS:
            need = f" (needs {float(slot.sms):.0%})"
    return f"{RESOURCES[shortage.resource].format(place(shortage.device))}{need}, held by {holders}"


def _slot(shortage: Shortage, demand: Demand) -> Slot:
    return next((slot for slot in demand.slots if shortage.device in slot.devices), demand.slots[0])
