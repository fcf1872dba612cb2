"""The test's side of `probe.gate` and `probe.stuck`. Files carry it, so it works while the kernel is busy."""

import contextlib
import os
import shutil
from pathlib import Path


class Gates:
    def __init__(self, folder: Path) -> None:
        self._folder = folder / "gates"

    def reached(self, name: str = "gate") -> bool:
        return (self._folder / f"{name}.reached").exists()

    def open(self, name: str = "gate") -> None:
        (self._folder / f"{name}.open").touch()
        with contextlib.suppress(OSError):  # nobody is stuck there
            pipe = os.open(self._folder / f"{name}.pipe", os.O_WRONLY | os.O_NONBLOCK)
            os.write(pipe, b"\n")
            os.close(pipe)

    def open_all(self) -> None:
        for arrival in self._folder.glob("*.reached"):
            self.open(arrival.stem)

    def open_for_good(self) -> None:
        """Also those that a task has yet to reach, until `forget`."""
        (self._folder / "all").touch()
        self.open_all()

    def forget(self) -> None:
        shutil.rmtree(self._folder)
        self._folder.mkdir()
