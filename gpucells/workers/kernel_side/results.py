"""The end of a task in a worker: what it bound and changed becomes the notebook's."""

from __future__ import annotations

import dataclasses
import importlib
import pickle
import sys
from typing import Any

from gpucells.core.state import Core
from gpucells.core.task import Task
from gpucells.execute.namespace import ABSENT, RESULT
from gpucells.isolation import accelerate_state, torch_flags
from gpucells.isolation.library_settings import set_variables
from gpucells.model.errors import CannotPlace, describe
from gpucells.serialize.pickler import TravelError
from gpucells.workers.kernel_side.backend import WorkerBackend
from gpucells.workers.kernel_side.exchange import KernelExchange, shown
from gpucells.workers.kernel_side.pool import rebuilt
from gpucells.workers.kernel_side.requests import RequestHandler
from gpucells.workers.kernel_side.stopping import describe_death
from gpucells.workers.messages import Close, Failed, Finish, Finished
from gpucells.workers.object_table import EDITS


def fetch_results(
    core: Core,
    backend: WorkerBackend,
    task: Task,
    exchange: KernelExchange,
    handler: RequestHandler,
    accelerate: accelerate_state.State,
) -> None:
    """`accelerate` is the state that the task was given."""
    try:
        finished, values = _fetch(task, exchange, handler)
    except Exception as error:
        handler.worker.end("was ended, because it may have held changes that the notebook lacks")
        if isinstance(error, CannotPlace):
            error.args = (f"{error} {describe_death(backend, handler.worker)}",)
        raise
    values |= dict.fromkeys(finished.deleted, ABSENT)
    task.usage.processor += finished.processor
    if finished.access_log and task.body and task.body.context.access_log:
        task.body.context.access_log.absorb(finished.access_log)
    handler.worker.is_spent = finished.is_spent
    set_variables(finished.environment)
    if finished.torch_flags:
        torch_flags.write(importlib.import_module("torch"), finished.torch_flags)
    if finished.accelerate and handler.worker.site.sees_our_gpus:
        backend.accelerators.made_in_worker(accelerate, pickle.loads(finished.accelerate))
    exchange.code_dependencies.import_here(values)
    if RESULT in values and task.body:
        task.body.context.output.keep_result(values.pop(RESULT))
    core.bind(task, values, private=finished.replaced)
    handler.hand_on_generators(finished)
    handler.keep_widgets()
    handler.ask(Close())
    _tell_what_stayed_behind(task, finished)
    _refuse_stale(core, exchange.outdated(finished), values)


def _refuse_stale(core: Core, outdated: list[object], rebound: dict[str, Any]) -> None:
    for name, value in core.namespace.copy().items() if outdated else ():
        if name not in rebound and not name.startswith("_") and name != "Out":
            reached = core.notebook.inspector.survey(value).everything.objects
            if kinds := [type(thing).__name__ for thing in outdated if id(thing) in reached]:
                raise CannotPlace(
                    f"This task changed the {kinds[0]} that `{name}` holds too. A worker cannot change such "
                    f"an object in the kernel, so `{name}` has the old one. Use `--backend thread`."
                )


def _fetch(task: Task, exchange: KernelExchange, handler: RequestHandler) -> tuple[Finished, dict[str, Any]]:
    exported = frozenset(task.spec.collect) if task.cell.parent else task.cell.exported
    finish = Finish(exported, not task.cell.parent, exchange.expected(), task.default_gpu is None)
    while not isinstance(finished := handler.ask(finish), Failed):
        try:
            return finished, exchange.take_back(handler.worker, finished)
        except TravelError as error:
            if error.name == EDITS or error.name in finish.strand:
                raise CannotPlace(
                    f"What this task did to `{shown(task, error.name)}` could not be rebuilt in the kernel "
                    f"({describe(error.__cause__ or error)}). Run it with `--backend thread`."
                ) from None
            finish = dataclasses.replace(finish, strand=finish.strand | {error.name})
    raise rebuilt(finished)


def _tell_what_stayed_behind(task: Task, finished: Finished) -> None:
    for name, kind in finished.stranded.items():
        task.note(f"A {kind} in `{shown(task, name)}` could not leave the worker, and raises if it is used.")
    for name in finished.replaced:
        print(
            f"gpucells: `{name}` changed in the worker, and an object of its type cannot be changed to "
            "match. It is now a new object, so other references to the old one are stale.",
            file=sys.stderr,
        )
