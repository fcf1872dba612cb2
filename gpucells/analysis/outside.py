"""Claims on what is not in a variable: files, seeds and settings."""

from __future__ import annotations

import os

from gpucells.analysis import rules, texts
from gpucells.analysis.values import ANY_KEY, UNKNOWN, Arguments, Library, Live, Value, constant, one
from gpucells.model import paths
from gpucells.model.claims import Claims


def claim_for_function(claims: Claims, function: Library, arguments: Arguments, scoped: bool) -> None:
    """`scoped` is true in a `with` or a decorator, where a setting for the thread does not outlast it."""
    key, name = function.key, function.dotted
    if key in rules.DYNAMIC_NAMES or (key in rules.DYNAMIC_WITHOUT_ARGUMENTS and not arguments.positional):
        claims.any_name = True
        claims.alone = f"it calls `{key.removeprefix('builtins.')}()`, which can reach any variable"
    elif key in rules.PROCESS_WIDE:
        claims.alone = claims.alone or f"it calls `{name}`, which affects the whole process"
    elif key in rules.THREAD_SETTINGS and not (scoped and key != "sqlite3.connect"):
        claims.foreground = f"it calls `{name}`, which holds only for the thread that calls it"
    elif "default_generator" in name:
        claims.alone = claims.alone or f"it calls `{name}`, which a task's own generator cannot replace"
    if families := rules.SEEDERS.get(key):
        claims.seeds.update(("torch.cuda",) if ".cuda." in name else families)
    claims.pyplot |= name.startswith(rules.PYPLOT_PREFIXES)
    _claim_files(claims, key, arguments)


def _claim_files(claims: Claims, key: str, arguments: Arguments) -> None:
    if use := rules.FILE_FUNCTIONS.get(key):
        _claim_use(claims, use, arguments)
    elif key in rules.OPENERS:
        _claim_open(claims, _path(arguments, 0), arguments.get(1, "mode"))
    elif key in rules.MOVES:
        write(claims, arguments.all())
    elif key in rules.MAKE_FOLDER:
        _claim_folder(claims, _path(arguments, 0))
    elif key in rules.SUBPROCESSES:
        command = constant(arguments.get(0, "args") or UNKNOWN)
        claim_for_command(claims, command if isinstance(command, str) else None)


def claim_for_method(claims: Claims, receiver: Value, name: str, arguments: Arguments) -> None:
    if use := rules.FILE_METHODS.get(name):
        given = arguments.get(0, *rules.PATH_KEYWORDS)
        if given and (name != "save" or texts.has_text(given)):
            _claim_use(claims, use, arguments)
    elif name in rules.PATH_READERS:
        read(claims, receiver)
    elif name in rules.PATH_WRITERS and (name != "rename" or texts.has_text(receiver)):
        write(claims, receiver | arguments.all() if name == "rename" else receiver)
    elif name == "replace" and len(arguments.positional) == 1 and texts.has_text(receiver):
        write(claims, receiver | arguments.all())  # a string's `replace` takes two
    elif name == "open" and texts.has_text(receiver):
        _claim_open(claims, receiver, arguments.get(0, "mode"))
    elif name == "mkdir":
        _claim_folder(claims, receiver)


def claim_for_command(claims: Claims, command: str | None) -> None:
    """A shell command may touch any file, unless it is one of a few well-known ones."""
    if command is not None and not set(">;&`(") & set(command):
        programs = {(stage.split() or [""])[0] for stage in command.split("|")}
        if programs <= rules.COMMANDS_WITHOUT_FILES:
            return
        if programs <= rules.COMMANDS_WITHOUT_FILES | rules.COMMANDS_THAT_ONLY_READ:
            read(claims, UNKNOWN)
            return
    write(claims, UNKNOWN)


def _claim_use(claims: Claims, use: rules.FileUse, arguments: Arguments) -> None:
    if use.reads is not None:
        read(claims, _path(arguments, use.reads))
    if use.writes is not None:
        target = _path(arguments, use.writes)
        write(claims, target)
        # numpy and matplotlib add a missing extension.
        bare = [p for p in texts.patterns(target) if "." not in os.path.basename(p)]
        claims.files_written.update(paths.normalise(f"{p}.{paths.WILDCARD}") for p in bare)


def _claim_open(claims: Claims, path: Value, mode: Value | None) -> None:
    letters = constant(mode or one(Live("r")))
    if letters is ANY_KEY or set(str(letters)) & set("wax+"):
        write(claims, path)
    else:
        read(claims, path)


def _claim_folder(claims: Claims, folder: Value) -> None:
    # Making a folder that is there changes nothing, and many cells begin with it.
    missing = (p for p in map(paths.normalise, texts.patterns(folder)) if not os.path.isdir(p))
    claims.files_written.update(missing)


def _path(arguments: Arguments, position: int) -> Value:
    return arguments.get(position, *rules.PATH_KEYWORDS) or UNKNOWN


def read(claims: Claims, path: Value) -> None:
    claims.files_read.update(map(paths.normalise, texts.patterns(path)))


def write(claims: Claims, path: Value) -> None:
    claims.files_written.update(map(paths.normalise, texts.patterns(path)))
