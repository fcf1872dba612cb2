"""Where a logged message goes."""

from __future__ import annotations

import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from gpucells.analysis.interpreter import reads
from gpucells.analysis.interpreter.values import Live, Value
from gpucells.analysis.libraries import names
from gpucells.analysis.observations import observed


def destinations(package: str, receiver: Value) -> tuple[list[str], list[Any]]:
    """The files and the streams. With no receiver, as in `logging.info`, they are the root's."""
    known = [a.thing for a in receiver if isinstance(a, Live) and isinstance(a.alike, logging.Logger)]
    if package != names.PYTHON:
        return _destinations(_handlers_of, package)
    return (
        _destinations(_all_handlers)
        if len(known) < len(receiver)
        else _destinations(_handlers, *known or [None])
    )


@observed(lambda found: (len(found[0]), *found[0], *found[1]))
def _destinations(
    find: Callable[..., list[logging.Handler]], *arguments: object
) -> tuple[list[str], list[Any]]:
    found = find(*arguments)
    return _files(found), _kept_streams(found)


@observed(reads.listed)
def files_of(package: str) -> list[str]:
    return _files(_handlers(logging.Logger.manager.loggerDict.get(package)))


def _all_handlers() -> list[logging.Handler]:
    return _handlers(logging.root, *list(logging.Logger.manager.loggerDict.values()))


def _handlers_of(package: str) -> list[logging.Handler]:
    """Of a library's own loggers, which are named after its modules."""
    named = list(logging.Logger.manager.loggerDict.items())
    return _handlers(*[each for name, each in named if name.partition(".")[0] == package] or [logging.root])


def _handlers(*loggers: object) -> list[logging.Handler]:
    """Those that a message to one of these reaches. What is not a logger yet stands for the root."""
    found: dict[int, logging.Handler] = {}
    for each in loggers:
        logger: logging.Logger | None = each if isinstance(each, logging.Logger) else logging.root
        while isinstance(logger, logging.Logger):
            for handler in list(logger.handlers):
                found[id(handler)] = handler
            logger = logger.parent if logger.propagate else None
    return list(found.values())


def _files(handlers: list[logging.Handler]) -> list[str]:
    paths = (each.baseFilename for each in handlers if isinstance(each, logging.FileHandler))
    return [path for path in paths if path != os.devnull]


def _kept_streams(handlers: list[logging.Handler]) -> list[Any]:
    """Those that a later cell could read: files and strings, but not the console."""
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    streams = (vars(handler).get("stream") for handler in handlers)
    return [stream for stream in streams if _is_kept(stream) and stream not in consoles]


def _is_kept(stream: object) -> bool:
    return isinstance(stream, io.StringIO) or isinstance(getattr(stream, "name", None), str)
