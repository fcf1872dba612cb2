"""Check afterwards that what a cell was only to read has not changed, and learn from it if it has."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable

from gpucells.analysis.interpreter.values import Live, Value, reachable
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.core import reasons
from gpucells.core.cells import Cell
from gpucells.core.state import Core
from gpucells.execute import file_access
from gpucells.model import paths
from gpucells.model.claims import Claims, Touch
from gpucells.model.objects import Inspector

_MOST_READERS = 256  # that are remembered for each running cell


def check(core: Core, cell: Cell, has_items: bool = False) -> tuple[str | None, str | None]:
    """At the cell's end. Return why it fails if it does, or else perhaps something to note."""
    _report_changed_files(cell)
    watch, cell.watch = cell.watch, None
    if (cell.parent or cell).is_disturbed:
        return cell.hidden_change, None
    changed = list(watch.changed(cell.claims.changes)) if watch else []
    if not (watch and watch.touches):
        return cell.hidden_change, None
    with core.lock:
        running = [task.cell for task in (core.live if changed else core.placed).values()]
        others = [other for other in (*running, *core.plain_cells.values()) if _is_beside(cell, other)]
        if not changed:
            _note_reads(cell, watch.touches, others)
            return cell.hidden_change, None
        affected = [other for other in others if _overlap(changed, _reads_so_far(other, cell))]
        labels = [_label(other) for other in affected]
        labels += [label for label, touches in cell.later_uses.objects.values() if _overlap(changed, touches)]
        labels += ["its other items"] * has_items
        variables = sorted({touch.variable for touch in changed})
        calls = [call for each in (cell, *affected) if each.footprint for call in each.footprint.calls]
        readonly = {name for each in (cell, *affected) for name in each.hints.readonly}
        provisional = _message(cell, variables, labels, [])
        for other in affected:  # at once, since it may end while the suspects are sought
            other.hidden_change = other.hidden_change or provisional
    suspects = _suspects(calls, changed, readonly, core.notebook.inspector)
    catalog.caught.update(suspects)
    message = _message(cell, variables, labels, suspects)
    if not labels:
        return cell.hidden_change, message
    with core.lock:
        for other in affected:
            if other.hidden_change == provisional:
                other.hidden_change = message
    return cell.hidden_change or message, None


def _message(cell: Cell, variables: list[str], labels: list[str], suspects: list[str]) -> str:
    ours = _label(cell)
    theirs = (
        f"another {each.partition(' ')[2]}" if each == ours and each[0] == "a" else each for each in labels
    )
    cells = [ours, *dict.fromkeys(theirs)] if labels else []
    return reasons.hidden_change(variables, cells, suspects, cell.hints.readonly)


def note_files(core: Core, cell: Cell, wanted: Claims) -> None:
    """Under the lock, as a cell goes ahead. Earlier undescribed code may use files that no argument names."""
    if not (wanted.files_read or wanted.files_written or wanted.files_assumed):
        return
    ours = cell.claims.files_written | cell.claims.files_assumed.keys()
    for other in core.dependencies.earlier(cell):
        if other.exited or not other.claims.undescribed or other.order == cell.order:
            continue
        uses = other.later_uses
        for path in wanted.files_read - uses.files_read.keys():
            uses.files_read[path] = _label(cell), file_access.stamp(path)
        uses.files_read = {
            path: read
            for path, read in uses.files_read.items()
            if not any(paths.may_overlap(path, each) for each in ours)
        }
        for path in wanted.files_written - uses.files_written.keys():
            uses.files_written[path] = _label(cell), file_access.stamp(path)
        if body := core.live[other.number].body:
            file_access.listen()
            for each in (body, *(item.body for item in body.items.values() if item.body)):
                each.context.on_open = functools.partial(_check_open, other)


def _check_open(cell: Cell, path: str, writes: bool) -> None:
    uses, whole = cell.later_uses, os.path.realpath(path)
    if writes and (read := uses.files_read.get(whole)):
        what = f"was written here after {read[0]} had read it"
    elif (written := uses.files_written.get(whole)) and written[1] != file_access.stamp(whole):
        what = f"was used here after {written[0]} had written it"
    else:
        return
    cell.hidden_change = cell.hidden_change or reasons.hidden_file(
        paths.shown(whole), what, cell.claims.undescribed
    )


def _report_changed_files(cell: Cell) -> None:
    """What compiled code writes cannot be told from the user's own edit, which must not fail the task."""
    for path, (later, stamp) in () if cell.hidden_change else cell.later_uses.files_read.copy().items():
        if stamp is not None and file_access.stamp(path) != stamp:
            what = f"changed after {later} had read it, perhaps by this task"
            print(
                f"gpucells: {reasons.hidden_file(paths.shown(path), what, cell.claims.undescribed)}",
                file=sys.stderr,
            )


def _is_beside(cell: Cell, other: Cell) -> bool:
    return not (other is cell or other.exited or other is cell.parent or other.parent is cell)


def _note_reads(cell: Cell, touches: list[Touch], others: list[Cell]) -> None:
    """An earlier cell may yet change what this one has read, too late."""
    earlier = [other for other in others if (other.order, other.number) < (cell.order, cell.number)]
    ids_only = [Touch(touch.variable, touch.region.ids_only()) for touch in touches] if earlier else []
    for other in earlier:
        if len(other.later_uses.objects) < _MOST_READERS:
            other.later_uses.objects.setdefault(
                frozenset(touch.variable for touch in touches), (_label(cell), ids_only)
            )


def _reads_so_far(other: Cell, cell: Cell) -> list[Touch]:
    """A later cell is right to see the change, if it has yet to look."""
    if (other.order, other.number) < (cell.order, cell.number):
        return other.claims.uses
    return other.watch.touches if other.watch else []


def _overlap(changed: list[Touch], touches: Iterable[Touch]) -> bool:
    return any(ours.region.overlaps(theirs.region) for theirs in touches for ours in changed)


def _label(cell: Cell) -> str:
    return reasons.called(cell.name).replace("an earlier", "an") if cell.name else "a plain cell"


def _suspects(
    calls: list[tuple[str, Value]], changed: list[Touch], readonly: set[str], inspector: Inspector
) -> list[str]:
    """The library calls that were given it: those that were trusted least."""
    found = {
        name
        for name, given in calls
        for atom in reachable(given)
        if isinstance(atom, Live) and _overlap(changed, [Touch("", inspector.survey(atom.thing).everything)])
    }
    hinted = any(touch.variable in readonly for touch in changed)
    of_packages = {name for name in found if names.described_in(name) != names.PYTHON and not hinted}
    return sorted(set(filter(catalog.is_assumed_safe, found)) or of_packages)
