"""The first layer of the tracer: turn uses and changes of values into claims on live objects."""

from __future__ import annotations

import abc
import enum
import functools
import sys
import time
from collections.abc import Hashable, Iterator
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from gpucells.analysis.interpreter import on_gpu, undescribed
from gpucells.analysis.interpreter.shapes import shapes
from gpucells.analysis.interpreter.values import (
    ANY_KEY,
    ANY_SORT,
    UNKNOWN,
    Arguments,
    Atom,
    Bound,
    Fresh,
    Function,
    Library,
    Live,
    Method,
    Module,
    Part,
    Scope,
    Text,
    Value,
    join,
    one,
)
from gpucells.analysis.interpreter.world import Stores, Unanalysable, World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import catalog
from gpucells.model.claims import Claims, Touch
from gpucells.model.objects import Kind, Region, Survey, is_memoised
from gpucells.model.paths import WILDCARD
from gpucells.patching import stand_ins

STEP_LIMIT = 200_000
TIME_LIMIT = 5.0  # seconds of this thread's, since a step over large values can be slow
_MOST_INSTANCES = 64  # of one class that are told apart, as the blocks of a model
_LIBRARY_CALLABLES = ("ufunc", "_ArrayFunctionDispatcher", "cython_function_or_method", "_lru_cache_wrapper")
_MOST_TEXTS = 4  # that are told apart under one key
_ANY_TEXT = Text(WILDCARD)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__init_subclass__")


class Aspect(enum.Enum):
    """Which of the things inside a value a change can affect. The values name a survey's regions."""

    EVERYTHING = "everything"
    BUFFERS = "buffers"
    CONTAINERS = "containers"
    MODULES = "modules"


class Effects(abc.ABC):
    def __init__(self, world: World) -> None:
        self.world = world
        self.inspector = world.notebook.inspector
        self.claims = Claims()  # of the statement being traced
        self.stores: Stores = {}
        self.identity = object()
        self.grown: list[int] = []  # the serial of each object that was given something new; 0 if it is live
        self.own_classes: set[Atom] = set()  # that it has come across
        self.callbacks: dict[Bound, int] = {}  # and how much of `grown` each has seen
        self._done: set[Hashable] = set()
        self._used: set[Atom] = set()  # with all that they hold, until one is given something new
        self._covered: dict[str, set[int]] = {}  # by variable: the ids of layers and weights in use
        self._steps = 0
        self._deadline = time.thread_time() + TIME_LIMIT

    @abc.abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value: ...

    @abc.abstractmethod
    def methods(self, classes: Value) -> dict[str, Value]: ...

    @abc.abstractmethod
    def called_by_libraries(self, classes: Value) -> dict[str, Value]: ...

    @abc.abstractmethod
    def module_attribute(self, module: Module, name: Hashable) -> Value: ...

    @abc.abstractmethod
    def set_module_attribute(self, module: Module, name: Hashable, value: Value) -> None: ...

    @abc.abstractmethod
    def note_change(self, made: Fresh | Scope | None) -> None: ...

    @abc.abstractmethod
    def read_annotations(self, value: Value) -> None: ...

    def tick(self) -> None:
        self._steps += 1
        if self._steps > STEP_LIMIT or (not self._steps % 256 and time.thread_time() > self._deadline):
            raise Unanalysable("it reaches too much code to follow")

    def first_time(self, *key: Hashable) -> bool:
        """Claims last until the cell ends, so only the first statement that needs one makes it."""
        if key in self._done:
            return False
        self._done.add(key)
        return True

    def call_back(self, callee: Value, arguments: Arguments) -> None:
        """Follow a call that unseen code may make, now or at any later time."""
        self.call(callee, arguments)
        self.may_run_later(callee, arguments)

    def may_run_later(self, callee: Value, arguments: Arguments) -> None:
        self.callbacks.setdefault(Bound(callee, arguments), len(self.grown))

    def fresh(self, fields: dict[Hashable, Value] | None = None, role: str = "") -> Fresh:
        return Fresh(self.identity, fields or {}, role=role)

    def made_from(self, sources: Value) -> Fresh:
        result = self.fresh()
        kept: set[Atom] = set()
        for atom in sources:
            if isinstance(atom, Fresh) and not (atom.fields or atom.classes or atom.copy_of):
                kept |= atom.made_from  # flattened, or a chain of tasks would be walked again and again
            elif isinstance(atom, Fresh | Part | Function | Bound | Method) or self._can_change(atom):
                kept.add(atom)
        result.made_from = frozenset(kept)
        return result

    def _can_change(self, atom: Atom) -> bool:
        return isinstance(atom, Live) and self.inspector.kind(atom.thing) is not Kind.INERT

    def is_immutable(self, atom: Atom) -> bool:
        if isinstance(atom, Live):
            return isinstance(atom.thing, tuple | frozenset) or not self._can_change(atom)
        return not isinstance(atom, Fresh | Part)

    def mutable(self, value: Value) -> Value:
        """A tuple counts, for what it may hold."""
        return frozenset(
            atom
            for atom in value
            if not self.is_immutable(atom) or (isinstance(atom, Live) and type(atom.thing) is tuple)
        )

    def wrap(self, thing: Any, variable: str) -> Value:
        """The value that stands for a live object."""
        if stand_ins.is_redirected(thing):
            return one(Library(f"{stand_ins.random_module_of(thing)}.{thing.__name__}"))
        cls = type(thing := stand_ins.original(thing))
        if thing is self.world.notebook.namespace:
            self.looks_up_any_name(f"`{variable}` is the notebook's namespace")
            return UNKNOWN
        if issubclass(cls, ModuleType):
            members = names.members(thing)
            name = members.get("__name__", "")
            return one(Module(name, members) if self.inspector.is_own_module(members) else Library(name))
        if self.inspector.is_own(thing):
            return one(Live(thing, variable))
        if cls is functools.partial:
            given = tuple(self.wrap(argument, variable) for argument in thing.args)
            named = tuple((key, self.wrap(value, variable)) for key, value in thing.keywords.items())
            return one(Bound(self.wrap(thing.func, variable), Arguments(given, named)))
        if cls in (MethodType, BuiltinFunctionType) and not isinstance(
            thing.__self__, ModuleType | type | None
        ):
            return self._wrap_method(thing, variable)
        is_wrapper = cls.__name__ in _LIBRARY_CALLABLES or names.is_patch(thing)
        if cls in (FunctionType, BuiltinFunctionType) or is_wrapper:
            return self._wrap_library_function(thing, variable)
        if issubclass(cls, type):
            return one(Library(library_name(thing)))
        if cls is MethodType and issubclass(type(thing.__self__), type):
            return self._wrap_class_method(thing, variable)
        if self.inspector.kind(thing) is Kind.SETTINGS:
            return one(Library(_module_of(thing) or f"{cls.__module__}.{variable}"))
        return one(Live(thing, variable))

    def _wrap_method(self, method: Any, variable: str) -> Value:
        if self.inspector.is_own(function := getattr(method, "__func__", None)):
            receiver = self.wrap(method.__self__, variable)
            return one(Bound(one(Live(function, variable)), Arguments((receiver,))))
        name = getattr(method, "__name__", "")
        if family := self.inspector.global_generator(method.__self__):  # `from random import shuffle`
            module, _, key = variable.rpartition(".")
            scope = getattr(sys.modules.get(module), "__dict__", self.world.notebook.namespace)
            if scope.get(key) is not method or type(method) is MethodType:  # else the name is rebound
                self._holds_global_generator(variable)
            return one(Library(f"{family}.{name}"))
        return one(Method(Live(method.__self__, variable), name))

    def _wrap_class_method(self, method: Any, variable: str) -> Value:
        if self.inspector.is_own(method.__func__) or self.inspector.is_own(method.__self__):
            return self._wrap_method(method, variable)
        return one(Library(f"{library_name(method.__self__)}.{method.__name__}"))

    def _holds_global_generator(self, variable: str) -> None:
        self.run_alone(
            f"`{variable}` holds a global random generator itself, so a task's own cannot replace it"
        )

    def _wrap_library_function(self, function: Any, variable: str) -> Value:
        if type(function) is FunctionType and self.inspector.captures_graphs(function):
            on_gpu.uses_graphs(self.claims, f"`{variable}` captures or replays CUDA graphs")
        inner = function
        while (inner := getattr(inner, "__dict__", {}).get("__wrapped__")) is not None:
            self.tick()
            if self.inspector.is_own(inner):
                wrapper = getattr(function, "__globals__", {}).get("__name__", "functools")
                unknown = () if catalog.is_described(wrapper) else [Library(f"{wrapper}.{inner.__name__}")]
                variants = (
                    Live(each, variable) for each in variants_of(function) if self.inspector.is_own(each)
                )
                return frozenset(
                    [Live(function if is_memoised(function) else inner, variable), *variants, *unknown]
                )
        if "<locals>" in getattr(function, "__qualname__", "") and getattr(function, "__closure__", None):
            return one(Live(function, variable))
        return one(Library(library_name(function)))

    def survey(self, atom: Live) -> Survey:
        surveys = self.world.surveys
        if id(atom.thing) not in surveys:
            surveys[id(atom.thing)] = atom.thing, self.inspector.survey(atom.thing)
        return surveys[id(atom.thing)][1]

    def stored(self, thing: object) -> list[dict[Hashable, Value]]:
        """What this cell and unfinished tasks put into a live object."""
        return [stores[id(thing)] for stores in (self.stores, *self.world.stores) if id(thing) in stores]

    def stored_within(self, atom: Live) -> Value:
        inside = self.survey(atom).everything.objects
        tables = (self.stores, *self.world.stores)
        return join(v for stores in tables for key in stores if key in inside for v in stores[key].values())

    def looks_up_any_name(self, reason: str) -> None:
        self.claims.any_name = True
        self.run_alone(reason)

    def run_alone(self, reason: str) -> None:
        self.claims.alone = self.claims.alone or reason

    def glance(self, atom: Live) -> None:
        """Read an object, but nothing inside it."""
        if self.first_time("glance", atom):
            self.claims.uses.append(Touch(atom.variable, Region.of(atom.thing)))

    def use(self, value: Value) -> None:
        """Hand a value to code that cannot be seen, which may read all of it and call what it holds."""
        pending, seen = list(value - self._used), set(value)
        used = self._used
        while pending:
            self.tick()
            used.add(atom := pending.pop())
            more = set(self._use(atom)) - self._used - seen
            seen |= more
            pending += more
        self.read_annotations(frozenset(seen))

    def forget_uses(self) -> None:
        self._used = set()  # a new one, which a walk that has begun does not add to

    def _use(self, atom: Atom) -> Iterator[Atom]:
        if isinstance(atom, Part):
            yield atom.whole
        elif isinstance(atom, Method):
            yield atom.receiver
        elif isinstance(atom, Module):
            self.forget_uses()  # its variables are set in other ways
            yield from filter(self._is_data, self.module_attribute(atom, ANY_KEY))
        elif isinstance(atom, Library):
            self.claims.packages.add(names.package_of(atom.dotted))
        elif isinstance(atom, Live):
            if self._can_change(atom):
                self._use_live(atom)
                yield from self.stored_within(atom)
        elif isinstance(atom, Function | Bound):
            if self.first_time("called", atom):
                self.call_back(one(atom), Arguments(spread=UNKNOWN))
        elif isinstance(atom, Fresh):
            yield from self._use_fresh(atom)

    def _use_fresh(self, atom: Fresh) -> Value:
        if atom.role == "class":
            self._call_methods(one(atom), None)
            return frozenset()
        if atom.sorts and not atom.role:
            self.note_change(atom)  # whether using it changes it shows only once it exists
        for sort in atom.sorts - {ANY_SORT}:
            if self.first_time("sort", sort):
                undescribed.claim_for_sort(self.claims, sort)
        self._call_methods(atom.classes, one(atom))
        return join([atom.made_from, *atom.fields.values()])

    def _is_data(self, atom: Atom) -> bool:
        if isinstance(atom, Live):
            return not self.inspector.is_own(atom.thing)
        return isinstance(atom, Fresh) and atom.role != "class"

    def _use_live(self, atom: Live) -> None:
        covered = self._covered.setdefault(atom.variable, set())
        if id(atom.thing) in covered or not self.first_time("use", atom):
            return
        found = self.survey(atom)
        covered.update(found.modules.objects)  # or each layer of a model would be walked again
        if found.everything:
            self.claims.uses.append(Touch(atom.variable, found.everything))
        if found.stateful:
            self.claims.changes.append(Touch(atom.variable, found.stateful, assumed=True))
        if found.thread_bound:
            self.claims.foreground = (
                f"`{atom.variable}` holds a {found.thread_bound}, which is tied to its thread"
            )
        if found.global_generator:
            self._holds_global_generator(atom.variable)
        on_gpu.claim_for_objects(self.claims, atom.variable, found)
        if found.too_many_functions:
            self.run_alone(f"`{atom.variable}` holds too many functions to follow")
        undescribed.claim_for_objects(self.claims, atom.variable, found)
        self.claims.files_written.update(found.open_files)
        self.claims.files_read.update(found.read_files)
        feeds_functions = found.has_data_set or hasattr(type(atom.thing), "__next__")
        given = Arguments(spread=one(Part(atom)) | UNKNOWN if feeds_functions else UNKNOWN)
        for function in found.functions:
            if self.first_time("called", Live(function), given):
                self.call_back(one(Live(function, atom.variable)), given)
        for cls, receiver in self.instances_in(atom):
            self._call_methods(cls, receiver)
        if isinstance(atom.thing, type):
            self._call_methods(one(atom), None)

    def instances_in(self, atom: Live) -> Iterator[tuple[Value, Value]]:
        """Each class of the user's, and its instances. Many are stood for by the object that holds them."""
        for cls, instances in self.survey(atom).instances.items():
            is_few = len(instances) <= _MOST_INSTANCES
            few = frozenset(Live(each, atom.variable) for each in instances) if is_few else None
            yield one(Live(cls, atom.variable)), few or one(Part(atom))

    def _call_methods(self, classes: Value, receiver: Value | None) -> None:
        """With no receiver the class itself was handed over, and may be instantiated."""
        if not classes or not self.first_time("methods", classes, receiver):
            return
        self.own_classes |= classes
        if receiver is None:
            self.use(self.call(classes, Arguments(spread=UNKNOWN)))
        else:
            self.call_each(self.called_by_libraries(classes), receiver)

    def call_each(self, methods: dict[str, Value], receiver: Value) -> None:
        for name, method in methods.items():
            if name not in _CONSTRUCTORS and self.first_time("method", method, receiver):
                self.call_back(method, Arguments((receiver,), spread=UNKNOWN))

    def change(
        self, value: Value, aspect: Aspect = Aspect.EVERYTHING, only_if_training: bool = False, by: str = ""
    ) -> None:
        """Change a value, and perhaps anything inside it. `by` is a call that is only assumed to."""
        pending, seen = list(value), set(value)
        while pending:
            self.tick()
            more = self._change(pending.pop(), aspect, only_if_training, by) - seen
            seen |= more
            pending += more

    def _change(self, atom: Atom, aspect: Aspect, only_if_training: bool, by: str) -> Value:
        if isinstance(atom, Part):
            return one(atom.whole)
        if isinstance(atom, Method):
            return one(atom.receiver)
        if isinstance(atom, Fresh) and not (by and atom.role == "class"):
            self.note_change(atom)
            return join([*atom.fields.values(), self._hidden_aliases(atom)])
        if (
            isinstance(atom, Live)
            and self._can_change(atom)
            and not (by and self.inspector.is_own(atom.thing))
        ):
            found = self.survey(atom)
            region = getattr(found, aspect.value)
            self._use_live(atom)
            if region and (found.training or not only_if_training) and self.first_time(aspect, atom, not by):
                self.claims.changes.append(Touch(atom.variable, region, bool(by), by))
                self.claims.files_written.update(found.mapped_files if not by else ())
            return self.stored_within(atom)
        return frozenset()

    def _hidden_aliases(self, atom: Fresh) -> Value:
        # Within a cell, results of library calls are taken to be new, or `out = f(x); out += 1` would
        # change x. Another task's result is suspected until it exists, which costs only until then.
        return frozenset() if atom.maker is self.identity else atom.made_from

    def change_outside(self, value: Value, key: Hashable = None, stored: Value | None = None) -> None:
        """Set or remove an item or attribute, which leaves the other things in a collection alone."""
        for atom in value:
            if isinstance(atom, Library):
                self.run_alone(f"it changes `{atom.dotted}`, which the whole process shares")
            elif isinstance(atom, Module):
                self.set_module_attribute(atom, key, stored or UNKNOWN)
            elif isinstance(atom, Function):
                self.note_change(atom.closure)
            elif isinstance(atom, Fresh):
                self.note_change(atom)
                self.change(self._hidden_aliases(atom), Aspect.BUFFERS)
                self.keep_in(atom, key, stored)
            elif isinstance(atom, Part):
                self.change(one(atom))
                self.keep_in(atom.whole, ANY_KEY, stored)
            elif isinstance(atom, Live) and self._can_change(atom):
                if not self.is_plain_holder(atom.thing):
                    self.change(one(atom))
                elif self.first_time("outside", atom):
                    self.claims.changes.append(Touch(atom.variable, Region.of(atom.thing)))
                self.keep_in(atom, key, stored)

    def keep_in(self, holder: Atom, key: Hashable, stored: Value | None) -> None:
        if isinstance(holder, Fresh):
            fields = holder.fields
        elif isinstance(holder, Live) and self.inspector.kind(holder.thing) not in (Kind.BUFFER, Kind.INERT):
            fields = self.stores.setdefault(id(holder.thing), {})
        else:
            return  # what is assigned into an array is copied, not kept
        if stored:
            is_new = not stored <= fields.get(key, frozenset())
            if is_new and (isinstance(holder, Live) or holder in self._used):
                self.forget_uses()
            self.add_to(fields, key, stored, holder.serial if isinstance(holder, Fresh) else 0)

    def add_to(self, table: dict[Any, Value], key: Hashable, more: Value, serial: int) -> None:
        before = table.get(key, frozenset())
        table[key] = before | more
        if any(isinstance(atom, Text) for atom in more - before) and _ANY_TEXT not in before:
            if sum(isinstance(atom, Text) for atom in before) >= _MOST_TEXTS:  # it may grow for ever
                table[key] |= one(_ANY_TEXT)
            self.grown.append(serial)
        elif not more <= before and not (before and shapes(more) <= shapes(before)):
            self.grown.append(serial)

    def is_plain_holder(self, thing: object) -> bool:
        kind = self.inspector.kind(thing)
        own = self.inspector.is_own(thing) or (kind is Kind.SEALED and self.inspector.is_own(type(thing)))
        return own or kind in (Kind.CONTAINER, Kind.RECORD, Kind.MODULE)


def library_name(thing: Any) -> str:
    """What a description calls a function or class, or else where it says that it is from."""
    home = getattr(thing, "__globals__", {}).get("__name__") if type(thing) is FunctionType else None
    module = getattr(thing, "__module__", None) or home or type(thing).__module__
    if type(thing) is FunctionType and (home is None or home == "builtins"):
        module = undescribed.NO_MODULE
    if home == "collections" and thing.__code__.co_qualname.startswith("namedtuple."):
        return f"collections.NamedTuple.{thing.__name__}"  # each such class has its own copies
    name = getattr(thing, "__qualname__", None) or thing.__name__
    return catalog.name_of(thing, str(module)) or f"{module}.{name}"


def variants_of(function: Any) -> list[object]:
    """Those that are registered with a `functools.singledispatch` function."""
    registry = vars(function).get("registry")
    return list(registry.values()) if type(registry) is MappingProxyType else []


def _module_of(settings: object) -> str | None:
    """Such as `os.environ`."""
    module = str(type(settings).__module__)
    found = names.resolve(module)
    held = list(names.members(found).items()) if names.is_module(found) else []
    return next((f"{module}.{name}" for name, thing in held if thing is settings), None)
