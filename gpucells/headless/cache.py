"""List or clear the cached results and checkpoints."""

from __future__ import annotations

import argparse
import sys
import time

from gpucells.model.units import size_text
from gpucells.status.text import table
from gpucells.store.entry import Unreadable
from gpucells.store.folder import CHECKPOINTS, KINDS, RESULTS, Store, StoredFile, trouble


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("list", help="show each entry, most recently used first", allow_abbrev=False)
    clear = actions.add_parser("clear", help="delete every entry", allow_abbrev=False)
    clear.add_argument("--keep-checkpoints", action="store_true", help="delete only cached results")


def run(arguments: argparse.Namespace) -> int:
    store = Store()
    try:
        if arguments.action == "list":
            _list(store)
        else:
            _clear(store, (RESULTS,) if arguments.keep_checkpoints else KINDS)
    except OSError as error:
        print(f"gpucells cache: cannot use {store.root}: {trouble(error)}.", file=sys.stderr)
        return 1
    return 0


def _list(store: Store) -> None:
    found = {kind: store.find(kind) for kind in KINDS}
    rows = [_row(store, each) for kind in KINDS for each in found[kind]]
    if rows:
        print(table([("KIND", "TASK", "SIZE", "USED", "NOTEBOOK"), *rows]))
    print(f"{_summary(found)}, of at most {size_text(store.cap)}, in {store.root}")


def _row(store: Store, stored: StoredFile) -> tuple[str, ...]:
    try:
        with store.open(stored.path) as entry:
            task, notebook = entry.about["task"], entry.about["notebook"]
    except (OSError, Unreadable) as error:
        task, notebook = "?", f"({trouble(error)})"
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(stored.used_at))
    shown = "".join(letter if letter.isprintable() else "?" for letter in notebook)
    return stored.path.parent.name.removesuffix("s"), task, size_text(stored.nbytes), used, shown


def _clear(store: Store, kinds: tuple[str, ...]) -> None:
    found = {kind: store.find(kind) if kind in kinds else [] for kind in KINDS}
    for kind in kinds:
        for each in (*found[kind], *store.partial_files(kind)):
            each.path.unlink(missing_ok=True)
    print(f"Deleted {_summary(found)}, from {store.root}")


def _summary(found: dict[str, list[StoredFile]]) -> str:
    counts = (
        f"{len(found[kind])} {kind.removesuffix('s') if len(found[kind]) == 1 else kind}"
        for kind in (RESULTS, CHECKPOINTS)
    )
    return f"{' and '.join(counts)}: {size_text(sum(e.nbytes for each in found.values() for e in each))}"
