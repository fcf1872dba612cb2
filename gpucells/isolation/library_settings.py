"""Process-wide settings of libraries, carried from the kernel to a worker."""

from __future__ import annotations

import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

from gpucells.isolation import accelerate_state, thread_settings, torch_flags
from gpucells.model.context import on_behalf_of
from gpucells.patching.patches import Patches, loaded

_TORCH_FLAGS = ("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.conv.fp32_precision")
_PRINTING = ("precision", "threshold", "edgeitems", "linewidth", "sci_mode")
_OWN_VARIABLES = ("CUDA_VISIBLE_DEVICES",)  # of the environment
_own_levels: dict[str, int] = {}  # in a worker: what its loggers go back to


def _read_torch(torch: Any) -> Any:
    printing = {name: getattr(torch._tensor_str.PRINT_OPTS, name) for name in _PRINTING}
    flags = {path: torch_flags.get(torch, path) for path in (*_TORCH_FLAGS, "cuda.matmul.fp32_precision")}
    deterministic = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    return str(torch.get_default_dtype()).removeprefix("torch."), printing, flags, deterministic


def _write_torch(torch: Any, settings: Any) -> None:
    """Its flags travel apart, since they come back too."""
    if settings[:2] != _read_torch(torch)[:2]:
        torch.set_default_dtype(getattr(torch, settings[0]))
        torch.set_printoptions(**settings[1])


def _write_numpy(numpy: Any, settings: Any) -> None:
    printing, errors = settings
    numpy.set_printoptions(**printing)
    numpy.seterr(**errors)


def _read_numpy(numpy: Any) -> Any:
    return numpy.get_printoptions(), numpy.geterr()


def _read_style(matplotlib: Any) -> Any:
    style = dict(dict.items(matplotlib.rcParams))
    return {key: value for key, value in style.items() if key != "backend" or isinstance(value, str)}


def _read_display(pandas: Any) -> Any:
    names = ("max_rows", "min_rows", "max_columns", "max_colwidth", "width", "precision")
    return {f"display.{name}": pandas.get_option(f"display.{name}") for name in names}


def _read_options(pandas: Any) -> Any:
    config = pandas._config.config
    names = (name for name in config._registered_options if name not in config._deprecated_options)
    return {name: pandas.get_option(name) for name in names if name != "display.encoding"}


def _write_options(pandas: Any, settings: Any) -> None:
    present = _read_options(pandas)
    for name, value in settings.items():
        if present.get(name, value) != value:
            pandas.set_option(name, value)


def _read_levels(logging: Any) -> Any:
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {each.name: each.level for each in loggers if getattr(each, "level", 0) or each is logging.root}


def _write_levels(logging: Any, levels: Any) -> None:
    for name, level in (_own_levels | levels).items():
        logger = logging.getLogger(name)
        _own_levels.setdefault(name, logger.level)
        logger.setLevel(level)


def _read_filters(warnings: Any) -> Any:
    return [each for each in warnings.filters if each[2].__module__ == "builtins"]


def _write_filters(warnings: Any, filters: Any) -> None:
    theirs = [each for each in warnings.filters if each[2].__module__ != "builtins"]
    warnings.resetwarnings()
    warnings.filters[:] = filters + theirs


def _write_bars(logging: Any, are_shown: bool) -> None:
    if logging.is_progress_bar_enabled() != are_shown:
        (logging.enable_progress_bar if are_shown else logging.disable_progress_bar)()


_BARS = (lambda logging: logging.is_progress_bar_enabled(), _write_bars)
_LIBRARIES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "torch": (_read_torch, _write_torch),
    "numpy": (_read_numpy, _write_numpy),
    "pandas": (_read_options, _write_options),
    "sklearn": (lambda sklearn: sklearn.get_config(), lambda sklearn, config: sklearn.set_config(**config)),
    "matplotlib": (_read_style, lambda matplotlib, style: dict.update(matplotlib.rcParams, style)),
    "sys": (lambda sys: sys.getrecursionlimit(), lambda sys, limit: sys.setrecursionlimit(limit)),
    "logging": (_read_levels, _write_levels),
    "warnings": (_read_filters, _write_filters),
    "decimal": (lambda decimal: decimal.getcontext(), lambda decimal, context: decimal.setcontext(context)),
    "transformers.utils.logging": _BARS,
    "datasets.utils.logging": _BARS,
}


_AFFECT_RESULTS = ("torch", "numpy", "pandas", "sklearn", "matplotlib", "decimal")


def described() -> dict[str, str]:
    """The settings that can change a cell's results or output, on this thread, for each loaded library."""
    found = {name: _LIBRARIES[name][0](module) for name in _AFFECT_RESULTS if (module := loaded(name))}
    if "numpy" in found:  # a function's text has its address in it
        printing, errors = found["numpy"]
        found["numpy"] = (
            {k: v for k, v in printing.items() if k not in ("formatter", "override_repr")},
            errors,
        )
    if "pandas" in found:
        found["pandas"] = _read_display(loaded("pandas"))
    if "torch" in found:
        found["torch"] = found["torch"], thread_settings.torch_modes()
    if "matplotlib" in found:  # the first figure sets these
        found["matplotlib"] = {
            k: v for k, v in found["matplotlib"].items() if k not in ("backend", "interactive")
        }
    if "decimal" in found:  # its flags are a record, and no setting
        found["decimal"] = found["decimal"].prec, found["decimal"].rounding
    return {name: repr(value) for name, value in found.items()}


def _inherited() -> dict[str, str]:
    """The environment that this process began with. Only Linux keeps it."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = (os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry)
    except OSError:
        return dict(os.environ)
    return {name: value for name, _, value in pairs}


_INHERITED = _inherited()


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    names = (name for name in {**old, **new} if name not in _OWN_VARIABLES)
    return {name: new.get(name) for name in names if new.get(name) != old.get(name)}


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def adopt_environment(environment: Mapping[str, str]) -> None:
    set_variables(_differences(dict(os.environ), environment))


class Settings:
    """Read when made. Applying them imports nothing: each library gets its own once it is there."""

    def __init__(
        self, same_machine: bool, environment: dict[str, str], accelerate: accelerate_state.State
    ) -> None:
        dumps = importlib.import_module("cloudpickle").dumps  # a formatter may be a lambda
        # Pickled apart, since loading one would import its library.
        self._libraries = {
            name: dumps(read(module))
            for name, (read, _) in _LIBRARIES.items()
            if (module := loaded(name)) is not None
        }
        self._flags = torch_flags.read(torch) if (torch := loaded("torch")) else {}
        self._accelerate = dumps(accelerate)
        self.folder = os.getcwd()
        self.is_same_machine = same_machine
        self._machine = (list(sys.path), environment) if same_machine else None
        # Another machine gets what the notebook has set. The rest is this one's, and may hold its secrets.
        changes = {} if same_machine else _differences(_INHERITED, environment)
        self._variables = {name: value for name, value in changes.items() if not name.startswith("RAY_")}
        # In a worker: what the task was given, and what it has set itself, if only to the same again.
        self._applied: dict[str, str] = {}
        self._applied_flags: dict[str, Any] = {}
        self._applied_accelerate: accelerate_state.State = {}
        self._set_variables: set[str] = set()
        self._has_accelerator = False

    def apply(self, patches: Patches) -> None:
        if not self._machine:
            patches.on_undo(functools.partial(os.chdir, os.getcwd()))
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        before = dict(os.environ)
        if self._machine:
            sys.path[:], environment = self._machine
            adopt_environment(environment)
        else:
            patches.on_undo(lambda: set_variables(_differences(os.environ, before)))
            set_variables(self._variables)
        self._applied = dict(os.environ)
        for name in self._libraries:
            patches.when_imported(name, functools.partial(self._write, name))
        patches.wrap(os, "putenv", self._putenv)
        patches.when_imported("torch", functools.partial(self._write_flags, patches))
        patches.on_undo(accelerate_state.clear)
        patches.when_imported("accelerate", lambda _: self._write_accelerate())
        accelerate_state.around_new_accelerators(patches, self._make_accelerator)

    def _putenv(self, putenv: Callable[[Any, Any], None], name: Any, value: Any) -> None:
        putenv(name, value)
        self._set_variables.add(os.fsdecode(name))

    def _write_flags(self, patches: Patches, torch: Any) -> None:
        patches.on_undo(functools.partial(torch_flags.write, torch, torch_flags.read(torch)))
        torch_flags.write(torch, self._flags)
        self._applied_flags = torch_flags.read(torch)

    def _write_accelerate(self) -> None:
        accelerate_state.write(pickle.loads(self._accelerate))
        self._applied_accelerate = accelerate_state.read()

    def _make_accelerator(self, make: Callable[..., None], *args: Any, **options: Any) -> None:
        self._has_accelerator = True
        make(*args, **options)

    def catch_up(self, newer: Settings) -> None:
        """In a worker, once an earlier task has ended. What this one has set itself stays."""
        if self._machine and newer._machine:
            news, own = _differences(self._machine[1], newer._machine[1]), self.changed_variables(())
            news = {name: value for name, value in news.items() if name not in own}
            set_variables(news)
            self._applied = {k: v for k, v in (self._applied | news).items() if v is not None}
            self._set_variables -= news.keys()
        self._machine, self._flags, self._accelerate = newer._machine, newer._flags, newer._accelerate
        if torch := loaded("torch"):
            own_flags = self.changed_flags()
            torch_flags.write(torch, self._flags | own_flags)
            self._applied_flags |= {k: v for k, v in torch_flags.read(torch).items() if k not in own_flags}
        is_untouched = not self._has_accelerator and accelerate_state.read() == self._applied_accelerate
        if loaded("accelerate") and is_untouched:
            self._write_accelerate()

    def changed_flags(self) -> dict[str, Any]:
        now = torch_flags.read(torch) if (torch := loaded("torch")) else {}
        return {name: value for name, value in now.items() if self._applied_flags.get(name) != value}

    def changed_accelerate(self) -> bytes | None:
        now = accelerate_state.read()
        is_set = self._has_accelerator or now != self._applied_accelerate
        dumps = importlib.import_module("cloudpickle").dumps
        return dumps(now) if is_set and accelerate_state.has_accelerator(now) else None

    def changed_variables(self, named: Container[str]) -> dict[str, str | None]:
        """In a worker. On another machine, those that the user's code does not name may be that machine's."""
        with on_behalf_of(None):  # it is not the task that reads them all
            before = {name: value for name, value in self._applied.items() if name not in self._set_variables}
            changes = _differences(self._applied, os.environ) | _differences(before, os.environ)
        return {name: value for name, value in changes.items() if self._machine or name in named}

    def show_own_variables(self) -> None:
        """Once CUDA has read the worker's own, the task's code can be shown the kernel's."""
        for name in _OWN_VARIABLES if self._machine else ():
            os.environ.pop(name, None)
            if self._machine and name in self._machine[1]:
                os.environ[name] = self._machine[1][name]

    def _write(self, name: str, module: Any) -> None:
        _LIBRARIES[name][1](module, pickle.loads(self._libraries[name]))
