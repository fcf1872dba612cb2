"""The kernel's widget for each one that a task makes in a worker. A page that reloads finds them here."""

from __future__ import annotations

import functools
import operator
from typing import Any

import ipywidgets
from ipykernel.jsonutil import json_clean

from gpucells.workers.messages import WidgetMessage


class Mirror(ipywidgets.Widget):  # type: ignore[misc]
    def __init__(self, opening: WidgetMessage) -> None:
        self._mirrored = _state_in(opening)
        for name in ("_model_name", "_model_module", "_model_module_version"):
            self.set_trait(name, self._mirrored[name])
        super().__init__(model_id=opening.widget)

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> dict[str, Any]:
        return {name: value for name, value in self._mirrored.items() if key is None or name in key}

    def set_state(self, sync_data: dict[str, Any]) -> None:
        """What the front end changes does not reach the worker."""

    def follow(self, message: WidgetMessage) -> None:
        if message.kind == "close":
            self.close()
        elif message.data["method"] == "update":
            self._mirrored |= (changes := _state_in(message))
            self.send_state(list(changes))
        elif message.data["method"] == "custom":
            self.send(message.data["content"], message.buffers)


def _state_in(message: WidgetMessage) -> dict[str, Any]:
    state: dict[str, Any] = json_clean(message.data["state"])
    for (*path, last), buffer in zip(message.data["buffer_paths"], message.buffers, strict=True):
        functools.reduce(operator.getitem, path, state)[last] = buffer
    return state
