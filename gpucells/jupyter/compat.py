"""What Colab's IPython 7, ipykernel 6.17 and jupyter-client 7 lack."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import ipykernel.comm.comm
import ipykernel.kernelbase
import jupyter_client.session

from gpucells.patching import table
from gpucells.patching.patches import Patches


def open_comm(target: str, data: dict[str, Any]) -> Any:
    if not hasattr(ipykernel.comm.comm, "BaseComm"):  # the `comm` package, if there, would reach no one
        return ipykernel.comm.comm.Comm(target_name=target, data=data)
    import comm

    return comm.create_comm(target_name=target, data=data)


def date_messages_quietly(patches: Patches) -> None:
    """From Python 3.12 every message raises a warning, which a task that catches warnings would see."""
    if table.MESSAGE_DATES.holds():
        patches.set(jupyter_client.session, "utcnow", lambda: datetime.now(UTC))
        patches.set(ipykernel.kernelbase, "now", lambda: datetime.now(UTC))


def buffer_by_request(stream: Any, patches: Patches) -> None:
    """Older streams have one buffer, and file it under whichever cell is running when it is flushed."""
    if not table.PRINT_BUFFERS.holds(stream=stream):
        return
    pending: dict[str | None, tuple[dict[str, Any], io.StringIO]] = {}

    def buffer(self: Any) -> io.StringIO:
        header = self.parent_header
        return pending.setdefault(header.get("msg_id"), (header, io.StringIO()))[1]

    def send_each(self: Any) -> str:
        with self._buffer_lock:
            taken = list(pending.values())
            pending.clear()
        self.session.pid = os.getpid()  # as ipykernel does, or a fork could not send
        for header, written in taken:
            if text := written.getvalue():
                content = {"name": self.name, "text": text}
                self.session.send(self.pub_thread, "stream", content=content, parent=header, ident=self.topic)
        return ""

    stream.flush()
    patches.extend(stream, {"_buffer": property(buffer), "_flush_buffer": send_each})
    patches.on_undo(stream.flush)


def add_matcher(completer: Any, match: Callable[[str], tuple[str, list[str]]], patches: Patches) -> None:
    """`match` takes the line up to the cursor, and gives its last word and what alone may replace that."""
    try:
        from IPython.core.completer import SimpleCompletion, context_matcher
    except ImportError:
        matchers = completer.magic_arg_matchers

        def gpucells_matcher(context: Any) -> Any:
            return match(completer.text_until_cursor)[1]

    else:
        matchers = completer.custom_matchers

        @context_matcher(priority=100)  # type: ignore[untyped-decorator]
        def gpucells_matcher(context: Any) -> Any:
            word, found = match(context.text_until_cursor)
            completions = list(map(SimpleCompletion, found))
            return {"completions": completions, "suppress": bool(found), "matched_fragment": word}

    matchers.append(gpucells_matcher)
    patches.on_undo(lambda: matchers.remove(gpucells_matcher))
