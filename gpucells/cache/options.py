"""What has been set inside libraries, and so is no variable of the notebook. Each has a label."""

from __future__ import annotations

import contextlib
import importlib
import locale
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from gpucells.cache.rules import Uncacheable
from gpucells.model.modules import own_file
from gpucells.patching import table
from gpucells.patching.patches import loaded

_SETTING = re.compile(r"(^|[._])(conf|config|options?|opts|settings?|params|defaults?|flags|rc)($|_)", re.I)
_SCALARS = (bool, int, float, str, type(None))
_MOST_ITEMS, _DEEPEST = 1_000, 4


def _of_pandas(pandas: Any) -> object:
    table.PANDAS_OPTIONS.require()
    return pandas._config.config._global_config


def _of_torch(torch: Any) -> object:
    cuda, cpu = torch.backends.cuda, torch.backends.mkldnn
    attention = [
        getattr(cuda, f"{kind}_sdp_enabled")() for kind in ("flash", "mem_efficient", "math", "cudnn")
    ]
    reductions = [
        getattr(cuda.matmul, f"allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")
    ]
    return attention, reductions, cpu.enabled, torch.is_anomaly_enabled()


def _of_logging(_: object) -> object:
    """A library's logger gets its level on import, which says nothing of the user's wishes."""
    levels = {
        name: level
        for name, logger in logging.root.manager.loggerDict.copy().items()
        if (level := getattr(logger, "level", 0)) and not _is_library(name.partition(".")[0])
    }
    return logging.root.level, logging.root.manager.disable, sorted(levels.items())


def _of_warnings(_: object) -> object:
    """Only those that raise. Libraries add and withdraw the others all the time."""
    general = (each for each in warnings.filters if each[0] == "error" and each[1] is each[3] is None)
    return [repr(each[2]) for each in general if each[2].__module__ == "builtins"]


def _of_ipython(ipython: Any) -> object:
    if (shell := ipython.get_ipython()) is None:
        return None
    plain = shell.display_formatter.formatters["text/plain"]
    return plain.float_format, plain.pprint, plain.max_width, plain.max_seq_length


def _of_inline_figures(config: Any) -> object:
    if not config.InlineBackend.initialized():
        return None
    backend = config.InlineBackend.instance()
    return sorted(backend.figure_formats), backend.print_figure_kwargs


# Beyond those of workers/settings.py, whose digests are in stored entries.
_KNOWN: dict[str, Callable[[Any], object]] = {
    "pandas": _of_pandas,
    "numpy": lambda numpy: numpy.get_printoptions(),
    "torch": _of_torch,
    "logging": _of_logging,
    "warnings": _of_warnings,
    "locale": lambda _: locale.setlocale(locale.LC_ALL),
    "time": lambda _: (time.tzname, time.timezone),
    "IPython": _of_ipython,
    "matplotlib_inline.config": _of_inline_figures,
}
_COVERED = {*_KNOWN, "matplotlib", "sklearn", "cupy", "gpucells"}


def current(packages: set[str]) -> dict[str, object]:
    """Of the known libraries that are loaded, and of the other packages that the cell reaches."""
    found: dict[str, object] = {}
    for name, read in _KNOWN.items():
        if module := loaded(name):
            try:
                found[f"options:{name}"] = read(module)
            except AttributeError:
                raise Uncacheable(f"the settings of this release of {name} cannot be read") from None
    others = set(filter(_is_library, packages - _COVERED - sys.stdlib_module_names))
    for name in sorted(name for name in sys.modules.copy() if name.partition(".")[0] in others):
        if isinstance(module := loaded(name), ModuleType):
            found |= {f"global:{name}:{member}": value for member, value in _settings_in(name, module)}
    for package in others:  # compiled code reads these unseen
        prefix = f"{package.upper()}_"
        found[f"configured:{package}"] = sorted(
            each for each in os.environ.items() if each[0].startswith(prefix)
        )
    return found


def load(label: str, packages: set[str]) -> bool:
    """Import the module that has this setting, if the cell would. Return whether that was needed."""
    name = label.split(":")[1]
    if name in sys.modules or name.partition(".")[0] not in packages:
        return False
    with contextlib.suppress(Exception):
        importlib.import_module(name)
    return True


def _is_library(package: str) -> bool:
    return package != "__main__" and package in sys.modules and not own_file(sys.modules[package])


def _settings_in(name: str, module: ModuleType) -> Iterator[tuple[str, object]]:
    """By their names, or their place. All of its globals would take in caches, clocks and session ids."""
    is_defined_there = "." not in name or bool(_SETTING.search(name))
    for member, value in object.__getattribute__(module, "__dict__").copy().items():
        if member.startswith("__") or callable(value) or issubclass(type(value), ModuleType):
            continue
        if _SETTING.search(member) or (is_defined_there and type(value) in _SCALARS):
            yield member, _plain(value, _DEEPEST)


def _plain(value: Any, depth: int) -> object:
    cls = type(value)
    if cls in _SCALARS:
        return value
    if depth and issubclass(cls, dict) and dict.__len__(value) <= _MOST_ITEMS:
        return {key: _plain(each, depth - 1) for key, each in list(dict.items(value)) if type(key) is str}
    if depth and cls in (list, tuple) and len(value) <= _MOST_ITEMS:
        return [_plain(each, depth - 1) for each in value]
    with contextlib.suppress(AttributeError):
        if depth == _DEEPEST:
            return _plain(object.__getattribute__(value, "__dict__"), depth - 1)
    return cls.__name__
