"""Finds the processes and shared-memory files that one test run has left, and none of another's."""

import contextlib
import os
import threading
import time
import uuid
from pathlib import Path

import psutil

from harness.processes import is_gone

MARK = "GPUCELLS_TEST_RUN"
SHARED_MEMORY = Path("/dev/shm")


class Leftovers:
    """A process is the run's if it has the mark in its environment, or descends from `root`.

    A file is the run's if such a process was seen to hold it, or its name has the id of one.
    """

    def __init__(self, root: int | None = None, folder: Path = SHARED_MEMORY) -> None:
        self.environment = {MARK: uuid.uuid4().hex}
        self.files: set[Path] = set()
        self._root = root
        self._folder = folder
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, args=(self._listing(),), daemon=True)
        self._watcher.start()

    def processes(self) -> set[psutil.Process]:
        found = set(psutil.Process(self._root).children(recursive=True)) if self._root else set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get(MARK) == self.environment[MARK]:
                    found.add(process)
        return {process for process in found if process.pid != self._root and not is_gone(process.pid)}

    def close(self, seconds: float = 20) -> list[str]:
        """What is still there after this long."""
        self._closed.set()
        self._watcher.join()
        deadline = time.monotonic() + seconds
        while (left := self._left()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return left

    def _left(self) -> list[str]:
        left = [str(path) for path in self.files if path.exists()]
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                command = " ".join(process.cmdline())
                if not (
                    process.ppid() == self._root and "resource_tracker" in command
                ):  # it ends with pytest
                    left.append(f"process {process.pid}: {command[:200]}")
        return left

    def _listing(self) -> set[Path]:
        return set(self._folder.glob("*"))

    def _watch(self, before: set[Path]) -> None:
        young: set[Path] = set()  # looked at twice, since a file exists before it is mapped
        while not self._closed.wait(0.05):
            now = self._listing()
            if doubtful := (young & now) | (now - before):
                for process in self.processes():
                    self.files |= _held(process, doubtful)
            young, before = now - before, now


def remove_semaphores(pid: int) -> None:
    """Before killing a process group. From Python 3.14 locks have names, which a member of it removes."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        if named := set(SHARED_MEMORY.glob("sem.*")):
            for path in set().union(*(_held(each, named) for each in (root, *root.children(recursive=True)))):
                path.unlink(missing_ok=True)


def _held(process: psutil.Process, files: set[Path]) -> set[Path]:
    held = {path for path in files if str(process.pid) in path.name.split("_")}  # as torch names them
    with contextlib.suppress(psutil.Error, OSError):
        paths = [each.path for each in process.open_files()]
        # By inode, because a semaphore is mapped under another name.
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        mapped = {line.split()[4] for line in lines if str(SHARED_MEMORY) in line}
        for path in files:
            with contextlib.suppress(FileNotFoundError):
                if str(path) in paths or str(os.stat(path).st_ino) in mapped:
                    held.add(path)
    return held
