"""A task's checkpoint, as objects. Where its bytes are kept is up to the kernel."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Protocol, TypeVar

from gpucells.execute.namespace import ABSENT
from gpucells.model.context import current_task
from gpucells.model.devices import gpu_index
from gpucells.model.errors import BadRequest, describe
from gpucells.serialize import archive
from gpucells.serialize.pickler import TravelError
from gpucells.store.entry import Part

T = TypeVar("T")
_NAME = "checkpoint"


class Storage(Protocol):
    def put(self, parts: list[Part]) -> None: ...

    def get(self, read: Callable[[Iterator[bytearray]], T]) -> T | None: ...


class Checkpoint:
    def __init__(self, storage: Storage, namespace: dict[str, Any], variable: Callable[[str], Any]) -> None:
        """`variable` gives a value as the task sees it, or ABSENT."""
        self._storage = storage
        self._variable = variable
        self._notebook = archive.Notebook(namespace, self._name_of, self._named)

    def save(self, value: object) -> None:
        try:
            parts = archive.pack({_NAME: value}, self._notebook)
        except TravelError as error:
            raise BadRequest(
                f"A {(error.culprit or type(value)).__name__} cannot be saved in a checkpoint "
                f"({describe(error.__cause__ or error)}). Save plain data, such as a `state_dict()`."
            ) from None
        self._storage.put(parts)

    def load(self, default: object) -> Any:
        found = self._storage.get(lambda parts: archive.unpack(parts, self._notebook, _place, sever=False))
        return default if found is None else found[_NAME]

    def _name_of(self, thing: Any) -> str | None:
        """The notebook's classes and functions go by name, so that a new kernel uses its own."""
        is_own = issubclass(type(thing), type | FunctionType) and thing.__module__ == "__main__"
        return thing.__qualname__ if is_own and self._variable(thing.__qualname__) is thing else None

    def _named(self, name: str) -> object:
        if (value := self._variable(name)) is ABSENT:
            raise NameError(f"The checkpoint needs `{name}`. Define it before loading.", name=name)
        return value


def _place(gpu: int) -> int | None:
    """The next attempt may have been given another GPU, or none."""
    task = current_task()
    here = gpu_index(task.device) if task and task.device else None
    if task and (here is not None and not task.has_several_gpus):
        return here
    torch = sys.modules.get("torch") or __import__("torch")
    return gpu if gpu < torch.cuda.device_count() else here
