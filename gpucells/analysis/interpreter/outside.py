"""Claims on what is not in a variable: files, random generators and settings."""

from __future__ import annotations

import os

from gpucells.analysis import rules
from gpucells.analysis.interpreter import texts
from gpucells.analysis.interpreter.arguments import Given
from gpucells.analysis.interpreter.values import ANY_KEY, UNKNOWN, Live, Value, constant, one
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.descriptions import Call
from gpucells.analysis.observations import observed
from gpucells.model import paths
from gpucells.model.claims import Claims, Sees

# While a trace is recorded, the claims hold symbols for these.
normalised = observed(symbolic=True)(paths.normalise)
_added_to = observed(symbolic=True)(paths.added_to)
_is_folder = observed()(os.path.isdir)


@observed(symbolic=True)
def _with_an_extension(path: str) -> str | None:
    """numpy and matplotlib add one where it is missing."""
    return None if "." in os.path.basename(path) else paths.normalise(f"{path}.{paths.WILDCARD}")


def claim_for_call(claims: Claims, name: str, call: Call, given: Given, scoped: bool) -> None:
    """`scoped` is true in a `with` or a decorator, where a setting for the thread does not outlast it."""
    if call.alone:
        claims.alone = claims.alone or f"it calls `{name}`, which affects the whole process"
    if call.thread == "main" or (call.thread == "setting" and not scoped):
        claims.foreground = f"it calls `{name}`, which holds only for the thread that calls it"
    if call.state:
        claims.states.setdefault(call.state, "")
    claims.seeds.update(call.seeds)
    claims.draws.update(call.draws)
    claims.pyplot |= call.pyplot
    _claim_files(claims, call, given)


def _claim_files(claims: Claims, call: Call, given: Given) -> None:
    if call.reads:
        read(claims, given.paths(call.reads))
    if call.may_read:
        read(claims, frozenset(a for a in given.paths(call.may_read) if texts.is_text(a) or a in UNKNOWN))
    if call.writes and (target := given.paths(call.writes)):
        write(claims, target)
        claims.files_written.update(filter(None, map(_with_an_extension, texts.paths(target))))
    if call.adds:
        claims.files_written.update(map(_added_to, texts.paths(given.paths(call.adds))))
    if call.opens:
        _claim_open(claims, given.paths(call.opens), given.all_of(call.mode) or _default_mode(call))
    if call.makes_folder:
        folders = set(map(normalised, texts.paths(given.paths(call.makes_folder))))
        claims.folders |= folders
        if constant(given.named.get("exist_ok", UNKNOWN)) is not True:  # then only one cell can succeed
            claims.files_written.update(folder for folder in folders if not _is_folder(folder))
    if call.runs:
        command = constant(given.all_of(call.runs) or UNKNOWN)
        claim_for_command(claims, command if isinstance(command, str) else None)


def _default_mode(call: Call) -> Value:
    return one(Live(next((each.default for each in call.mode if each.default), "r")))


def claim_for_command(claims: Claims, command: str | None) -> None:
    """A shell command may touch any file, unless it is one of a few well-known ones."""
    claims.sees.add(Sees.ENVIRONMENT)
    if command is not None and not set(">;&`(") & set(command):
        programs = {(stage.split() or [""])[0] for stage in command.split("|")}
        if programs <= rules.COMMANDS_WITHOUT_FILES:
            return
        if programs <= rules.COMMANDS_WITHOUT_FILES | rules.COMMANDS_THAT_ONLY_READ:
            read(claims, UNKNOWN)
            return
    write(claims, UNKNOWN)


def _claim_open(claims: Claims, path: Value, mode: Value) -> None:
    modes = [constant(one(atom)) for atom in mode]
    if any(each is ANY_KEY or set(str(each or "").partition(":")[0]) & set("wax+") for each in modes):
        write(claims, path)
    else:
        read(claims, path)


def read(claims: Claims, path: Value) -> None:
    claims.files_read.update(map(normalised, texts.paths(path)))


def write(claims: Claims, path: Value) -> None:
    claims.files_written.update(map(normalised, texts.paths(path)))


def is_set_already(holder: str, key: object, value: Value | None) -> bool:
    """Whether a library's attribute or an environment variable would get the value that it has."""
    if names.resolve(holder) is os.environ:
        return texts.patterns(value or UNKNOWN) == {_getenv(key) if isinstance(key, str) else None}
    return _has_value(holder, key, constant(value or UNKNOWN))


@observed()
def _getenv(name: str) -> str | None:
    return os.environ.get(name)


@observed()
def _has_value(holder: str, key: object, new: object) -> bool:
    if (thing := names.resolve(holder)) is names.MISSING or new is ANY_KEY or not isinstance(key, str):
        return False
    now = getattr(thing, key, names.MISSING)
    return type(now) is type(new) and now == new
