"""Files each message from the kernel in its own cell, however late it comes."""

from __future__ import annotations

import itertools
import re
from typing import Any

from nbclient import NotebookClient
from nbformat import NotebookNode

_SHOWN = {"stream", "display_data", "update_display_data", "execute_result", "error", "clear_output"}
_FILED = _SHOWN | {"execute_input", "comm_open", "comm_msg", "comm_close"}
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)


class Outputs:
    """nbclient knows displays and widgets, but expects one cell at a time."""

    def __init__(self, notebook: NotebookNode, client: Any) -> None:
        self._notebook = notebook
        self._nbclient = NotebookClient(notebook, record_timing=False)
        self._nbclient.kc = client  # through which it answers for Output widgets
        self._clear_pending: dict[int, bool] = {}

    def file(self, message: dict[str, Any], index: int) -> NotebookNode | None:
        """Return the output that it added, if any."""
        is_echo = message["msg_type"] == "comm_msg" and _method(message) == "echo_update"
        if message["msg_type"] not in _FILED or is_echo:  # an echo holds a state that may be past
            return None
        nbclient = self._nbclient
        nbclient.clear_before_next_output = self._clear_pending.get(index, False)
        output = nbclient.process_message(message, self._notebook.cells[index], index)
        self._clear_pending[index] = nbclient.clear_before_next_output
        return output

    def finish(self) -> None:
        self._nbclient.set_widgets_metadata()
        for cell in self._notebook.cells:
            if cell.cell_type == "code":
                cell.outputs = _joined(cell.outputs)


def _method(message: dict[str, Any]) -> object:
    return message["content"]["data"].get("method")


def _joined(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Streams as a front end keeps them: in one piece, with only the last frame of a progress bar."""
    joined: list[NotebookNode] = []
    for (kind, name), group in itertools.groupby(outputs, lambda each: (each.output_type, each.get("name"))):
        if kind == "stream":
            text = _OVERWRITTEN.sub("", "".join(each.text for each in group))
            joined.append(NotebookNode(output_type=kind, name=name, text=text))
        else:
            joined.extend(group)
    return joined
