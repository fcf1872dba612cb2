"""A run's outputs and widgets, as a notebook saves them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import output_from_msg

from gpucells.model.outputs import KINDS, Output, OutputArea

_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)


class CellArea(OutputArea):
    """Keeps the cell's own outputs current, since papermill saves the notebook while it runs."""

    def __init__(self, cell: NotebookNode, on_output: Callable[[NotebookNode], None]) -> None:
        super().__init__()
        self.cell = cell
        self._on_output = on_output

    def append(self, output: Output) -> None:
        node = output_from_msg({"header": {"msg_type": output.kind}, "content": output.content})
        super().append(output)
        output.content = node  # so that an update changes the cell
        self.cell.outputs.append(node)
        self._on_output(node)

    def clear(self) -> None:
        super().clear()
        self.cell.outputs.clear()

    def finish(self) -> None:
        """Leave streams as a front end does: in one piece, with only the last frame of a progress bar."""
        self.cell.outputs = [
            NotebookNode(content, output_type=kind, text=_OVERWRITTEN.sub("", content["text"]))
            if kind == "stream"
            else content
            for kind, content in self.messages()
        ]


class Widgets:
    """nbclient keeps their state, and answers for Output widgets as a front end would."""

    def __init__(self, notebook: NotebookNode, client: Any) -> None:
        self._nbclient = NotebookClient(notebook, record_timing=False)
        self._nbclient.kc = client

    def take(self, request: str, message: dict[str, Any]) -> bool:
        """Return False for a message that is not for a widget."""
        kind, nbclient = message["msg_type"], self._nbclient
        if kind == "comm_msg" and message["content"]["data"].get("method") == "echo_update":
            return True  # an echo holds a state that may be past
        is_caught = kind in KINDS and bool(nbclient.output_hook_stack.get(request))
        if taken := is_caught or kind in ("comm_open", "comm_msg", "comm_close"):
            nbclient.process_message(message, NotebookNode(outputs=[]), 0)
        return taken

    def finish(self) -> None:
        self._nbclient.set_widgets_metadata()
