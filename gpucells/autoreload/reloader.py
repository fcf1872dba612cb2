"""`%autoreload` changes code in place, so it is kept from the modules that unfinished tasks use."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from pathlib import Path
from typing import Any

from gpucells.autoreload.edits import Edits
from gpucells.core.state import Core
from gpucells.patching import table


def order_reloads(shell: Any, core: Core, edits: Edits) -> None:
    def adopt() -> None:
        """Before each cell, and before autoreload's own hook: it may be loaded at any time."""
        magics = shell.magics_manager.registry.get("AutoreloadMagics")
        if (
            magics
            and table.AUTORELOAD.holds(autoreload=magics)
            and "check" not in vars(reloader := magics._reloader)
        ):
            core.patches.set(
                reloader, "check", functools.partial(_check, core, edits, reloader, reloader.check)
            )

    core.patches.listen(shell.events, "pre_execute", adopt)


def _check(
    core: Core,
    edits: Edits,
    reloader: Any,
    check: Any,
    check_all: bool = False,
    do_reload: bool = True,
    **more: Any,
) -> None:
    if not (do_reload and (reloader.enabled or check_all) and (core.unfinished or edits)):
        check(check_all, do_reload, **more)
        return
    with edits.reloading:
        files = _edited(reloader, check_all or reloader.check_all)
        edits.notice(_imports_among(files), functools.partial(_reload_only, reloader, check))
        _reload_only(reloader, check, set())  # in which it takes note of new modules


def _edited(reloader: Any, every_module: bool) -> dict[str, str]:
    """By name, the files of the modules that it would reload now."""
    found = {}
    for name in list(sys.modules if every_module else reloader.modules):
        if name in reloader.modules_mtimes and name not in reloader.skip_modules:
            file, time = reloader.filename_and_mtime(sys.modules.get(name))
            if file and time > reloader.modules_mtimes[name] and reloader.failed.get(file) != time:
                found[name] = file
    return found


def _imports_among(files: dict[str, str]) -> dict[str, frozenset[str]]:
    """One that is reloaded before another that it names could miss what is new there."""
    found: dict[str, frozenset[str]] = dict.fromkeys(files, frozenset())
    for name, file in files.items():
        with contextlib.suppress(OSError):
            words = set(re.findall(r"\w+", Path(file).read_text(errors="replace")))
            found[name] = frozenset(other for other in files if other.rpartition(".")[2] in words)
    while (
        wider := {name: each.union(*map(found.__getitem__, each)) for name, each in found.items()}
    ) != found:
        found = wider
    return found


def _reload_only(reloader: Any, check: Any, names: set[str]) -> None:
    skipped = reloader.skip_modules
    reloader.skip_modules = dict.fromkeys(reloader.modules_mtimes.keys() - names, True) | skipped
    try:
        check(True)
    finally:
        reloader.skip_modules = skipped
