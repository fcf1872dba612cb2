"""Digests of objects that are equal, in any process, only if the objects would behave alike.

They come from a pickle that is never loaded. The user's own functions, classes and modules count by their
contents, and a library's by name. Each mutable object gets a number, so aliases count too.
"""

from __future__ import annotations

import dis
import hashlib
import importlib.util
import json
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar, TypeVarTuple

from gpucells.model import bytecode
from gpucells.model.modules import is_installed, own_file
from gpucells.model.objects import Inspector, Kind, is_memoised
from gpucells.serialize import lazy_types, memory_index, renamed
from gpucells.serialize.memory_index import MemoryIndex
from gpucells.serialize.pickler import Packer, cell_contents, reduce_plainly
from gpucells.tensors import autograd
from gpucells.tensors.blocks import Block, Extent

_NUMBERS = {int, float, bool, bytes, type(None)}
_BY_TYPE = {type(threading.Lock()), type(threading.RLock()), type(os.environ)}  # noqa: TID251
_CODE_PARTS = "code consts names varnames freevars cellvars flags exceptiontable qualname".split()
_ARGUMENT_COUNTS = "argcount posonlyargcount kwonlyargcount".split()
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}
_SMALL_TABLE = 256


def digest(plain: object) -> str:
    """Of what JSON can hold."""
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:32]


class Fingerprint(Packer):
    def __init__(self, namespace: dict[str, Any], inspector: Inspector) -> None:
        super().__init__(namespace, {})
        self.fast = True  # a memo would tell equal strings from identical ones
        self.objects: list[object] = []
        self.numbers: dict[int, int] = {}  # by id: the place in `objects`
        self.strings: Counter[str] = Counter()  # any may name a file; the keys of small tables count as 0
        self.globals: set[str] = set()  # the notebook's variables that the functions may read
        self.packages: set[str] = set()
        self.system_calls: set[str] = set()  # functions of `os` that are held by a name of their own
        self.own_code: list[CodeType] = []  # that counts by its contents
        self.memory = MemoryIndex(())
        self._inspector = inspector
        self._pending: deque[Any] = deque()
        self._taken: dict[str, tuple[str, int]] = {}  # the digest of each pickle, and where its extents end

    def take(self, label: str, value: object) -> None:
        self.add(value)
        while self._pending:
            self.add(self._contents(self._pending.popleft()))
        pickled = renamed.with_stored_names(self._file.getvalue())
        self._taken[label] = hashlib.sha256(pickled).hexdigest(), len(self.extents)
        self._file.truncate(self._file.seek(0))

    def digests(self) -> dict[str, str]:
        """Read the memory of all that was taken."""
        parts = list(map(memory_index.memory_of, self.extents))
        self.memory = MemoryIndex(parts)
        contents = list(map(_digest_memory, self.memory.blocks))
        found, start = {}, 0
        for label, (pickled, end) in self._taken.items():
            places = [(part.nbytes, part.gpu, self.memory.find(part)) for part in parts[start:end]]
            memory = [contents[place[0]] for _, _, place in places if place]
            with_graphs = [autograd.has_graph(extent.tensor) for extent in self.extents[start:end]]
            found[label], start = digest([pickled, places, memory, with_graphs]), end
        return found

    def imported(self, name: str) -> ModuleType | None:
        """For an import statement in the code: the module, if it is the user's own."""
        package = name.partition(".")[0]
        self.packages.add(package)
        try:
            spec = importlib.util.find_spec(package)
            places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
            if any(os.path.isabs(place) and not is_installed(place) for place in places):
                return importlib.import_module(name)
        except Exception:  # the code will meet it too, if it gets there
            pass
        return None

    def persistent_id(self, thing: Any) -> Any:
        cls = type(thing)
        if cls is str:
            self.strings[thing] += 1
        if cls is str or cls is tuple or cls in _NUMBERS:
            return None
        if (number := self.numbers.get(id(thing))) is not None:
            return number
        if (known := super().persistent_id(thing) or self._stand_in(thing)) is not None:
            return (known,)
        is_own = self._is_own_code(thing)
        if is_own or (cls is not frozenset and self._inspector.kind(thing) is not Kind.INERT):
            self.numbers[id(thing)] = len(self.objects)
            self.objects.append(thing)
        if is_own:
            self._pending.append(thing)
            return ("own",)
        if cls is dict and len(thing) <= _SMALL_TABLE:
            self.strings.subtract(key for key in thing if type(key) is str)
        if cls in (set, frozenset) and any(type(item) not in _NUMBERS for item in thing):
            return cls.__name__, sorted(thing, key=repr)  # their order differs between processes
        return None

    def _stand_in(self, thing: Any) -> object:
        cls = type(thing)
        if cls is CodeType:
            self.own_code.append(thing)
            return [getattr(thing, f"co_{part}") for part in (*_CODE_PARTS, *_ARGUMENT_COUNTS)]
        if issubclass(cls, PurePath):
            return cls.__name__, str(thing)
        if cls in (TypeVar, ParamSpec, TypeVarTuple):
            return repr(thing)
        if cls in _BY_TYPE or cls.__name__.endswith("InteractiveShell"):
            return cls.__name__
        if cls.__module__ == "torch.storage":  # its own pickle holds its address
            block = Block.of_storage(getattr(thing, "_untyped_storage", thing))
            return Extent(block, 0, block.nbytes), getattr(thing, "dtype", None)
        if issubclass(cls, ModuleType) and not _is_own_module(thing):
            self.packages.add((name := vars(thing)["__name__"]).partition(".")[0])
            self.strings.update(filter(None, [own_file(thing)]))  # compiled by the user: its file counts
            return "module", name
        return None

    def _is_own_code(self, thing: Any) -> bool:
        """Or else code that has no name to go by, such as a decorator's wrapper."""
        cls = type(thing)
        if issubclass(cls, ModuleType) or (is_memoised(thing) and self._is_own_code(thing.__wrapped__)):
            return True
        if not issubclass(cls, type | FunctionType | BuiltinFunctionType):
            return False
        name = thing.__module__ or "builtins"
        self.packages.add(name.partition(".")[0])
        if cls is BuiltinFunctionType:
            self.system_calls.update([thing.__name__] * (name == os.name))
            return False
        found: Any = sys.modules.get(name)
        if name == "__main__" or _is_own_module(found):
            return True
        for part in thing.__qualname__.split("."):
            found = getattr(found, part, None)
        return found is not thing and (cls is FunctionType or "<locals>" in thing.__qualname__)

    def _contents(self, thing: Any) -> object:
        if isinstance(thing, ModuleType):
            return dict(sorted(item for item in vars(thing).copy().items() if not item[0].startswith("__")))
        if isinstance(thing, type):
            names = vars(thing).keys() - _CLASS_BOOKKEEPING - lazy_types.remembered_by(thing)
            members = {name: vars(thing)[name] for name in sorted(names)}
            return thing.__qualname__, type(thing), thing.__bases__, members
        if is_memoised(thing) or "_torchdynamo_orig_callable" in vars(thing):
            return getattr(thing, "_torchdynamo_orig_callable", None) or thing.__wrapped__
        closure = list(map(cell_contents, lazy_types.closure(thing) or ()))
        annotations = getattr(thing, "__annotate__", None) or thing.__annotations__  # without evaluating any
        parts = thing.__code__, thing.__defaults__, thing.__kwdefaults__, annotations, vars(thing)
        return parts, closure, self._reached(thing)

    def _reached(self, function: FunctionType) -> object:
        """Its globals, and what it imports."""
        scope = function.__globals__
        if is_installed(str(scope.get("__file__"))) and scope is not self._namespace:
            return None
        steps = list(bytecode.instructions(function.__code__))
        names = sorted({step.argval for step in steps if step.opname in bytecode.GLOBAL_READS})
        modules = list(map(self.imported, _imports(steps, scope.get("__package__"))))
        if scope is self._namespace:
            self.globals.update(names)
            return modules
        return modules, {name: scope[name] for name in names if name in scope}


class Lenient(Fingerprint):
    """What cannot be pickled counts by its type, so that the rest of a value can still be compared."""

    def of(self, value: object) -> str:
        try:
            self.take("", value)
        except Exception:
            return digest(type(value).__name__)
        return self.digests()[""]

    def reducer_override(self, thing: Any) -> Any:
        try:
            reduced = super().reducer_override(thing)
            is_settled = reduced is not NotImplemented or issubclass(type(thing), type | FunctionType)
            return reduced if is_settled else reduce_plainly(thing)
        except Exception:
            return str, (type(thing).__name__,)


def _is_own_module(module: Any) -> bool:
    if not isinstance(module, ModuleType):
        return False
    members = vars(module)
    if members.get("__file__") is None:  # a folder with no __init__.py, or a module made by hand
        folders = list(members.get("__path__", ()))
        return any(not is_installed(folder) for folder in folders)
    return (own_file(module) or "").endswith(".py")


def _digest_memory(block: Block) -> str:
    running = hashlib.sha256()
    for chunk in memory_index.chunks(block):
        running.update(chunk)
    return running.hexdigest()


def _imports(steps: list[dis.Instruction], package: str | None) -> Iterator[str]:
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME" and (package or not level.argval):
            yield (module := importlib.util.resolve_name("." * level.argval + step.argval, package))
            yield from (f"{module}.{member}" for member in members.argval or ())
