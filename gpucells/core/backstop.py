"""Check afterwards that what a cell was only to read has not changed, and learn from it if it has."""

from __future__ import annotations

from collections.abc import Iterable

from gpucells.analysis.interpreter.values import Live, reachable
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.core import reasons
from gpucells.core.cells import Cell
from gpucells.core.state import Shared
from gpucells.model.claims import Touch
from gpucells.model.objects import Inspector

_MOST_READERS = 256  # that are remembered for each running cell


def check(shared: Shared, cell: Cell, has_items: bool = False) -> tuple[str | None, str | None]:
    """At the cell's end. Return why it fails if it does, or else perhaps something to note."""
    watch, cell.watch = cell.watch, None
    changed = list(watch.changed(cell.claims.changes)) if watch else []
    if not (watch and watch.touches):
        return cell.hidden_change, None
    with shared.lock:
        running = [task.cell for task in (shared.live if changed else shared.placed).values()]
        others = [other for other in (*running, *shared.plain_cells.values()) if _is_beside(cell, other)]
        if not changed:
            _sign(cell, watch.touches, others)
            return cell.hidden_change, None
        affected = [other for other in others if _overlap(changed, _reads_so_far(other, cell))]
        labels = [_label(other) for other in affected]
        labels += [label for label, touches in cell.readers.values() if _overlap(changed, touches)]
        labels += ["its other items"] * has_items
        variables = sorted({touch.variable for touch in changed})
        suspects = _suspects([cell, *affected], changed, shared.notebook.inspector)
        catalog.caught.update(suspects)
        if not labels:
            return cell.hidden_change, reasons.hidden_change(variables, [], suspects, cell.hints.readonly)
        ours = _label(cell)
        theirs = (
            f"another {each.partition(' ')[2]}" if each == ours and each[0] == "a" else each
            for each in labels
        )
        cells = [ours, *dict.fromkeys(theirs)]
        message = reasons.hidden_change(variables, cells, suspects, cell.hints.readonly)
        for other in affected:
            other.hidden_change = other.hidden_change or message
    return cell.hidden_change or message, None


def _is_beside(cell: Cell, other: Cell) -> bool:
    return not (other is cell or other.exited or other is cell.parent or other.parent is cell)


def _sign(cell: Cell, touches: list[Touch], others: list[Cell]) -> None:
    """An earlier cell may yet change what this one has read, too late."""
    earlier = [other for other in others if (other.order, other.number) < (cell.order, cell.number)]
    ids_only = [Touch(touch.variable, touch.region.ids_only()) for touch in touches] if earlier else []
    for other in earlier:
        if len(other.readers) < _MOST_READERS:
            other.readers.setdefault(frozenset(touch.variable for touch in touches), (_label(cell), ids_only))


def _reads_so_far(other: Cell, cell: Cell) -> list[Touch]:
    """A later cell is right to see the change, if it has yet to look."""
    if (other.order, other.number) < (cell.order, cell.number):
        return other.claims.uses
    return other.watch.touches if other.watch else []


def _overlap(changed: list[Touch], touches: Iterable[Touch]) -> bool:
    return any(ours.region.overlaps(theirs.region) for theirs in touches for ours in changed)


def _label(cell: Cell) -> str:
    return reasons.called(cell.name).replace("an earlier", "an") if cell.name else "a plain cell"


def _suspects(cells: list[Cell], changed: list[Touch], inspector: Inspector) -> list[str]:
    """The library calls that were given it: those that were trusted least."""
    found = {
        name
        for cell in cells
        for name, given in (cell.footprint.calls if cell.footprint else ())
        for atom in reachable(given)
        if isinstance(atom, Live) and _overlap(changed, [Touch("", inspector.survey(atom.thing).everything)])
    }
    hinted = any(touch.variable in cell.hints.readonly for cell in cells for touch in changed)
    of_packages = {name for name in found if names.described_in(name) != names.PYTHON and not hinted}
    return sorted(set(filter(catalog.is_assumed_safe, found)) or of_packages)
