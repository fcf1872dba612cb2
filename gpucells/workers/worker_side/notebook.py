"""Let libraries in a worker find that they are in a notebook, and send their widgets to the kernel."""

from __future__ import annotations

import builtins
import contextlib
import importlib
import os
import sys
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

from gpucells.model.outputs import Content, OutputArea
from gpucells.patching.patches import Patches
from gpucells.workers.messages import Output, WidgetMessage

_TARGET = "jupyter.widget"


class Notebook:
    """It stands in for the shell's `kernel`, and for that kernel's `comm_manager`."""

    def __init__(self, shell: Any, tell: Callable[[object], None]) -> None:
        self.comm_manager = self
        self._tell = tell
        self._pid = os.getpid()
        self._areas: dict[str, OutputArea] = {}  # of Output widgets
        self._catching: list[str] = []  # those whose `with` block is open
        type(shell).__name__ = type(shell).__qualname__ = "ZMQInteractiveShell"
        type(shell).__module__ = "ipykernel.zmqshell"
        shell.config.IPKernelApp.parent_appname = ""
        shell.kernel = self
        comm_class = type("Comm", (_Comm,), {"kernel": self})
        patches = Patches()  # for as long as the worker lives
        patches.set(builtins, "get_ipython", shell.get_ipython)
        with contextlib.suppress(ImportError):  # another machine need not have it
            importlib.import_module("ipykernel.zmqshell")
            patches.set(importlib.import_module("ipykernel.comm"), "Comm", comm_class)
        patches.when_imported("comm", lambda comm: patches.set(comm, "create_comm", comm_class().another))

    def get_parent(self, channel: str | None = None) -> dict[str, Any]:
        return {"header": {"msg_id": "task"}}

    def register_target(self, name: str, callback: object) -> None:
        """The front end cannot reach a worker."""

    def publish(self, kind: str, widget: str, data: Any, buffers: Any) -> None:
        """An Output widget is filled here, since its cell's messages may be held back or recorded."""
        if kind == "message" and "msg_id" in data.get("state", ()):
            self._catching = [each for each in self._catching if each != widget]
            if data["state"].pop("msg_id"):
                self._catching.append(widget)
            if not data["state"]:
                return
        if kind == "close":
            self._areas.pop(widget, None)
        if os.getpid() == self._pid:
            self._tell(WidgetMessage(kind, widget, data, [bytes(each) for each in buffers or ()]))

    def catches(self, output: Output) -> bool:
        for widget in self._catching[-1:]:
            area = self._areas.setdefault(widget, OutputArea())
            if not area.add(output.kind, output.content):
                return False
            if not area.clear_pending:
                state = {"outputs": [_as_saved(*each) for each in area.messages()]}
                self.publish("message", widget, {"method": "update", "state": state, "buffer_paths": []}, ())
            return True
        return False

    def reset(self) -> None:
        """The kernel keeps what the last task's widgets showed."""
        self._catching = []
        if widgets := sys.modules.get("ipywidgets"):
            widgets.Widget.close_all()


def _as_saved(kind: str, content: Content) -> Content:
    return {"output_type": kind} | {key: value for key, value in content.items() if key != "transient"}


class _Comm:
    kernel: Notebook

    def __init__(
        self, target_name: str = "", data: Any = None, buffers: Any = None, comm_id: str = "", **_: Any
    ) -> None:
        self.comm_id = comm_id or uuid.uuid4().hex
        self._is_widget = target_name == _TARGET
        self._publish("open", data, buffers)

    def another(self, *args: Any, **options: Any) -> _Comm:
        return type(self)(*args, **options)

    def send(self, data: Any = None, metadata: Any = None, buffers: Any = None) -> None:
        self._publish("message", data, buffers)

    def close(self, *args: Any, **options: Any) -> None:
        self._publish("close", {}, ())

    def on_msg(self, callback: object) -> None:
        """The front end cannot reach a worker."""

    on_close = on_msg

    def _publish(self, kind: str, data: Any, buffers: Any) -> None:
        if self._is_widget:
            self.kernel.publish(kind, self.comm_id, data, buffers)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a widget cannot be pickled")
