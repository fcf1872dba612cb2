"""Where a logged message goes."""

from __future__ import annotations

import io
import logging
import os
import sys
from typing import Any

from gpucells.analysis.interpreter.values import Live, Value


def handlers_for(receiver: Value) -> list[logging.Handler]:
    """Of a logger that is not known, all there are. With no receiver, as in `logging.info`, the root's."""
    known = [a.thing for a in receiver if isinstance(a, Live) and isinstance(a.thing, logging.Logger)]
    if len(known) < len(receiver):
        return handlers(logging.root, *list(logging.Logger.manager.loggerDict.values()))
    return handlers(*known or [logging.root])


def handlers_of(package: str) -> list[logging.Handler]:
    """Of a library's own loggers, which are named after its modules."""
    named = list(logging.Logger.manager.loggerDict.items())
    return handlers(*[each for name, each in named if name.partition(".")[0] == package] or [logging.root])


def handlers(*loggers: object) -> list[logging.Handler]:
    """Those that a message to one of these reaches. What is not a logger yet stands for the root."""
    found: dict[int, logging.Handler] = {}
    for each in loggers:
        logger: logging.Logger | None = each if isinstance(each, logging.Logger) else logging.root
        while isinstance(logger, logging.Logger):
            for handler in list(logger.handlers):
                found[id(handler)] = handler
            logger = logger.parent if logger.propagate else None
    return list(found.values())


def files(handlers: list[logging.Handler]) -> list[str]:
    paths = (each.baseFilename for each in handlers if isinstance(each, logging.FileHandler))
    return [path for path in paths if path != os.devnull]


def kept_streams(handlers: list[logging.Handler]) -> list[Any]:
    """Those that a later cell could read: files and strings, but not the console."""
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    streams = (vars(handler).get("stream") for handler in handlers)
    return [stream for stream in streams if _is_kept(stream) and stream not in consoles]


def _is_kept(stream: object) -> bool:
    return isinstance(stream, io.StringIO) or isinstance(getattr(stream, "name", None), str)
