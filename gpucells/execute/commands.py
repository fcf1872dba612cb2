"""Run shell commands as IPython does, except that it would swallow a task's cancellation."""

from __future__ import annotations

import codecs
import contextlib
import functools
import io
import os
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

HAS_TERMINALS = hasattr(os, "openpty")
_POLL = 0.05  # seconds. A cancellation lands only between calls
_GRACE = 0.2  # seconds from SIGINT to SIGKILL, as in IPython
_SIZE = 24, 80
# A session's leader that opens a terminal makes it its own, and is hung up on if the kernel dies.
_ON_TERMINAL = ("/bin/sh", "-c", 'exec "$@" <>"$0"')


def in_terminal(command: str) -> int:
    """Print what it writes to a terminal, and return `_exit_code`."""
    import termios

    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "wb", buffering=0) as terminal:
        termios.tcsetwinsize(theirs, _SIZE)
        argv = [*_ON_TERMINAL, os.ttyname(theirs), os.environ.get("SHELL", "sh"), "-c", command]
        with _running(argv, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True) as process:
            terminal.close()
            _copy({screen: sys.stdout}, has_ended=lambda: process.poll() is not None)
    status: int = process.returncode
    return 128 - status if status > 128 else status


def captured(command: str) -> tuple[int, str]:
    text = io.StringIO()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with _running(command, shell=True, executable=os.environ.get("SHELL"), **streams) as process:
        _copy({process.stdout: text})
    return process.returncode, text.getvalue()


def script(program: str, text: str) -> int:
    with tempfile.TemporaryFile() as source:
        source.write(text.encode(errors="replace"))
        source.seek(0)
        with _running([program], stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            _copy({process.stdout: sys.stdout, process.stderr: sys.stderr})
    return int(process.returncode)


@contextlib.contextmanager
def _running(command: str | list[str], **options: Any) -> Iterator[Any]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
            while process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL)
        except BaseException:
            is_leader = options.get("start_new_session")
            send = functools.partial(os.killpg, process.pid) if is_leader else process.send_signal
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                send(signal.SIGINT)
                process.wait(_GRACE)
            with contextlib.suppress(ProcessLookupError):
                send(signal.SIGKILL)
            raise


def _copy(targets: dict[IO[bytes], IO[str]], has_ended: Callable[[], bool] = bool) -> None:
    """Until every source is closed, or has nothing more once the program has ended."""
    with selectors.DefaultSelector() as selector:
        for source, target in targets.items():
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            selector.register(source, selectors.EVENT_READ, (decoder, target))
        while selector.get_map():
            is_last = has_ended()
            ready = selector.select(0 if is_last else _POLL)
            for key, _ in ready:
                decoder, target = key.data
                if not (data := _read(key.fd)):
                    selector.unregister(key.fileobj)
                target.write(decoder.decode(data, final=not data))
            if not (ready and selector.get_map()):  # only at a pause, or each write would be a message
                for target in targets.values():
                    target.flush()
                if is_last:
                    return


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 65536)
    except OSError:  # how a terminal ends
        return b""
