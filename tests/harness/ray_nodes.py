"""Runs inside the network namespace, and keeps the nodes. It answers one command a line, in JSON."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

NODE = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1"}
SETTINGS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,  # a refused connection then shows a dead node in seconds
    "enable_worker_prestart": False,
}


class Nodes:
    def start(self):
        from ray._private.state import GlobalState
        from ray._raylet import GcsClientOptions
        from ray.cluster_utils import Cluster

        self._cluster = Cluster(shutdown_at_exit=False)
        head = self._cluster.add_node(**NODE, include_dashboard=False, _system_config=SETTINGS)
        self._state = GlobalState()
        self._state._initialize_global_state(GcsClientOptions.create(head.gcs_address, None, True, False))
        return head.gcs_address, head.node_id[:6]

    def add(self):
        self._other = self._cluster.add_node(**NODE)
        return self._other.node_id[:6]

    def kill(self):
        self._cluster.remove_node(self._other, allow_graceful=False)

    def free(self):
        return self._state.available_resources().get("GPU", 0)

    def processes(self):
        """The namespace was made for this process, so the tests started every other one in it."""
        ours, found = os.readlink("/proc/self/ns/net"), []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                found += [int(folder.name)] if os.readlink(folder / "ns/net") == ours else []
        return [pid for pid in found if pid != os.getpid()]


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must not reach a network"
    assert os.readlink("/proc/self/ns/net") != sys.argv[1], "this is still the namespace of the tests"
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    nodes = Nodes()
    try:
        for command in sys.stdin:
            print(json.dumps(getattr(nodes, command.strip())()), file=answers, flush=True)
    finally:
        while pids := nodes.processes():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.05)
    os._exit(0)  # Ray's own clean-up would wait for the head


if __name__ == "__main__":
    main()
