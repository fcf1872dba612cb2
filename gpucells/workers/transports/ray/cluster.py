"""A Ray cluster's GPUs and nodes as devices, named like `ray:ab12cd/gpu0` and `ray:ab12cd/cpu`."""

from __future__ import annotations

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # marked as a DeveloperAPI
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from gpucells.model import forks
from gpucells.model.errors import BadRequest
from gpucells.model.spec import CPU, TaskSpec
from gpucells.workers.messages import Link, Receiver
from gpucells.workers.transports.ray.connection import Connection
from gpucells.workers.transports.ray.link import Place, RayLink

# Of a GPU that is ours as a whole. It only makes Ray show the GPU to the actor: the scheduler shares it out.
_SLIVER = 0.001


@dataclass(frozen=True, slots=True)
class _Node:
    id: str
    host: str
    gpus: int
    has_cpus: bool  # a head that is to run nothing declares none

    @property
    def label(self) -> str:
        return f"ray:{self.id[:6]}"


class Cluster:
    def __init__(self) -> None:
        self._connection = Connection()
        self._lock = forks.lock()
        self._nodes: dict[str, _Node] = {}  # by label, with those that have died
        self._lost: set[str] = set()  # their labels
        self._reserved: dict[str, Any] = {}  # by device, the placement group that holds its GPU

    @property
    def is_connected(self) -> bool:
        return self._connection.is_open

    def devices(self, spec: TaskSpec) -> list[str]:
        """Each node's first device, then each node's second, so that tasks spread over nodes."""
        _refuse_unsupported(spec)
        wanted, nodes = spec.resources, self._survey()
        if wanted.device != CPU:
            if gpus := self._gpus(nodes):
                return gpus
            if wanted.required and wanted.gpus:
                raise BadRequest("GPUCells.require_gpu is set, and no node of the Ray cluster has a GPU.")
        return [f"{node.label}/{CPU}" for node in [node for node in nodes if node.has_cpus] or nodes]

    def is_lost(self, device: str) -> bool:
        """As far as is known, without asking Ray."""
        return device.partition("/")[0] in self._lost

    def start_worker(self, device: str, receive: Receiver) -> Link:
        label, _, kind = device.partition("/")
        node = self._nodes.get(label)  # None for a task that was queued for an earlier cluster
        place = Place(
            node=f"Ray node {label.removeprefix('ray:')}" + (f" at {node.host}" if node else ""),
            has_gpu=kind != CPU,
            reserve=lambda: self._reserve(self._nodes[label], device),
            is_lost=lambda: all(each.label != label for each in self._survey()),
        )
        return RayLink(self._connection, place, receive)

    def close(self) -> None:
        with self._lock:
            groups, self._reserved = self._reserved.values(), {}
        for group in groups if self.is_connected else ():
            with contextlib.suppress(ray.exceptions.RayError):
                remove_placement_group(group)

    def _survey(self) -> list[_Node]:
        """The living nodes."""
        nodes = sorted((_node(each) for each in ray.nodes() if each["Alive"]), key=lambda node: node.id)
        with self._lock:
            self._nodes |= {node.label: node for node in nodes}
            self._lost = self._nodes.keys() - {node.label for node in nodes}
        return nodes

    def _gpus(self, nodes: list[_Node]) -> list[str]:
        """Those that we hold and those that are free. If others hold them all, all: the task then waits."""
        available = available_resources_per_node()
        every = [[f"{node.label}/gpu{number}" for number in range(node.gpus)] for node in nodes]
        usable = []
        for node, devices in zip(nodes, every, strict=True):
            free = int(available.get(node.id, {}).get("GPU", 0))
            held = [device for device in devices if device in self._reserved]
            usable.append(held + [device for device in devices if device not in held][:free])
        rounds = itertools.zip_longest(*(usable if any(usable) else every))
        return [device for devices in rounds for device in devices if device]

    def _reserve(self, node: _Node, device: str) -> dict[str, Any]:
        if device.endswith(CPU):
            return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.id, soft=False)}
        # An actor cannot ask for one GPU of several, but all actors in a bundle get the same.
        with self._lock:
            if device not in self._reserved:
                self._reserved[device] = placement_group(
                    [{"GPU": 1}], bundle_label_selector=[{"ray.io/node-id": node.id}]
                )
            strategy = PlacementGroupSchedulingStrategy(self._reserved[device], 0)
        return {"num_gpus": _SLIVER, "scheduling_strategy": strategy}


def _node(info: dict[str, Any]) -> _Node:
    resources = info["Resources"]
    return _Node(info["NodeID"], info["NodeManagerAddress"], int(resources.get("GPU", 0)), "CPU" in resources)


def _refuse_unsupported(spec: TaskSpec) -> None:
    if spec.scatter:
        raise BadRequest(
            "--scatter uses this machine's GPUs. With `--backend ray`, use --map over the parts."
        )
    if spec.resources.memory or spec.resources.memory_limit:
        raise BadRequest(
            "--mem and --mem-limit need a GPU of this machine. With `--backend ray`, ask for a share "
            "instead, as in `--gpus 0.5`."
        )
