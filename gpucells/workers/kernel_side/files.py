"""Copying the notebook's files to a node that lacks the kernel's disk, and a task's files back."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import time
import uuid
from collections.abc import Iterable
from typing import Any

from gpucells.core.task import Task
from gpucells.model import paths
from gpucells.model.claims import Claims
from gpucells.model.context import on_behalf_of
from gpucells.model.errors import CannotPlace, describe
from gpucells.model.snapshots import Transfer
from gpucells.workers.disk import CHUNK, Disk, Version, folder_of
from gpucells.workers.kernel_side.pool import Worker
from gpucells.workers.messages import OnDisk

_LOADED = time.time()


class _NodesDisk:
    """A `Disk` in a worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self._worker.request(OnDisk(method, arguments))


class Files:
    def __init__(self, task: Task, worker: Worker, copied: set[str]) -> None:
        """`copied` has every path that has ever gone to or come from a node."""
        self._task = task
        self._worker = worker
        self._copied = copied
        self._folder = os.path.join(os.getcwd(), "")
        self._here, self._there = Disk(self._folder), _NodesDisk(worker)
        self._seen: set[str] = set()  # patterns
        self._watched: set[str] = set()  # those that the task may write
        self._same: set[str] = set()  # files that the node had as the kernel has them
        self._before: dict[str, Version] = {}  # on the node

    def send(self, steps: list[Claims]) -> None:
        """Before the last of these statements. A file older than the kernel is data that nodes have too."""
        with on_behalf_of(None):
            certain = self._unshared(path for step in steps for path in step.files_written)
            assumed = self._unshared(path for step in steps for path in step.files_assumed)
            written = (certain | assumed) - self._watched
            patterns = self._unshared(path for step in steps for path in step.files_read) - self._seen
            self._seen |= patterns
            ours = self._here.versions(patterns | written)
            theirs = self._there.versions(written) if written else {}
            self._before = theirs | self._before
            wanted = {
                path for path, version in ours.items() if self._is_notebooks(path, version) or path in certain
            }
            for path in assumed & ours.keys():  # a library is given it, and may add to it
                if path not in theirs or theirs[path].nbytes != ours[path].nbytes:
                    wanted.add(path)
            self._update(wanted | (patterns & self._copied), ours)
            for folder in filter(os.path.isdir, {*written, *map(folder_of, written)}):
                self._there.make_folder(folder)
            self._watched |= written

    def supply(self, path: str, to_change: bool) -> None:
        """For a file that no claim named."""
        with on_behalf_of(None):
            ours = self._here.versions([path]) if os.path.isfile(path) else {}
            is_wanted = ours and self._is_near(path) and (to_change or self._is_notebooks(path, ours[path]))
            if (is_wanted or path in self._copied) and self._unshared([path]):
                self._update({path}, ours)

    def fetch(self) -> None:
        with on_behalf_of(None):
            heard = self._unshared(filter(self._is_near, self._there.all_written()))
            theirs = self._there.versions(self._watched | heard) if self._watched or heard else {}
            for path, version in theirs.items():
                if version != self._before.get(path) and (path in heard or not self._is_nodes_own(path)):
                    self._copy(path, version, to_kernel=True)
            for path in (self._before.keys() - theirs.keys()) & self._same:
                self._here.remove(path)

    def _update(self, wanted: set[str], ours: dict[str, Version]) -> None:
        if not (wanted := wanted - self._same):
            return
        theirs = self._there.versions(wanted)
        written = self._there.all_written()
        for path in list(wanted):
            is_watched = any(paths.may_overlap(path, pattern) for pattern in self._watched)
            if path in written or (is_watched and theirs.get(path) != self._before.get(path)):  # by the task
                wanted.remove(path)
            elif path not in ours:
                self._there.remove(path)
                self._before.pop(path, None)
            elif ours[path] != theirs.get(path):
                self._copy(path, ours[path], to_kernel=False)
        self._before |= self._there.versions(wanted)
        self._watched |= wanted
        self._same |= wanted

    def _copy(self, path: str, version: Version, to_kernel: bool) -> None:
        ends: list[tuple[Any, str]] = [(self._there, str(self._worker.site)), (self._here, "the kernel")]
        (source, start), (target, end) = ends if to_kernel else reversed(ends)
        token = uuid.uuid4().hex
        try:
            for offset in range(0, version.nbytes or 1, CHUNK):
                is_last = offset + CHUNK >= version.nbytes
                target.write(path, token, source.read(path, offset), version if is_last else None)
        except OSError as error:
            raise CannotPlace(
                f"`{paths.shown(path)}` could not be copied from {start} to {end}, which has another disk "
                f"({describe(error)}). Use a folder that both can write to."
            ) from None
        self._copied.add(path)
        self._task.add_transfer(
            Transfer(paths.shown(path), version.nbytes, "network", start, end, time.time())
        )

    def _is_nodes_own(self, path: str) -> bool:
        """Only a guess matches it, and it is in a folder that only the node had, such as Ray's logs."""
        folder = os.path.dirname(path)
        if os.path.isdir(folder):
            return False
        while not os.path.isdir(os.path.dirname(folder)):
            folder = os.path.dirname(folder)
        is_named = any(each.startswith(folder) for each in self._watched - self._same)
        return not is_named and any(each.startswith(folder + os.sep) for each in self._before)

    def _is_notebooks(self, path: str, version: Version) -> bool:
        return path in self._copied or version.modified >= _kernel_started() * 1e9

    def _is_near(self, path: str) -> bool:
        """Hidden folders hold a machine's own caches and keys, and elsewhere a new file is its scratch."""
        inside = path.removeprefix(self._folder)
        is_hidden = any(part.startswith(".") for part in inside.split(os.sep))
        return not is_hidden and (inside != path or os.path.isfile(path))

    def _unshared(self, patterns: Iterable[str]) -> set[str]:
        whole = (os.path.join(self._folder, pattern) for pattern in list(patterns))
        return {
            each for each in whole if not self._is_shared(each if os.path.isdir(each) else folder_of(each))
        }

    def _is_shared(self, folder: str) -> bool:
        """Whether the node sees a file that is made there."""
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        known = self._worker.shared_folders
        if (key := (self._folder, folder)) not in known:
            try:
                with tempfile.NamedTemporaryFile(dir=folder, prefix=".gpucells-") as marker:
                    known[key] = bool(self._there.versions([marker.name]))
            except OSError:  # the notebook cannot have written there, nor can it take a file
                known[key] = True
        return known[key]


@functools.cache
def _kernel_started() -> float:
    with contextlib.suppress(OSError), open("/proc/self/stat") as file:
        since_boot = int(file.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
    return _LOADED
