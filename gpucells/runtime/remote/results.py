"""The end of a task in a worker: what it bound and changed becomes the notebook's."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

from gpucells.adapters.settings import set_variables
from gpucells.backends.messages import Close, Failed, Finish, Finished
from gpucells.backends.mirror import EDITS, RESULT, TravelError
from gpucells.execution.namespace import ABSENT, store
from gpucells.model.errors import CannotPlace, describe
from gpucells.runtime.remote.courier import Courier, shown
from gpucells.runtime.remote.dialogue import Dialogue
from gpucells.runtime.remote.stopping import obituary
from gpucells.runtime.remote.workers import rebuilt
from gpucells.runtime.state import Shared
from gpucells.runtime.task import Task


def bring_home(shared: Shared, task: Task, courier: Courier, dialogue: Dialogue) -> None:
    try:
        finished, values = _fetch(task, courier, dialogue)
    except Exception as error:
        dialogue.worker.end("was ended, because it may have held changes that the notebook lacks")
        if isinstance(error, CannotPlace):
            error.args = (f"{error} {obituary(shared, dialogue.worker)}",)
        raise
    values |= dict.fromkeys(finished.deleted, ABSENT)
    task.usage.processor += finished.processor
    if finished.trail and task.body and task.body.surroundings.trail:
        task.body.surroundings.trail.absorb(finished.trail)
    dialogue.worker.is_spent = finished.is_spent
    set_variables(finished.environment)
    courier.companions.import_here(values)
    _bind(shared, task, values, finished.replaced)
    dialogue.hand_on_generators(finished)
    dialogue.ask(Close())
    _tell_what_stayed_behind(task, finished)
    _refuse_stale(shared, courier.outdated(finished), values)


def _refuse_stale(shared: Shared, outdated: list[object], rebound: dict[str, Any]) -> None:
    for name, value in shared.ledger.namespace.copy().items() if outdated else ():
        if name not in rebound and not name.startswith("_") and name != "Out":
            reached = shared.notebook.inspector.survey(value).everything.objects
            if kinds := [type(thing).__name__ for thing in outdated if id(thing) in reached]:
                raise CannotPlace(
                    f"This task changed the {kinds[0]} that `{name}` holds too. A worker cannot change such "
                    f"an object in the kernel, so `{name}` has the old one. Use `--backend thread`."
                )


def _fetch(task: Task, courier: Courier, dialogue: Dialogue) -> tuple[Finished, dict[str, Any]]:
    survivors = frozenset(task.spec.collect) if task.cell.parent else task.cell.survivors
    finish = Finish(survivors, not task.cell.parent, courier.expected(), task.home is None)
    while not isinstance(finished := dialogue.ask(finish), Failed):
        try:
            return finished, courier.take_back(dialogue.worker, finished)
        except TravelError as error:
            if error.name == EDITS or error.name in finish.strand:
                raise CannotPlace(
                    f"What this task did to `{shown(task, error.name)}` could not be rebuilt in the kernel "
                    f"({describe(error.__cause__ or error)}). Run it with `--backend thread`."
                ) from None
            finish = dataclasses.replace(finish, strand=finish.strand | {error.name})
    raise rebuilt(finished)


def _bind(shared: Shared, task: Task, values: dict[str, Any], replaced: list[str]) -> None:
    assert task.body is not None and task.body.namespace is not None
    namespace = task.body.namespace
    if RESULT in values:
        task.body.surroundings.output.keep_result(values.pop(RESULT))
    with shared.lock:
        for name, value in values.items():
            if name in namespace.shared and name not in replaced:
                store(shared.ledger.namespace, name, value)
            else:
                namespace.bind(name, value)


def _tell_what_stayed_behind(task: Task, finished: Finished) -> None:
    for name, kind in finished.stranded.items():
        task.note(f"A {kind} in `{shown(task, name)}` could not leave the worker, and raises if it is used.")
    for name in finished.replaced:
        print(
            f"gpucells: `{name}` changed in the worker, and an object of its type cannot be changed to "
            "match. It is now a new object, so other references to the old one are stale.",
            file=sys.stderr,
        )
