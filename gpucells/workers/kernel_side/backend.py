"""All that the kernel keeps about workers. Nothing here is loaded or started until a task needs one."""

from __future__ import annotations

import importlib.util
import sys
from typing import TYPE_CHECKING

from gpucells.core.hooks import Backend
from gpucells.core.state import Core
from gpucells.model.claims import Claims
from gpucells.model.errors import BadRequest
from gpucells.model.spec import RAY, TaskSpec
from gpucells.workers.kernel_side.accelerators import Accelerators
from gpucells.workers.kernel_side.directory import BlockDirectory
from gpucells.workers.kernel_side.log_versions import LogVersions
from gpucells.workers.kernel_side.pool import Site, Workers

if TYPE_CHECKING:
    from gpucells.workers.messages import Link, Receiver
    from gpucells.workers.transports.ray.cluster import Cluster


class WorkerBackend(Backend):
    def __init__(self, core: Core) -> None:
        self._our_gpus = core.inventory.as_visible_devices
        self.directory = BlockDirectory(
            lambda: core.atomically(lambda: [task.cell.claims for task in core.live.values()])
        )
        self.workers = Workers(self._connect, lambda worker: bool(self.directory.held_only_by(worker)))
        self.accelerators, self.log_versions = Accelerators(core), LogVersions(core)
        self.copied_files: set[str] = set()  # to or from a node
        self._cluster: Cluster | None = None

    @property
    def holds_results(self) -> bool:
        return bool(self.directory)

    def drop_copies(self, claims: Claims) -> None:
        self.directory.drop_changed(claims)

    def bytes_on(self, device: str) -> int:
        return self.directory.bytes_on(device)

    def workers_on(self, device: str) -> int:
        return self.workers.count(device)

    def copies_on(self, device: str) -> int:
        return self.directory.copies_on(device)

    def devices(self, spec: TaskSpec) -> list[str]:
        """Raises BadRequest if Ray is missing, or there is no cluster to use."""
        if self._cluster is None or not self._cluster.is_connected:
            if importlib.util.find_spec("ray") is None:
                raise BadRequest("--backend ray needs Ray. Install it with `pip install 'gpucells[ray]'`.")
            from gpucells.workers.transports.ray.cluster import Cluster

            self.workers.end("ended when Ray was shut down", RAY)
            self._cluster = Cluster()
        return self._cluster.devices(spec)

    def _connect(self, site: Site, receive: Receiver) -> Link:
        if site.backend == RAY:
            assert self._cluster is not None  # it named the device
            return self._cluster.start_worker(site.device, receive)
        if sys.platform == "win32":
            raise BadRequest("Worker processes need Linux or macOS. Remove --backend, or use WSL.")
        from gpucells.workers.transports.process import ProcessLink

        return ProcessLink(self._our_gpus() if site.sees_our_gpus else site.device, receive)

    def close(self) -> None:
        self.directory.fetch_all()
        self.workers.end("was ended when gpucells was unloaded")
        if self._cluster:
            self._cluster.close()
