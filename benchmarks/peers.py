"""A chain and a hand-over on a thread pool, Dask and Ray.

Ray and Dask look outside addresses up by default. So each peer runs in a network namespace that has only
loopback, with a throw-away home and the settings that keep it there.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

CHAIN, LARGE, SETTLE = 200, 256 << 20, 0.05  # tasks; bytes; seconds between making a tensor and leaving
REPEATS = 5


def first(go):
    while not os.path.exists(go):
        time.sleep(0.01)
    return time.monotonic(), None


def link(times):
    return times[0], time.monotonic()


def produce(nbytes):
    import builtins

    import torch

    tensor = builtins.original = torch.ones(nbytes // 4)  # kept, so that a copy cannot get its address
    time.sleep(SETTLE)
    return tensor, (os.getpid(), tensor.data_ptr()), time.monotonic()


def consume(made):
    arrived = time.monotonic()
    tensor, place, left = made
    return arrived - left, place != (os.getpid(), tensor.data_ptr())


class Peer:
    def then(self, function, handle):
        return self.submit(function, handle)

    def get(self, handle):
        return handle.result()

    def chain(self):
        """Every task is submitted before the first ends."""
        with tempfile.TemporaryDirectory() as folder:
            handle = self.submit(first, f"{folder}/go")
            for _ in range(CHAIN):
                handle = self.then(link, handle)
            time.sleep(0.3)
            Path(folder, "go").touch()
            began, ended = self.get(handle)
        return (ended - began) / CHAIN

    def hand_over(self):
        return self.get(self.then(consume, self.submit(produce, LARGE)))


class Threads(Peer):
    def __init__(self):
        pool = ThreadPoolExecutor()
        self.submit, self.close = pool.submit, pool.shutdown

    def then(self, function, handle):
        return self.submit(lambda: function(handle.result()))


class Dask(Peer):
    def __init__(self, processes):
        from distributed import Client, LocalCluster
        from distributed.comm import inproc

        inproc.global_manager._ip = "127.0.0.1"  # or it looks up a route to a public address
        if processes:
            self._cluster = LocalCluster(host="127.0.0.1", dashboard_address=None)
        else:  # which refuses `host`, and without these serves on every interface
            local = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
            self._cluster = LocalCluster(processes=False, **local)
        self._client = Client(self._cluster)

    def submit(self, function, value):
        return self._client.submit(function, value, pure=False)

    def close(self):
        self._client.close()
        self._cluster.close()


class RayTasks(Peer):
    def __init__(self):
        import ray

        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", num_gpus=1)
        self.get, self.close = ray.get, ray.shutdown
        self._remote = {function: ray.remote(function) for function in (first, link, produce, consume)}

    def submit(self, function, value):
        return self._remote[function].remote(value)


class RayActor(RayTasks):
    def __init__(self):
        import ray

        super().__init__()
        functions = {function.__name__: staticmethod(function) for function in self._remote}
        actor = ray.remote(num_gpus=1)(type("Device", (), functions)).remote()
        self._remote = {function: getattr(actor, function.__name__) for function in self._remote}


FLOOR = "Thread pool"  # which infers and schedules nothing
PEERS = {
    FLOOR: Threads,
    "Dask threads": lambda: Dask(processes=False),
    "Dask processes": lambda: Dask(processes=True),
    "Ray tasks": RayTasks,
    "Ray actor": RayActor,
}


def measure(name: str) -> dict[str, float]:
    """In a fresh process. Times are in seconds."""
    ip = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
    if not (ip and shutil.which("unshare")):
        sys.exit("The peers need Linux with `unshare` and `ip`, which keep them on loopback.")
    unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, as a socket's path must be
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray asks which cloud this is
        env = os.environ | dict.fromkeys(["HOME", "TMPDIR", "RAY_TMPDIR"], home)
        env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        env |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "0"}
        result = Path(home, "result.json")
        up = ["sh", "-c", '"$0" link set lo up && exec "$@"', ip]
        command = [*unshare, *up, sys.executable, "-P", __file__, name, result]
        child = subprocess.run(command, env=env, capture_output=True, text=True)
        if not result.exists():
            sys.exit(f"{name} failed:\n{child.stderr[-2000:]}")
        return json.loads(result.read_text())


def _measure_here(name: str, result: str) -> None:
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        sys.exit("This must run in a network namespace that has only loopback. Use `make bench`.")
    peer = PEERS[name]()
    try:
        chains = [peer.chain() for _ in range(1 + 2)][1:]
        seconds, copied = zip(*[peer.hand_over() for _ in range(1 + REPEATS)][1:], strict=True)
    finally:
        peer.close()
    Path(result).write_text(
        json.dumps({"chain": median(chains), "hand-over": median(seconds), "copied": any(copied)})
    )


if __name__ == "__main__":
    _measure_here(*sys.argv[1:])
