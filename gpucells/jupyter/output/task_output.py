"""A task's way back to the cell that it came from."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ipykernel.jsonutil import encode_images, json_clean
from IPython.display import display

from gpucells.jupyter.client import Request, send
from gpucells.model import forks, tracebacks
from gpucells.model.context import TaskContext, on_behalf_of
from gpucells.model.errors import describe
from gpucells.model.outputs import Content, Message, Output, OutputArea

_WIDGET = "application/vnd.jupyter.widget-view+json"
_MOST_RECORDED = 2_000_000  # messages


class _Recording(OutputArea):
    """For another run to show. Widgets will be gone by then, so only their text is kept."""

    @property
    def is_full(self) -> bool:
        return len(self.outputs) >= _MOST_RECORDED

    def add(self, kind: str, content: Content) -> bool:
        if _WIDGET in content.get("data", ()):
            content = content | {"data": {k: v for k, v in content["data"].items() if k != _WIDGET}}
        if not self.is_full and not super().add(kind, content):
            self.append(Output(kind, dict(content)))  # it updates another cell's display
        return True


class TaskOutput:
    def __init__(self, shell: Any, request: Request, count: int, filename: str) -> None:
        self.request = request
        self.header = request.header
        self.printed = False
        self.cleared: bool | None = None  # once it has cleared its cell: whether that has taken effect
        # Messages kept back until the end, for a client that would not apply clears and updates.
        self._held: OutputArea | None = None
        self._recording: _Recording | None = None
        self._shell = shell
        self._count = count
        self._filename = filename
        self._lock = forks.rlock()
        self._blocking = False
        self._error: BaseException | None = None

    @property
    def holding(self) -> bool:
        """Whether `hold` must see every message."""
        return self._held is not None or self._recording is not None

    @property
    def is_rich(self) -> bool:
        return bool(self.request.message)

    def record(self) -> None:
        self._recording = _Recording()

    def recorded(self) -> list[Message] | None:
        with self._lock:
            recording, self._recording = self._recording, None
        return recording.messages() if recording and not recording.is_full else None

    def part(self) -> ItemOutput:
        return ItemOutput(self)

    def release(self) -> None:
        pass

    def show_result(self, value: object) -> None:
        data, metadata = self._shell.display_formatter.format(value)
        self.keep_result(value)
        self._publish_result(data, metadata)

    def keep_result(self, value: object) -> None:
        shell = self._shell
        if shell.displayhook.do_full_cache:
            shell.user_ns["_oh"][self._count] = value
            shell.push({f"_{self._count}": value}, interactive=False)

    def relay(self, kind: str, content: Content) -> None:
        publisher = self._shell.display_pub
        if kind == "stream":
            print(content["text"], end="", file=getattr(sys, content["name"]))
        elif kind == "execute_result":
            self._publish_result(content["data"], content["metadata"])
        elif kind == "clear_output":
            publisher.clear_output(content["wait"])
        else:
            update, transient = kind == "update_display_data", content.get("transient") or {}
            publisher.publish(content["data"], content["metadata"], transient=transient, update=update)

    def _publish_result(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        if not data:  # it displayed itself
            return
        if not self.request.message:
            text = data.get("text/plain", "")
            self.hold("execute_result", {"data": data, "metadata": metadata})
            sys.stdout.write(f"Out[{self._count}]:{chr(10) if chr(10) in text else ' '}{text}\n")
            return
        content = {
            "data": json_clean(encode_images(data)),
            "metadata": metadata,
            "execution_count": self._count,
        }
        self.publish("execute_result", content)

    def show_error(self, error: BaseException) -> None:
        """A blocking magic raises the error itself, which is how runners learn of it."""
        tracebacks.trim(error, self._filename)
        lines = tracebacks.render(self._shell, error)
        with self._lock:
            tracebacks.release(error)
            if self._blocking:
                vars(error)["_render_traceback_"] = lambda: lines
                self._error = error
                return
        self._publish_error(error, lines)

    def _publish_error(self, error: BaseException, lines: list[str]) -> None:
        if not self.request.message:
            print("\n".join(lines))
            return
        text = describe(error).partition(": ")[2]
        with contextlib.suppress(Exception):  # the user's own __str__
            text = str(error)
        self.publish("error", {"ename": type(error).__name__, "evalue": text, "traceback": lines})

    def start_blocking(self) -> None:
        self._blocking = True
        if self.request.ignores_updates:
            self._held = OutputArea()

    def stop_blocking(self) -> BaseException | None:
        """Publish what was held back, and return the error for the magic to raise."""
        with self._lock:
            error, self._error, self._blocking = self._error, None, False
            held, self._held = self._held, None
        for kind, content in held.messages() if held else ():
            send(self._shell, self.request, kind, content)
        return error

    def publish(self, kind: str, content: Content) -> None:
        if self.hold(kind, content):
            return
        if kind == "stream":  # through the stream, which gathers small writes into few messages
            self._write(content["name"], content["text"])
            return
        self.flush()
        send(self._shell, self.request, kind, content)
        if kind == "clear_output":
            self.cleared = not content["wait"]
        else:
            self.note_output()

    def _write(self, stream: str, text: str) -> None:
        self.printed = True
        with self._lock, on_behalf_of(TaskContext(0, self, foreground=False, ended=True)):
            recording, self._recording = self._recording, None  # which has it already
            try:
                getattr(sys, stream).write(text)
            finally:
                self._recording = recording

    def hold(self, kind: str, content: Content) -> bool:
        """Keep a message back, or return False if it should go out."""
        with self._lock:
            if self._recording:
                self._recording.add(kind, content)
            return self._held is not None and self._held.add(kind, content)

    def note_output(self) -> None:
        if self.cleared is False:
            self.cleared = True

    def flush(self) -> None:
        if self.printed:
            self.printed = False
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):  # closed at shutdown
                    stream.flush()


class ItemOutput(TaskOutput):
    """One item's part of a map's cell. It is kept back until the items before it have ended."""

    def __init__(self, whole: TaskOutput) -> None:
        super().__init__(whole._shell, whole.request, whole._count, whole._filename)
        self._kept: list[Message] | None = []
        self._whole = whole

    @property
    def holding(self) -> bool:
        return True

    def hold(self, kind: str, content: Content) -> bool:
        with self._lock:
            if self._kept is None:
                self._whole.publish(kind, content)
            else:
                self._kept.append((kind, content))
        return True

    def kept(self) -> list[Message]:
        return self._kept or []

    def release(self) -> None:
        with self._lock:
            held, self._kept = self._kept or [], None
            for kind, content in held:
                self._whole.publish(kind, content)

    def show_result(self, value: object) -> None:
        display(value)

    def _publish_result(self, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        if data:
            display(data, metadata=metadata, raw=True)

    def show_error(self, error: BaseException) -> None:
        """The map shows the error that ends it."""
