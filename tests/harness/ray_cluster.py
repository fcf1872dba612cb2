"""A real Ray cluster on one machine, in a network namespace that has only loopback.

By default Ray probes outside addresses, so whatever may connect to it or start it runs in there.
"""

import contextlib
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from harness.gates import Gates
from harness.kernel import Kernel
from harness.machines import CPU, Machine

NODES = Path(__file__).with_name("ray_nodes.py")


@dataclass(frozen=True)
class _Inside(Machine):
    enter: tuple[str, ...] = ()

    @property
    def launcher(self) -> list[str]:
        return [*self.enter, *super().launcher]


@functools.cache
def _way_in() -> tuple[list[str], list[str]] | str:
    """The commands that make a namespace and that enter it, or why there are none."""
    ip = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
    if not (ip and shutil.which("unshare") and shutil.which("nsenter")):
        return "it takes unshare, nsenter and ip"
    for make, enter in (([], []), (["--map-root-user"], ["--user", "--preserve-credentials"])):
        unshare = ["unshare", "--net", *make, "sh", "-c", f'{ip} link set lo up && exec "$@"', "sh"]
        result = subprocess.run([*unshare, "true"], capture_output=True, text=True)
        if not result.returncode:
            return unshare, ["nsenter", "--net", *enter]
    return result.stderr.strip()


class RayCluster:
    """Two nodes, each with two GPUs that exist only in Ray's books."""

    def __init__(self) -> None:
        if isinstance(way := _way_in(), str):
            pytest.skip(f"cannot make a network namespace for Ray: {way}")
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # short, as a socket's path must be
        self.gates = Gates(self.folder)
        self.apart = self.folder / "apart"
        self.apart.mkdir()
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
        self._settings = {
            "HOME": str(self.folder),
            "PROBE_GATES": str(self.folder / "gates"),
            "RAY_TMPDIR": str(self.folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every address at 127.0.0.1
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_ADDRESS": "",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
        }
        with open(self.folder / "log", "w") as log:
            self._keeper = subprocess.Popen(
                [*way[0], sys.executable, "-P", str(NODES), os.readlink("/proc/self/ns/net")],
                env=CPU.environment(self.folder) | self._settings | {"CUDA_VISIBLE_DEVICES": "90,91"},
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self._enter = (*way[1], "--target", str(self._keeper.pid))
        try:
            self.address, self.head = self._ask("start")
            self.other = self._ask("add")
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def kernel(self, **env: str):
        """A new kernel in the namespace, with gpucells loaded and RAY_ADDRESS set.

        It has a disk of its own at `self.apart`, where the nodes see another folder.
        """
        mount = ("unshare", "--mount", "sh", "-c", f'mount -t tmpfs none {self.apart} && exec "$@"', "sh")
        settings = self._settings | {"RAY_ADDRESS": self.address} | env
        kernel = Kernel(_Inside("ray", enter=(*self._enter, *mount)), **settings)
        kernel.gates = self.gates
        try:
            kernel.run("from probe import *\nimport gpucells, os\n%load_ext gpucells")
            kernel.run("%config GPUCells.assume_safe = ['probe', 'ray']")  # tests ask it where they are
            yield kernel
        finally:
            kernel.close()

    def kill_other_node(self) -> None:
        self._ask("kill")

    def replace_other_node(self) -> None:
        self.other = self._ask("add")

    def free_gpus(self) -> float:
        return self._ask("free")

    def processes(self, title: str = "") -> list[psutil.Process]:
        """Those in the namespace whose command line holds this."""
        found = []
        for process in map(psutil.Process, self._ask("processes")):
            with contextlib.suppress(psutil.Error):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def close(self) -> None:
        self._keeper.communicate(timeout=60)  # the end of its input makes it end everything in there
        shutil.rmtree(self.folder)

    def _ask(self, command: str):
        print(command, file=self._keeper.stdin, flush=True)
        answer = self._keeper.stdout.readline()
        assert answer, (self.folder / "log").read_text()[-3000:]
        return json.loads(answer)
