"""Looks at what gpucells has done to other libraries. This module runs inside the kernel."""

import argparse
import asyncio
import contextlib
import copyreg
import functools
import importlib
import inspect
import os
import signal
import sys
import threading
import types
from unittest import mock

import ipywidgets
import nogpu_cupy  # noqa: F401
import torch
from IPython import get_ipython

from gpucells.cuda import native
from gpucells.cuda.memory import readings, workspaces  # noqa: F401
from gpucells.gil.suspend import can_suspend
from gpucells.jupyter.compat import open_comm
from gpucells.patching import table
from gpucells.patching.stand_ins import StandIn
from gpucells.rng.libraries.callers import holds_up_import_by  # noqa: F401

shell = get_ipython()
shell.config.GPUCells.assume_safe.append(__name__)
# Their libraries keep changing them. A subclass's property of such a name is still seen.
_IN_FLUX = ("parent_header", "write", "_buffer", "_ready", "_threadpool_controller")
_PUBLIC = {"posix": "os", "_signal": "signal"}  # where pickle must find the replacements
_failing = contextlib.ExitStack()
asked = set()  # the rows whose probes have been made to fail, and have since been asked


def import_libraries() -> set[str]:
    """Return the rows whose library is not to be had."""
    absent = set()
    try:
        shell.extension_manager.load_extension("autoreload")
    except ModuleNotFoundError:  # that of IPython 7 needs `imp`, which Python 3.12 has dropped
        absent.add("AUTORELOAD")
    for name, row in table.ROWS.items():
        for root in (*row.replaces, *row.needs):
            if not root.startswith("<"):
                try:
                    importlib.import_module(root)
                except ModuleNotFoundError as error:
                    if "." in error.name:  # the library is there, and the row is wrong
                        raise
                    absent.add(name)
    return absent


@functools.cache
def objects() -> dict[str, object]:
    """One of each `<object>` in the table."""
    compiled = torch.compile(lambda: None, backend="eager")
    held = [cell.cell_contents for cell in compiled.__closure__]
    return {
        "shell": shell,
        "namespace": types.SimpleNamespace(**{k: v for k, v in shell.user_ns.items() if not callable(v)}),
        "stream": sys.stdout,
        "comm": open_comm("unheard", {}),
        "widget": ipywidgets.Output(),
        "autoreload": shell.magics_manager.registry.get("AutoreloadMagics"),
        "rlock": threading.RLock(),
        "loop": asyncio.get_running_loop(),
        "namespace_path": importlib.import_module("nvidia").__path__,
        "parser": argparse.ArgumentParser(),
        "function": type("Function", (torch.autograd.Function,), {}),
        "storage": torch.empty(1)._typed_storage(),
        "lstm": torch.nn.LSTM(1, 1),
        "lazy": torch.nn.LazyLinear(1),
        "compiled": compiled,
        "backend": next(each for each in held if type(each).__name__ == "CatchErrorsWrapper"),
        "autocast": torch.autocast("cpu"),
        "libtorch": native.library(),
    }


def why_not(name: str) -> str | None:
    try:
        table.ROWS[name].require(**objects())
    except AttributeError as error:
        return str(error)
    return None


def fail_probes(names: list[str]) -> None:
    """As if the libraries had renamed all that these rows name, and nothing else."""
    _failing.close()
    asked.clear()
    for name in names:
        row = table.ROWS[name]
        _failing.enter_context(mock.patch.object(row, "require", functools.partial(_refuse, name)))
        _failing.enter_context(mock.patch.object(row, "places", functools.partial(_find_nothing, name)))
    can_suspend.cache_clear()


def _refuse(name: str, **objects) -> None:
    asked.add(name)
    raise AttributeError("renamed")


def _find_nothing(name: str, **objects) -> list:
    asked.add(name)
    return []


def set_a_handler() -> None:
    """Out of gpucells' sight, which would run the cell in the foreground."""
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


class Snapshot:
    """The code in every loaded module, in its classes, and in the objects that the table names."""

    def __init__(self) -> None:
        self.places = {name: _places(row) for name, row in table.ROWS.items()}
        self.listed = {(id(owner), name) for places in self.places.values() for owner, name in places}
        modules = [m for n, m in sys.modules.copy().items() if _is_library(n, m)]
        classes = [each for m in modules for each in vars(m).copy().values() if issubclass(type(each), type)]
        owners = [owner for places in self.places.values() for owner, _ in places]
        self.instances = [(each, type(each)) for each in (*owners, sys.stderr)]
        self.members = {id(each): (each, dict(vars(each))) for each in (*modules, *classes, *owners)}
        self.seen = {(id(o), n): getattr(o, n) for places in self.places.values() for o, n in places}
        self.registrations = _registrations()

    def changes(self, only: list[object] | None = None) -> list[tuple[object, str]]:
        found = []
        for owner, before in [self.members[id(each)] for each in only] if only else self.members.values():
            now = dict(vars(owner))
            for name in before.keys() | now.keys():
                old, new = before.get(name), now.get(name)
                if old is not new and not (inspect.ismethod(old) and old == new):
                    if _is_code(old) or _is_code(new) or (id(owner), name) in self.listed:
                        found.append((owner, name))
        found = [(owner, name) for owner, name in found if name not in _IN_FLUX]
        for instance, cls in self.instances:
            for added in type(instance).__mro__[: type(instance).__mro__.index(cls)]:
                found += [(instance, n) for n in vars(added) if _is_code(vars(added)[n]) and n[:2] != "__"]
        return found

    def replaced_for(self, row: str) -> list[str]:
        places = self.places[row]
        changes = self.changes([owner for owner, _ in places]) if places else []
        return [name for owner, name in places if any(o is owner and n == name for o, n in changes)]

    def unlisted(self) -> list[str]:
        return [
            _label(owner, name)
            for owner, name in self.changes()
            if (id(owner), name) not in self.listed
            and not (owner is sys.stderr and (id(sys.stdout), name) in self.listed)
            and not any(f"`{name}`" in row.also for row in table.ROWS.values())
            and type(vars(owner).get(name)) is not StandIn  # a generator's function, under any name
        ]

    def unlike(self) -> list[str]:
        """How the replacements differ from the originals."""
        pairs = [(_label(each, "__class__"), cls, type(each)) for each, cls in self.instances]
        for owner, name in self.changes():
            old = self.seen.get((id(owner), name), self.members.get(id(owner), (None, {}))[1].get(name))
            if inspect.isroutine(old) or inspect.isclass(old):
                pairs.append((_label(owner, name), old, getattr(owner, name)))
        return [
            f"{label}: {_looks(new)} for {_looks(old)}"[:400]
            for label, old, new in pairs
            if not _looks(old).items() <= _looks(new).items()
        ]

    def left(self) -> list[str]:
        now = _registrations()
        lists = [name for name, before in self.registrations.items() if now[name] != before]
        classes = [_label(each, "__class__") for each, cls in self.instances if type(each) is not cls]
        return [*(_label(owner, name) for owner, name in self.changes()), *lists, *classes]


def replaced_for(row: str) -> list[str]:
    return before().replaced_for(row)


before = functools.cache(Snapshot)


def _places(row) -> list[tuple[object, str]]:
    return row.places(**objects())


def _is_library(name: str, module: object) -> bool:
    is_ours = name.partition(".")[0] in ("gpucells", "__main__", "__mp_main__")
    return issubclass(type(module), types.ModuleType) and not is_ours


def _is_code(thing: object) -> bool:
    return callable(thing) or hasattr(type(thing), "__get__")


def _label(owner: object, name: str) -> str:
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"


def _looks(thing: object) -> dict[str, object]:
    names = ("__module__", "__name__", "__qualname__", "__doc__")
    found = {name: getattr(thing, name) for name in names if hasattr(thing, name)}
    if found.get("__module__") in _PUBLIC:
        found["__module__"] = _PUBLIC[found["__module__"]]
    with contextlib.suppress(ValueError, TypeError):
        found["form"] = repr(thing) if inspect.isclass(thing) else str(inspect.signature(thing))
    return found


def _registrations() -> dict[str, object]:
    return {
        "import hooks": list(sys.meta_path),
        "event callbacks": {name: list(each) for name, each in shell.events.callbacks.items()},
        "transformers": [*shell.input_transformers_cleanup, *shell.ast_transformers],
        "completers": [*shell.Completer.custom_matchers, *shell.Completer.magic_arg_matchers],
        "magics": {kind: set(each) for kind, each in shell.magics_manager.magics.items()},
        "builtins": {name for name in vars(sys.modules["builtins"]) if name != "_"},
        "reducers": dict(copyreg.dispatch_table),
        "os.supports_fd": set(os.supports_fd),
        "SIGURG": signal.getsignal(signal.SIGURG),
        "CuPy's allocator": sys.modules["cupy"].cuda.get_allocator(),
        "dispatch key": torch._C._dispatch_has_kernel_for_dispatch_key("aten::rand", "DeferredInit"),
        "allocator's log": torch._C._cuda_isHistoryEnabled(),
        "gradient warning": torch._C._warn_on_accumulate_grad_stream_mismatch(),
    }
