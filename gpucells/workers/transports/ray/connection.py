"""The kernel's connection to a Ray cluster that someone else started."""

from __future__ import annotations

import logging
import os
import socket
from urllib.parse import urlsplit

import ray

from gpucells.model.errors import BadRequest, describe

_PATIENCE = 10.0  # seconds


class Connection:
    """Most of Ray's functions start a cluster when there is no connection, so ask `is_open` first."""

    def __init__(self) -> None:
        if not ray.is_initialized():
            _connect(os.environ.get("RAY_ADDRESS", ""))
        self._identity = _identity()

    @property
    def is_open(self) -> bool:
        """False after `ray.shutdown()`, even if the user has connected again."""
        return bool(ray.is_initialized()) and _identity() == self._identity


def _identity() -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _connect(address: str) -> None:
    if address in ("", "local"):  # either would make Ray start one
        raise BadRequest(
            "--backend ray needs a Ray cluster, and gpucells never starts one. Call `ray.init(...)` in a "
            "cell above, or set RAY_ADDRESS to the address of a running cluster."
        )
    try:
        if address != "auto":
            _knock(address)
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except Exception as error:
        raise BadRequest(
            f"Could not connect to the Ray cluster at RAY_ADDRESS={address} ({describe(error)}). Check the "
            "address, and that the cluster is running."
        ) from None


def _knock(address: str) -> None:
    """Ray would go on trying a wrong address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), _PATIENCE).close()
