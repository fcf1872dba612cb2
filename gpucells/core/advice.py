"""The way out of a wait. It is never one that the objects or the task's options show to be wrong."""

from __future__ import annotations

import gc
from collections.abc import Iterable

from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.analysis.objects.survey import LARGE
from gpucells.core import reasons
from gpucells.core.cells import Cell
from gpucells.core.task import Task
from gpucells.model.claims import Cause, Conflict, Touch
from gpucells.model.objects import Inspector, Kind
from gpucells.model.spec import WORKER_BACKENDS
from gpucells.tensors import buffers

_CANNOT_TRAVEL = frozenset(
    """builtins.generator builtins.coroutine builtins.async_generator thread.lock thread.RLock
    threading.Thread threading.Event threading.Barrier threading.Condition threading.Semaphore io.FileIO
    socket.socket mmap.mmap subprocess.Popen torch._BaseDataLoaderIter h5py.HLObject""".split()
)
_LAST_NAMES = frozenset(name.rpartition(".")[2] for name in _CANNOT_TRAVEL)
_KEEP_STATE = ("Optimizer", "LRScheduler", "GradScaler", "Tokenizer", "Trainer", "Accelerator", "Metric")


def hint(inspector: Inspector, conflict: Conflict, cell: Cell | None, other: Cell, mover: Task | None) -> str:
    """`mover` is the task that could go to a worker: the one that waits, or that a plain cell waits for."""
    own = for_data(inspector, conflict, cell, other)
    if mover and lifted_in_worker(conflict, mover.cell) and could_use_worker(mover):
        return reasons.or_in_a_worker(own)
    return own


def for_data(inspector: Inspector, conflict: Conflict, cell: Cell | None, other: Cell) -> str:
    """Whatever the task's options."""
    if conflict.cause in (Cause.CHANGES, Cause.USES) and cell:
        if certain := _of_changing_objects(inspector, conflict, cell, other):
            return certain.format(subject=conflict.subject)
    # gpucells knows that a package with a description is not safe throughout.
    return reasons.hint(conflict, may_assume_safe=bool(conflict.by) and not catalog.description(conflict.by))


def _of_changing_objects(inspector: Inspector, conflict: Conflict, cell: Cell, other: Cell) -> str | None:
    """The hint where a change that the conflict only assumes is known to be real."""
    if not conflict.assumed:
        return None
    ours = [each for each in (*cell.claims.uses, *cell.claims.changes) if each.variable == conflict.subject]
    changes = [each for one in (cell, other) for each in one.claims.changes if _overlaps(each, ours)]
    things = [thing for each in changes for thing in each.region.objects.values()]
    examples = {type(thing): thing for thing in things}
    types = examples.keys() | {cls for each in changes for cls in each.region.unwalked}
    if any(base.__name__.removesuffix("Base").endswith(_KEEP_STATE) for cls in types for base in cls.__mro__):
        return reasons.OWN_OBJECT
    if any(inspector.kind(thing) is Kind.STATEFUL for thing in examples.values()):
        return reasons.OWN_OBJECT
    is_changed = not all(each.assumed for each in changes)
    with buffers.without_overrides():
        has_weights = any(buffers.is_tensor(thing) and thing.requires_grad for thing in things)  # type: ignore[attr-defined]
    has_weights |= any(
        inspector.kind(t) is Kind.MODULE for each in ours for t in each.region.objects.values()
    )
    if not has_weights:
        return reasons.OWN_OBJECT if is_changed else None
    is_trained = is_changed or cell.claims.backward or other.claims.backward
    return reasons.OWN_MODEL if is_trained or any(each.by for each in changes) else reasons.NO_GRADIENTS


def _overlaps(touch: Touch, others: Iterable[Touch]) -> bool:
    return any(touch.region.overlaps(other.region) for other in others)


def lifted_in_worker(conflict: Conflict, cell: Cell) -> bool:
    if conflict.cause is Cause.EXCLUSIVE:
        return not (cell.claims.foreground_on_gpu or cell.claims.replays)
    return conflict.cause is Cause.STATE and conflict.subject not in cell.claims.modules


def could_use_worker(task: Task) -> bool:
    """Whether `--backend process` could be added. It goes by the inputs' types, and pickles nothing."""
    spec, cell = task.spec, task.cell
    if task.body is None:
        return task.could_use_worker
    has_chosen = spec.backend in WORKER_BACKENDS or "--backend" in spec.line
    if has_chosen or task.foreground or spec.resources.sms or (task.slot and task.in_worker):
        return False
    if cell.private:  # in a worker, its definitions would have to wait for their names
        return False
    things = [cell.inputs[name].value for name in cell.claims.reads if name in cell.inputs]
    things += [thing for touch in cell.claims.uses for thing in touch.region.objects.values()]
    small = (thing for thing in things if type(thing) not in (list, tuple, dict, set) or len(thing) <= LARGE)
    types = {*map(type, things), *map(type, gc.get_referents(*small))}
    bases = {base for cls in types for base in cls.__mro__ if base.__name__ in _LAST_NAMES}
    return _CANNOT_TRAVEL.isdisjoint(map(names.qualified, bases))
