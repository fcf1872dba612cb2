"""A layer of the tracer: turn uses and changes of values into claims on live objects."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from gpucells.analysis import observations
from gpucells.analysis.interpreter import on_gpu, reads, settings, undescribed
from gpucells.analysis.interpreter.live_objects import LiveObjects
from gpucells.analysis.interpreter.shapes import shapes
from gpucells.analysis.interpreter.world import Stores, World
from gpucells.analysis.libraries import names
from gpucells.model.claims import Sees, Touch
from gpucells.model.objects import Kind, Region, Survey
from gpucells.model.paths import WILDCARD

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, ANY_SORT, UNKNOWN, Arguments, Atom, Bound, Fresh, Function, Library, Live, Method, Module, Part,
    Text, Value, is_scalar, join, one, reachable,
)  # fmt: skip

_MOST_INSTANCES = 64  # of one class that are told apart, as the blocks of a model
_MOST_TEXTS = 4  # that are told apart under one key
_ANY_TEXT = Text(WILDCARD)
_CONSTRUCTORS = ("__init__", "__post_init__", "__new__", "__init_subclass__")
_COPYING = ("__deepcopy__", "__getstate__", "__reduce__", "__reduce_ex__", "state_dict", "get_extra_state")


class Aspect(enum.Enum):
    """Which of the things inside a value a change can affect. The values name a survey's regions."""

    EVERYTHING = "everything"
    BUFFERS = "buffers"
    CONTAINERS = "containers"
    MODULES = "modules"


class Effects(LiveObjects):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.stores: Stores = {}
        self.grown: list[int] = []  # the serial of each object that was given something new; 0 if it is live
        self.own_classes: set[Atom] = set()  # that it has come across
        self.callbacks: dict[
            tuple[Bound, bool], int
        ] = {}  # with `recording`; how much of `grown` each has seen
        self._unfinished: dict[Value, bool] = {}  # instances being set up, and whether each has been used
        # These two are by `recording`.
        self._used: dict[bool, set[Atom]] = {}  # with all that they hold, until one is given something new
        self._covered: dict[tuple[str, bool, bool], set[int]] = {}  # the ids of a variable's layers in use

    @contextlib.contextmanager
    def setting_up(self, instance: Fresh) -> Iterator[None]:
        """If its constructor hands it to a library, its methods are followed once it has its attributes."""
        self._unfinished[one(instance)] = False
        try:
            yield
        finally:
            was_used = self._unfinished.pop(one(instance))
        if was_used:
            self._call_methods(instance.classes, one(instance))

    def call_back(self, callee: Value, arguments: Arguments) -> None:
        """Follow a call that unseen code may make, now or at any later time."""
        with self.perhaps():
            self.call(callee, arguments)
        self.may_run_later(callee, arguments)

    def may_run_later(self, callee: Value, arguments: Arguments) -> None:
        self.callbacks.setdefault((Bound(callee, arguments), self.recording), len(self.grown))

    def fresh(self, fields: dict[Hashable, Value] | None = None, role: str = "") -> Fresh:
        return Fresh(self.identity, fields or {}, role=role)

    def fresh_of(self, *sorts: str) -> Value:
        """A new object of one of these library classes or packages."""
        return one(Fresh(self.identity, sorts=frozenset(sorts)))

    def made_from(self, sources: Value, detached: bool = False) -> Fresh:
        result = self.fresh()
        result.detached = detached
        kept: set[Atom] = set()
        for atom in sources:
            if isinstance(atom, Fresh) and not (
                atom.fields or atom.classes or atom.copy_of or atom.detached > detached
            ):
                kept |= atom.made_from  # flattened, or a chain of tasks would be walked again and again
            elif isinstance(atom, Fresh | Part | Function | Bound | Method) or self.can_change(atom):
                kept.add(atom)
        result.made_from = frozenset(kept)
        return result

    def stored(self, thing: object) -> list[dict[Hashable, Value]]:
        """What this cell and unfinished tasks put into a live object."""
        others = self._of_others(reads.stored_by_others(self.world, thing))
        if (own := self.stores.get(id(thing))) is None:
            return others
        # A key is left unread for as long as the table is.
        for symbol in [key for key in own if type(key) is observations.Symbol] if self.log else ():
            own[symbol.read()] = own.pop(symbol) | own.get(symbol.value, frozenset())
        return [own, *others]

    def stored_within(self, atom: Live) -> Value:
        found = self.survey(atom)
        tables = [table for key, table in self.stores.items() if key in found.everything.objects]
        tables += self._of_others(reads.stored_by_others_within(self.world, found))
        return join(value for table in tables for value in table.values())

    def _of_others(self, tables: list[dict[Hashable, Value]]) -> list[dict[Hashable, Value]]:
        if tables:
            observations.spoil()
        return tables

    def glance(self, atom: Live) -> None:
        """Read an object, but nothing inside it."""
        if self.first_time("glance", atom):
            self.claims.uses.append(Touch(atom.variable, Region.of(atom.thing)))

    def use(self, value: Value) -> None:
        """Hand a value to code that cannot be seen, which may read all of it and call what it holds."""
        if all(map(is_scalar, value)):
            return
        used = self._used.setdefault(self.recording, set())
        pending, seen = list(value - used), set(value)
        while pending:
            self.tick()
            used.add(atom := pending.pop())
            more = set(self._use(atom)) - self._used.get(self.recording, set()) - seen
            seen |= more
            pending += more
        self.read_annotations(frozenset(seen))

    def forget_uses(self) -> None:
        self._used = {}  # new sets, which a walk that has begun does not add to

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
            settings.note_read(self.claims, atom.dotted)
        elif isinstance(atom, Live):
            if self.can_change(atom):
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
        on_gpu.claim_for_result(self.claims, atom)
        if atom.sorts and not atom.role:
            self.note_change(atom)  # whether using it changes it shows only once it exists
        for sort in atom.sorts - {ANY_SORT}:
            if self.first_time("sort", sort):
                undescribed.claim_for_sort(self.claims, sort)
        self._call_methods(atom.classes, one(atom))
        held = join(atom.fields.values())
        if atom.is_deep_copy:
            return join([held, *map(self._use_original, atom.copy_of)])
        if atom.detached and self.recording:
            with self.gradients(False):
                self.use(atom.made_from)
            return held
        return held | atom.made_from

    def _use_original(self, atom: Atom) -> Value:
        """Using a deep copy runs the same code as using the original, which is only read."""
        if isinstance(atom, Fresh):
            return self.copied(join([atom.made_from, *atom.fields.values()]))
        assert isinstance(atom, Live)
        found = self.survey(atom)
        if found.bound_builtins or found.undescribed:  # not all of it may have been copied
            return one(atom)
        self._use_live(atom, as_copy=True)
        return self.copied(self.stored_within(atom))

    def look_at(self, value: Value) -> None:
        """Read all of it, as copying or pickling does, which advances no iterator and records no gradient."""
        self.use(self.copied(value))
        for atom in reachable(value):
            within = self.instances_in(atom) if isinstance(atom, Live) and self.can_change(atom) else ()
            for classes, instances in [(atom.classes, one(atom))] if isinstance(atom, Fresh) else within:
                hooks = {name: each for name, each in self.methods(classes).items() if name in _COPYING}
                self.call_each(hooks, instances)

    def _is_data(self, atom: Atom) -> bool:
        if isinstance(atom, Live):
            return not self.inspector.is_own(atom.alike)
        return isinstance(atom, Fresh) and atom.role != "class"

    def _use_live(self, atom: Live, as_copy: bool = False) -> None:
        covered = self._covered.setdefault((atom.variable, self.recording, as_copy), set())
        if id(atom.thing) in covered or not self.first_time("use", atom, as_copy):
            return
        found = self.survey(atom)
        covered.update(found.modules.objects)  # or each layer of a model would be walked again
        if found.stateful and not as_copy:
            self.claims.changes.append(Touch(atom.variable, found.stateful, assumed=True))
        if found.trainable and not as_copy:
            self.use_trainable(Touch(atom.variable, found.trainable, assumed=True))
        self._read_live(atom, found)
        self._run_code_within(atom, found, self.copied if as_copy else lambda value: value)

    def _read_live(self, atom: Live, found: Survey) -> None:
        if found.everything:
            self.claims.uses.append(Touch(atom.variable, found.everything))
        if found.tensors:
            self.claims.sees.add(Sees.BACKENDS)
        if found.thread_bound:
            self.claims.foreground = (
                f"`{atom.variable}` holds a {found.thread_bound}, which is tied to its thread"
            )
        if found.global_generator:
            self.holds_global_generator(atom.variable)
        on_gpu.claim_for_objects(self.claims, atom.variable, found)
        if found.hidden_functions:
            self.looks_up_any_name(f"`{atom.variable}` holds a Python function that cannot be seen")
        if found.too_many_functions:
            self.run_alone(f"`{atom.variable}` holds too many functions to follow")
        undescribed.claim_for_objects(self.claims, atom.variable, found)
        self.claims.files_written.update(found.open_files)
        self.claims.files_read.update(found.read_files)

    def _run_code_within(self, atom: Live, found: Survey, stand_in: Callable[[Value], Value]) -> None:
        feeds_functions = found.has_data_set or names.has(type(atom.thing), "__next__")
        given = Arguments(spread=stand_in(one(Part(atom))) | UNKNOWN if feeds_functions else UNKNOWN)
        for function in found.functions:
            if self.first_time("called", Live(function), given):
                self.call_back(one(Live(function, atom.variable)), given)
        for cls, receiver in self.instances_in(atom):
            self._call_methods(cls, stand_in(receiver))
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
        if receiver and receiver in self._unfinished:
            self._unfinished[receiver] = True
            return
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
            and self.can_change(atom)
            and not (by and self.inspector.is_own(atom.thing))
        ):
            found = self.survey(atom)
            region = getattr(found, aspect.value)
            with self.gradients(self.recording and not only_if_training):
                self._use_live(atom)
            if region and (found.training or not only_if_training) and self.first_time(aspect, atom, not by):
                self.claims.changes.append(Touch(atom.variable, region, bool(by), by))
                self.claims.files_written.update(found.mapped_files if not by else ())
            return self.stored_within(atom)
        return frozenset()

    def _hidden_aliases(self, atom: Fresh) -> Value:
        # Within a cell, results of library calls are taken to be new, or `out = f(x); out += 1` would
        # change x. Another task's result is suspected until it exists, which costs only until then.
        return frozenset() if atom.maker is self.identity or atom.is_deep_copy else atom.made_from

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
            elif isinstance(atom, Live) and self.can_change(atom):
                if not self.is_plain_holder(atom.thing):
                    self.change(one(atom))
                elif self.first_time("outside", atom):
                    self.claims.changes.append(Touch(atom.variable, Region.of(atom.thing)))
                self.keep_in(atom, key, stored)

    def keep_in(self, holder: Atom, key: Hashable, stored: Value | None) -> None:
        if isinstance(holder, Fresh):
            fields = holder.fields
        elif isinstance(holder, Live) and self.inspector.kind(holder.alike) not in (Kind.BUFFER, Kind.INERT):
            fields = self.stores.setdefault(id(holder.thing), {})
            if type(key) is observations.Symbol and key.is_read:
                key = key.value
        else:
            return  # what is assigned into an array is copied, not kept
        if stored:
            is_new = not stored <= fields.get(key, frozenset())
            if is_new and (isinstance(holder, Live) or any(holder in used for used in self._used.values())):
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
