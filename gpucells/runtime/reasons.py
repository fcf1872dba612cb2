"""Why a cell waits or did not run, in the names that the user chose."""

from __future__ import annotations

from gpucells.model.claims import Cause, Conflict
from gpucells.runtime.failures import Failure

_WAITS = {
    Cause.SETS: "`{subject}`, which {task} sets",
    Cause.GLOBAL: "{task}, in which a function reads `{subject}`, before setting it",
    Cause.BOTH_SET: "{task}, which also sets `{subject}`, a name that functions or classes depend on",
    Cause.CHANGES: "`{subject}`, which {task} changes",
    Cause.USES: "{task}, which uses `{subject}`, before changing it",
    Cause.WRITES_FILE: "the file `{subject}`, which {task} may write",
    Cause.READS_FILE: "{task}, which may read the file `{subject}`, before writing it",
    Cause.PYPLOT: "pyplot's current figure, which {task} uses",
    Cause.ANY_NAME: "{task}, because {subject}",
    Cause.ALONE: "{task}, because one of the two must run alone: {subject}",
    Cause.AFTER: "{task}, as --after asks",
    Cause.WAIT: "{task}, in gpucells.wait()",
    Cause.RANDOM: "{task}, which determines the random numbers it gets from `{subject}`",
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
    Cause.PYPLOT: "use the inline backend, or plot in the last statement",
    Cause.ANY_NAME: _PLAIN_CELL,
    Cause.ALONE: _PLAIN_CELL,
    Cause.AFTER: "remove --after",
    Cause.WAIT: "remove that call",
    Cause.RANDOM: "seed this cell before it draws",
}
_ASSUMED = (
    "any use of a trainable module, an iterator or an object of unknown type counts as a change; "
    "if `{subject}` is only read, add `--readonly {subject}` to the tasks that use it"
)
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


def waiting_for(conflict: Conflict, task: str) -> str:
    text = _WAITS[conflict.cause]
    if conflict.assumed:
        text = text.replace("changes", "may change").replace("before changing it", "and may change it")
    return text.format(subject=conflict.subject, task=label(task))


def hint(conflict: Conflict) -> str:
    return (_ASSUMED if conflict.assumed else _HINTS[conflict.cause]).format(subject=conflict.subject)


def needs_failed(conflict: Conflict, task: str, failure: Failure) -> str:
    """Part of an error, so it names no execution count, which would differ from run to run."""
    need = _NEEDS[conflict.cause].format(subject=conflict.subject, task=called(task))
    if failure.task == task:
        return f"{need} {failure.what}"
    return f"{need} was skipped because {called(failure.task)} {failure.what}"


def hidden_change(names: list[str], readonly: tuple[str, ...]) -> str:
    listed = ", ".join(f"`{name}`" for name in names)
    instead = " in place of --readonly" if set(names) & set(readonly) else ""
    return (
        f"{listed} changed while this task ran, by code that could not be seen, so other cells were not kept "
        f"in order. If this task did it, add `--writes {','.join(names)}`{instead}."
    )
