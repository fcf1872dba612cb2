"""What a front end holds for each cell, built from the kernel's messages."""

import re
from dataclasses import dataclass, field

from nbformat import NotebookNode
from nbformat.v4 import output_from_msg

_OUTPUTS = {"stream", "display_data", "execute_result", "error"}


def without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)


@dataclass
class OutputArea:
    outputs: list[NotebookNode] = field(default_factory=list)
    _clear_before_next: bool = field(default=False, repr=False)

    def add(self, output: NotebookNode) -> None:
        if self._clear_before_next:
            self.clear(wait=False)
        self.outputs.append(output)

    def clear(self, wait: bool) -> None:
        self._clear_before_next = wait
        if not wait:
            self.outputs.clear()

    @property
    def stdout(self) -> str:
        return "".join(o.text for o in self._of("stream") if o.name == "stdout")

    @property
    def stderr(self) -> str:
        return "".join(o.text for o in self._of("stream") if o.name == "stderr")

    @property
    def displays(self) -> list[dict]:
        """The mime bundles on show, the last expression's included. An emptied display is not on show."""
        return [o.data for o in self._of("display_data", "execute_result") if o.data]

    @property
    def texts(self) -> list[str]:
        return [bundle.get("text/plain") for bundle in self.displays]

    @property
    def result(self) -> str | None:
        """The text of the last expression."""
        return next((o.data["text/plain"] for o in self._of("execute_result")), None)

    @property
    def errors(self) -> list[NotebookNode]:
        return self._of("error")

    @property
    def error(self) -> str:
        """How the cell failed, as "Name: message"; empty if it did not."""
        raised = "".join(f"{o.ename}: {o.evalue}" for o in self.errors)
        # IPython prints a UsageError to stderr instead of sending an error message.
        return raised or "".join(re.findall(r"UsageError.*", self.stderr, re.S))

    @property
    def traceback(self) -> str:
        return without_colour("\n".join(line for o in self.errors for line in o.traceback))

    @property
    def text(self) -> str:
        """Everything readable, for tests that do not care whether it was printed or displayed."""
        shown = [str(v) for bundle in self.displays for mime, v in bundle.items() if mime.startswith("text/")]
        return "\n".join(filter(None, [self.stdout, self.stderr, *shown, self.error]))

    def _of(self, *kinds: str) -> list[NotebookNode]:
        return [o for o in self.outputs if o.output_type in kinds]


@dataclass
class Cell(OutputArea):
    source: str = ""
    count: int | None = None
    reply: dict | None = field(default=None, repr=False)
    idle: bool = False
    in_widget: OutputArea = field(default_factory=OutputArea, repr=False)  # caught by `with Output():`

    @property
    def answered(self) -> bool:
        return self.idle and self.reply is not None


class Page:
    """Files each message under the request that it names as its parent, however late it comes."""

    def __init__(self) -> None:
        self.cells: dict[str, Cell] = {}
        self._displays: dict[str, list[NotebookNode]] = {}
        self._caught_by: dict[str, str] = {}  # Output widget -> the request whose output it catches

    def absorb(self, message: dict) -> None:
        kind, content = message["msg_type"], message["content"]
        request = message["parent_header"].get("msg_id")
        display_id = (content.get("transient") or {}).get("display_id")
        for output in self._displays.get(display_id, []):
            output.update(data=content["data"], metadata=content["metadata"])
        if kind == "comm_msg" and "msg_id" in (state := content["data"].get("state", {})):
            self._caught_by[content["comm_id"]] = state["msg_id"]
        if (cell := self.cells.get(request)) is None:
            return
        area = cell.in_widget if request in self._caught_by.values() else cell
        if kind in _OUTPUTS:
            area.add(output := output_from_msg(message))
            if display_id:
                self._displays.setdefault(display_id, []).append(output)
        elif kind == "clear_output":
            area.clear(content["wait"])
        elif kind == "execute_input":
            cell.count = content["execution_count"]
        elif kind == "status":
            cell.idle = content["execution_state"] == "idle"
        elif kind.endswith("_reply"):
            cell.reply = content
