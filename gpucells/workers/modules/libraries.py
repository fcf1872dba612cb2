"""What the user's code may have changed in libraries: their patches, and the data that it names or sets."""

from __future__ import annotations

import functools
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gpucells.execute.namespace import ABSENT
from gpucells.isolation import torch_flags
from gpucells.model import bytecode
from gpucells.model.shallow import SCALARS, attributes, class_member
from gpucells.workers.modules.code import BINDERS, is_own_source, is_users
from gpucells.workers.modules.members import (
    CONTAINERS,
    Address,
    classes_of,
    is_data,
    is_mutable_container,
    table_of,
)
from gpucells.workers.modules.mentions import MUTATORS, Mentions

State = dict[Address, Any]
# A worker is built on these, and has its own.
_MACHINERY = frozenset(
    """__main__ __mp_main__ sys importlib gpucells cloudpickle ray IPython ipykernel ipywidgets comm traitlets
    jupyter_client matplotlib_inline tornado zmq debugpy""".split()
)
# Their data describes the process, or travels in `Settings`. Assignments and patches still count.
_OF_THE_PROCESS = frozenset(
    """asyncio atexit builtins concurrent linecache logging multiprocessing os signal site subprocess tempfile
    threading time warnings""".split()
)
_IN_SETTINGS = {("matplotlib", "rcParams"), ("pandas", "options"), ("os", "environ")}
_scans: dict[Address, tuple[int, list[str], list[Address]]] = {}


def state(mentions: Mentions, rescan: bool = True) -> State:
    """Of the libraries that this process has loaded. Looking for new patches is most of the work."""
    packages = defaultdict(list)
    wanted = {name.partition(".")[0] for name in mentions.named} | {"builtins"}
    for name, module in sys.modules.copy().items():
        if (top := name.partition(".")[0]) in wanted and top not in _MACHINERY:
            if attributes(module).get("__name__") == name and not is_own_source(module):
                packages[top].append((Address(name), module))
    found: State = {}
    for dotted in mentions.named | mentions.assigned:
        if dotted.partition(".")[0] in packages:
            found.update(_named(dotted, mentions))
    for address, value in list(found.items()):
        if len(address.path) == 1 and is_mutable_container(value):  # its other modules may have imported it
            name, others = address.path[0], packages.get(address.module.partition(".")[0], ())
            found |= {
                at.child(name): each
                for at, m in others
                if type(each := attributes(m).get(name)) is type(value)
            }
    for address, module in itertools.chain.from_iterable(packages.values()):
        found.update(_patches(address, module, rescan))
    return {address: value for address, value in found.items() if not is_gpucells(value)}


def is_gpucells(value: object) -> bool:
    origin = value.__globals__.get("__name__") if type(value) is FunctionType else type(value).__module__
    return str(origin).startswith("gpucells.")


def _patches(address: Address, holder: object, rescan: bool) -> Iterator[tuple[Address, Any]]:
    """The user's code in a module or its classes. A table is read again only if it has changed."""
    table, scan = table_of(holder), _scans.get(address)
    key = scan[0] if scan and not rescan else hash(tuple(map(id, list(table.values()))))
    if scan is None or scan[0] != key:
        names = [name for name, value in list(table.items()) if _is_patch(name, value)]
        inner = [at for at, _ in classes_of(address, holder) if len(at.path) == len(address.path) + 1]
        scan = _scans[address] = key, names, inner
    for name in scan[1]:
        if name in table:
            yield address.child(name), table[name]
    for at in scan[2]:
        if (cls := table.get(at.path[-1])) is not None:
            yield from _patches(at, cls, rescan)


def _is_patch(name: object, value: object) -> bool:
    if type(name) is not str or name == "_" or (name.startswith("__") and not name.endswith("__")):
        return False  # the last result, or what a compiler has left
    is_code = callable(value) or type(value) in BINDERS
    return is_code and (is_users(value) or is_users(type(value)))


def _walk(dotted: str) -> Iterator[tuple[str, Address, object, Any]]:
    """For each step: the name so far, the address, what holds it, and its value. No library code is run."""
    top, *names = dotted.split(".")
    address, holder, so_far = Address(top), sys.modules.get(top), top
    for name in names:
        value, so_far = table_of(holder).get(name, ABSENT), f"{so_far}.{name}"
        if (address.module.partition(".")[0], name) in _IN_SETTINGS or so_far in torch_flags.DOTTED:
            return
        yield so_far, (address := address.child(name)), holder, value
        if value is ABSENT or type(value) in (*CONTAINERS, *SCALARS, FunctionType):
            return
        holder = value
        if (
            issubclass(type(value), ModuleType)
            and sys.modules.get(inner := attributes(value).get("__name__", "")) is value
        ):
            if inner.partition(".")[0] in _MACHINERY or is_own_source(value):
                return
            address = Address(inner)


def _has_data(module: str) -> bool:
    return module.partition(".")[0] not in _MACHINERY | _OF_THE_PROCESS


def _named(dotted: str, mentions: Mentions) -> Iterator[tuple[Address, Any]]:
    last = sys.modules.get(dotted)
    for so_far, address, holder, value in _walk(dotted):
        name, owner = address.path[-1], Address(address.module, address.path[:-1])
        last = value if so_far == dotted else None
        if so_far in mentions.assigned:
            yield from _assigned(address, holder, value)
        if not _has_data(address.module):
            continue
        is_mutated = so_far in mentions.mutated
        if _is_setting(name, value) or (is_mutated and is_mutable_container(value)):
            yield address, value
        elif is_mutated:
            yield from _set_by_method(address, value, "__setitem__")
        yield from _set_by(value)
        if owner.path:
            yield from _set_by_method(owner, holder, name)
    # A module may be handed to a function, or used with getattr.
    table = attributes(last) if issubclass(type(last), ModuleType) and not is_own_source(last) else {}
    if sys.modules.get(module := table.get("__name__", "")) is last and _has_data(module):
        for name in mentions.words & table.copy().keys():
            if name[0] != "_" and _is_setting(name, table[name]):
                yield Address(module, (name,)), table[name]


def _is_setting(name: str, value: object) -> bool:
    return not name.startswith("__") and type(value) in (*SCALARS, *CONTAINERS) and is_data(value)


def _assigned(address: Address, holder: object, value: object) -> Iterator[tuple[Address, Any]]:
    if value is not ABSENT:
        yield address, value
    elif not issubclass(type(holder), type) and type(holder) is not ModuleType:  # a property, or a config
        try:
            value = getattr(holder, address.path[-1])
        except Exception:
            return
        if is_data(value):
            yield address, value


def _set_by(function: Any) -> Iterator[tuple[Address, Any]]:
    """The globals that a function such as `set_level(3)` writes."""
    if type(function) is FunctionType and not is_gpucells(function):
        scope = function.__globals__
        module = str(scope.get("__name__"))
        if attributes(sys.modules.get(module)) is scope and _has_data(module):
            for name in _written_by_setter(function.__code__) & scope.copy().keys():
                if _is_setting(name, scope[name]) or name in _given_to(function.__code__):
                    yield Address(module, (name,)), scope[name]


def _set_by_method(address: Address, holder: Any, name: str) -> Iterator[tuple[Address, Any]]:
    """The same for the attributes of a library's class, or of its one instance."""
    is_class = issubclass(type(holder), type)
    method = class_member(holder if is_class else type(holder), name)
    if type(method) is classmethod or (type(method) is FunctionType and not is_class):
        table, code = table_of(holder), getattr(getattr(method, "__func__", method), "__code__", None)
        for each in _written_by_setter(code, 1) & table.copy().keys() if code else ():
            if _is_setting(each, table[each]):
                yield address.child(each), table[each]


@functools.cache
def _given_to(code: CodeType) -> frozenset[str]:
    """The globals that it sets to an argument, which is the user's choice whatever its type."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    pairs = itertools.pairwise(bytecode.instructions(code))
    stores = (
        (one, two)
        for one, two in pairs
        if one.opname.startswith("LOAD_FAST") and two.opname == "STORE_GLOBAL"
    )
    return frozenset(store.argval for load, store in stores if load.argval in arguments)


@functools.cache
def _written_by_setter(code: CodeType, implicit: int = 0) -> frozenset[str]:
    """A function that takes nothing and calls something is setting up its process, and is no setter."""
    steps = list(bytecode.instructions(code))
    takes = code.co_argcount + code.co_kwonlyargcount > implicit or code.co_flags & 0x0C  # `*` or `**`
    if not takes and any(step.opname.startswith("CALL") for step in steps):
        return frozenset()
    load, store = ("LOAD_ATTR", "STORE_ATTR") if implicit else ("LOAD_GLOBAL", "STORE_GLOBAL")
    found = {step.argval for step in steps if step.opname == store}
    for at, step in enumerate(steps[:-1]):
        stores = any(each.opname == "STORE_SUBSCR" for each in steps[at + 1 : at + 4])
        if step.opname == load and (stores or steps[at + 1].argval in MUTATORS):
            found.add(step.argval)
    return frozenset(found)
