"""What a plain cell risks if the user lets it run before the tasks that it waits for."""

from __future__ import annotations

from gpucells.core import reasons
from gpucells.model.claims import Cause, Claims, Conflict

_DIFFERS = "which may change that task's result"
_RISKS = {
    Cause.SETS: "`{subject}` may be old or missing, since {task} has yet to set it",
    Cause.CHANGES: "this cell may see `{subject}` part-way through a change by {task}",
    Cause.WRITES_FILE: "the file `{subject}` may be old, missing or half written by {task}",
    Cause.MAY_MAKE_FILE: "{task} may not have created `{subject}` yet",
    Cause.ANY_NAME: "what {task} sets may be old or missing",
}
_RISKS_TO_THE_TASK = {
    Cause.USES: f"this cell may change `{{subject}}` while {{task}} uses it, {_DIFFERS}",
    Cause.READS_FILE: f"this cell may write `{{subject}}` while {{task}} uses it, {_DIFFERS}",
    Cause.GLOBAL: f"{{task}} would see this cell's `{{subject}}`, {_DIFFERS}",
    Cause.BOTH_SET: "this cell and {task} may overwrite each other's `{subject}`",
    Cause.PYPLOT: "this cell and {task} may draw on each other's figure",
    Cause.ALONE: "this cell and {task} may disturb each other: {subject}",
}
_SHARED = "this cell and {task} would share `{subject}`, and the result of either may change"


def with_its_effects(conflict: Conflict, claims: Claims) -> list[Conflict]:
    """Where both cells change a thing, the conflict tells only of the earlier one's change."""
    if conflict.cause is Cause.CHANGES and any(each.variable == conflict.subject for each in claims.changes):
        return [conflict, Conflict(Cause.USES, conflict.subject)]
    if conflict.cause is Cause.WRITES_FILE and (claims.files_written or claims.files_assumed):
        return [conflict, Conflict(Cause.READS_FILE, conflict.subject)]
    return [conflict]


def can_be_taken(conflict: Conflict) -> bool:
    """Other work on the GPU during a graph capture, say, can break CUDA for the whole process."""
    return conflict.cause not in (Cause.EXCLUSIVE, Cause.REPLAYS, Cause.COMPILED_OUTPUT)


def disturbs(conflict: Conflict) -> bool:
    """Whether the task is at risk too."""
    return conflict.cause not in _RISKS


def describe(conflict: Conflict, task: str) -> str:
    text = (_RISKS | _RISKS_TO_THE_TASK).get(conflict.cause, _SHARED)
    return text.format(subject=conflict.subject, task=reasons.label(task))
