"""Send what a task prints, displays or tells a widget to its own cell, whichever cell is running.

ipykernel files output under the `parent_header` of five objects. Each gets a subclass on which that
attribute answers with the current task's request. It is only semi-public, so it is probed first.
"""

from __future__ import annotations

import builtins
import functools
import io
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from ipykernel.jsonutil import encode_images, json_clean

from gpucells.jupyter import compat
from gpucells.jupyter.output.task_output import TaskOutput
from gpucells.model import forks
from gpucells.model.context import originating_task
from gpucells.patching import table
from gpucells.patching.patches import Patches


def _output() -> TaskOutput | None:
    task = originating_task()
    return task.output if task and isinstance(task.output, TaskOutput) else None


def background_cell() -> TaskOutput | None:
    """The cell of the task that this thread works for, unless that task runs as a plain cell would."""
    task = originating_task()
    return _output() if task and not task.foreground else None


def route_output(shell: Any, patches: Patches) -> bool:
    """Return False if late output cannot be routed, in which case tasks must block."""
    kernel = getattr(shell, "kernel", None)
    if kernel is None:
        return True  # a terminal has one place for everything
    streams: list[Any] = [stream for stream in (sys.stdout, sys.stderr) if hasattr(stream, "pub_thread")]
    can_route_prints = all(table.LATE_PRINTS.holds(stream=stream) for stream in streams)
    if not (can_route_prints and table.LATE_OUTPUT.holds(shell=shell)):
        return False
    patches.extend(shell, _parent(shell, lambda output: output.request.message))
    patches.extend(shell.displayhook, _parent(shell.displayhook, _header))
    patches.extend(shell.display_pub, _parent(shell.display_pub, _header) | _publishing(shell.display_pub))
    for stream in streams:
        patches.extend(stream, _parent(stream, _header) | _writing(stream))
        if table.PRINT_LOCK.holds(stream=stream):
            forks.freed_in_child(stream._buffer_lock)
        compat.buffer_by_request(stream, patches)
    get_parent = kernel.get_parent

    def get_task_parent(channel: str | None = None) -> Any:
        output = _output()
        return output.request.message if output and channel != "control" else get_parent(channel)

    patches.set(kernel, "get_parent", get_task_parent)
    return True


def route_prints(patches: Patches) -> None:
    """A terminal swaps its streams around every prompt, so there it is `print` that keeps output back."""
    original = builtins.print

    def print_for_task(*values: object, file: Any = None, **options: Any) -> None:
        output = _output()
        if output and output.holding and file in (None, sys.stdout, sys.stderr):
            original(*values, file=(text := io.StringIO()), **options)
            name = "stderr" if file is sys.stderr else "stdout"
            if output.hold("stream", {"name": name, "text": text.getvalue()}):
                return
        original(*values, file=file, **options)

    patches.set(builtins, "print", print_for_task)


def _header(output: TaskOutput) -> dict[str, Any]:
    return output.header


def _parent(holder: object, answer: Callable[[TaskOutput], dict[str, Any]]) -> dict[str, object]:
    original = getattr(type(holder), "parent_header", None)
    managed = original if hasattr(original, "__set__") else None  # a property or a trait

    def read(self: Any) -> Any:
        if output := _output():
            return answer(output)
        return managed.__get__(self, type(self)) if managed else vars(self).get("parent_header", original)

    def write(self: Any, value: Any) -> None:
        if _output():
            return  # `with Output():` sets it, which would redirect every other cell too
        if managed:
            managed.__set__(self, value)
        else:
            vars(self)["parent_header"] = value

    return {"parent_header": property(read, write)}


def _writing(stream: Any) -> dict[str, object]:
    """A property, because IPython 9 assigns to `write` around each cell, which would hide a method."""
    original = type(stream).write

    @functools.wraps(original)
    def write_for_task(output: TaskOutput, text: str) -> Any:
        if output.holding and isinstance(text, str):
            if output.hold("stream", {"name": stream.name, "text": text}):
                return len(text)
        output.printed = True
        output.note_output()
        return original(stream, text)

    def read(self: Any) -> Any:
        if output := _output():
            return MethodType(write_for_task, output)
        return vars(self).get("write") or original.__get__(self)

    def assign(self: Any, value: Any) -> None:
        if not _output():
            vars(self)["write"] = value

    return {"write": property(read, assign, lambda self: vars(self).pop("write", None))}


def _publishing(publisher: Any) -> dict[str, object]:
    original = type(publisher)

    def publish(self: Any, data: Any, metadata: Any = None, *args: Any, **options: Any) -> Any:
        if output := _output():
            kind = "update_display_data" if options.get("update") else "display_data"
            if output.holding:
                content = {"data": encode_images(data), "metadata": metadata or {}}
                if output.hold(kind, json_clean(content | {"transient": options.get("transient") or {}})):
                    return None
            output.note_output()
        return original.publish(self, data, metadata, *args, **options)

    def clear_output(self: Any, wait: bool = False) -> None:
        output = _output()
        if not (output and output.hold("clear_output", {"wait": wait})):
            original.clear_output(self, wait)
            if output:
                output.cleared = not wait

    return {"publish": publish, "clear_output": clear_output}
