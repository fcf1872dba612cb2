"""What a task asks about files, the environment and modules. Python has no audit events for these.

Each question gets a label, such as `size:data.csv`, whose answer a later run can ask for again.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gpucells.execute import file_access
from gpucells.model import forks
from gpucells.model.context import current_task
from gpucells.model.modules import is_installed
from gpucells.patching import table
from gpucells.patching.patches import Patches

FIELDS = {  # of a file's status, by the kind of label
    "status": ("st_mode",),
    "size": ("st_size",),
    "times": ("st_mtime_ns", "st_ctime_ns"),
    "accessed": ("st_atime_ns",),
}
WATCHED = {"stat", "lstat", "fstat", "access", "readlink", "getcwd"}  # in `os`
PROGRAM = "program:"  # the label of having started one
# They differ for every kernel, and tell it how it was started.
LAUNCHERS = ("JPY_PARENT_PID", "JPY_INTERRUPT_EVENT", "IPY_INTERRUPT_EVENT", "PYTEST_CURRENT_TEST")
_START_PROGRAMS = (  # for their caller
    "gpucells.execute.commands",
    "gpucells.execute.magics",
    "gpucells.isolation.children",
    "gpucells.jupyter.shell_commands",
    "gpucells.patching.patches",
)
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.posix_spawn": 1}
_EVENTS = _STARTS | {"sqlite3.connect": 0, "mmap.__new__": 0}  # which of its arguments may name files
_FOR_TRACEBACKS = ("linecache", "inspect", "traceback")

_lock = forks.lock()
_patches = Patches()
_watchers = 0
_noting = threading.local()  # noting a question asks some more


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Meanwhile, tasks that keep an access log have their questions noted in it."""
    global _watchers
    with _lock:
        _watchers += 1
        if _watchers == 1:
            _patch()
    try:
        yield
    finally:
        with _lock:
            _watchers -= 1
            if not _watchers:
                _patches.undo()


def answer(label: str) -> str | None:
    """None for a label that is not about a file's status or the working folder."""
    kind, _, name = label.partition(":")
    if kind == "folder":
        return os.getcwd()
    if kind not in FIELDS:
        return None
    try:
        status = os.stat(name)
        link = os.readlink(name) if os.path.islink(name) else ""
    except (OSError, ValueError):
        return "absent"
    return repr([link, *(getattr(status, field) for field in FIELDS[kind])])


class _Watched:
    """Not a function, which would be bound if it were made a class's attribute."""

    def __init__(self, original: Callable[..., Any], note: Callable[..., None]) -> None:
        functools.update_wrapper(self, original)
        self._original, self._note = original, note

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _noted(self._note, *args, **kwargs)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"os:{self._original.__name__}",)


def _noted(note: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if (task := current_task()) is None or task.access_log is None or getattr(_noting, "now", False):
        return
    try:
        _noting.now = True
        with contextlib.suppress(TypeError, ValueError, OSError, ImportError):  # the call itself will raise
            note(*args, **kwargs)
    finally:
        _noting.now = False


def _patch() -> None:
    _listen()
    notes: dict[str, Callable[..., None]] = dict.fromkeys(WATCHED, _note_status)
    notes |= {"getcwd": _note_folder, "access": _note_existence, "readlink": _note_existence}
    for name, note in notes.items():
        original = getattr(os, name)
        _patches.set(os, name, stand_in := _Watched(original, note))
        # shutil looks here before it passes these arguments.
        for takers in (
            os.supports_fd,
            os.supports_dir_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if original in takers:
                takers.add(stand_in)
                _patches.on_undo(functools.partial(takers.discard, stand_in))
    _patch_method(os._Environ, "__getitem__", lambda _, name: _note_variable(name))
    _patch_method(os._Environ, "__iter__", lambda _: _note_variable(""))
    _patch_method(importlib._bootstrap, "_gcd_import", _note_import)
    if table.FOLDER_ENTRIES.holds():
        _patch_method(os.DirEntry, "stat", _note_status)
    else:  # this Python has sealed the class, so any entry may be asked
        _patch_method(os, "scandir", lambda path=".": _note([f"tree:{_path_of(path)}"]))


def _patch_method(owner: Any, name: str, note: Callable[..., None]) -> None:
    watched = _Watched(getattr(owner, name), note)
    _patches.set(owner, name, lambda *args, **kwargs: watched(*args, **kwargs))


def _note_status(path: Any, dir_fd: int | None = None, **_: object) -> None:
    if dir_fd is None and _is_data(name := _path_of(path)):
        _note([f"{kind}:{name}" for kind in _wanted()])


def _note_existence(path: Any, *_: object, dir_fd: int | None = None, **__: object) -> None:
    if dir_fd is None and _is_data(name := _path_of(path)):
        _note([f"status:{name}"])


def _note_folder() -> None:
    _note(["folder:"], only_users=True)


def _note_variable(name: str | bytes) -> None:
    """With no name, it has gone through them all."""
    if os.fsdecode(name) not in LAUNCHERS:
        _note([f"environment:{os.fsdecode(name)}"])


def _note_import(name: str, package: str | None = None, level: int = 0) -> None:
    _note([f"imported:{importlib.util.resolve_name('.' * level + name, package)}"])


def _note_files(given: Any, starts_program: bool) -> None:
    _note([PROGRAM] * starts_program, only_users=True)
    paths = map(_path_of, given if isinstance(given, list | tuple) else [given])
    _note([f"file:{path}" for path in paths if _is_data(path) and os.path.isfile(path)])


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    """For ways to reach a file that raise no `open` event."""
    if event in _EVENTS:
        _noted(_note_files, arguments[_EVENTS[event]], event in _STARTS)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _path_of(given: Any) -> str:
    """Of a descriptor too, where the system tells. Empty if there is none."""
    try:
        if isinstance(given, int):
            path = os.readlink(f"/proc/self/fd/{given}").removeprefix(os.path.join(os.getcwd(), ""))
            return path if os.path.exists(path) else ""
        return os.fsdecode(given)
    except (OSError, TypeError):
        return ""


def _is_data(path: str) -> bool:
    return bool(path) and file_access.is_users(path)


def _note(labels: list[str], only_users: bool = False) -> None:
    """The user's code must get the same answer throughout. A library may be making files of its own."""
    task = current_task()
    if task is None or (seen := task.access_log) is None or (asker := _asker()) is None:
        return
    is_users = _is_users(asker)
    for label in labels if is_users or not (only_users or _is_importing(asker)) else ():
        if seen.asked.get(label) is None:
            seen.asked[label] = (answer(label) or "") if is_users else None


def _callers() -> Iterator[FrameType]:
    """From the caller of the patched function outwards."""
    frame: FrameType | None = sys._getframe()
    while frame and _module(frame) == __name__:
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def _asker() -> FrameType | None:
    """The nearest caller outside the standard library, unless the question is Python's own, or ours."""
    for frame in _callers():
        if _module(frame) in _START_PROGRAMS:
            continue
        package = _module(frame).partition(".")[0]
        if package in ("gpucells", *_FOR_TRACEBACKS) or _module(frame) == "importlib.metadata":
            return None
        if package not in sys.stdlib_module_names or _is_users(frame):
            return frame
    return None


def _wanted() -> list[str]:
    """`exists` and `getmtime` both call `stat`. Counting times always would miss after every rewrite."""
    for frame in _callers():
        code = frame.f_code
        if code.co_name in ("stat", "lstat") and not _is_users(frame):  # it only passes the status on
            continue
        named = [
            kind for kind, fields in FIELDS.items() if any(map(functools.partial(_names, frame), fields))
        ]
        return ["status", *named, *(("size", "times") if _is_users(frame) else ())]
    return []


def _names(frame: FrameType, field: str) -> bool:
    return field in frame.f_code.co_names or field.removesuffix("_ns") in frame.f_code.co_names


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_users(frame: FrameType) -> bool:
    file = frame.f_globals.get("__file__")
    return _module(frame) == "__main__" or (isinstance(file, str) and not is_installed(file))


def _is_importing(frame: FrameType | None) -> bool:
    """Whether a library is being loaded, which happens once in a kernel and not once in a run."""
    while frame and not _is_users(frame):
        if frame.f_code.co_name == "<module>":
            return True
        frame = frame.f_back
    return False
