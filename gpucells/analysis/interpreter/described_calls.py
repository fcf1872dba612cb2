"""A layer of the tracer: the claims that a call's description leads to."""

from __future__ import annotations

import io

from gpucells.analysis import observations, rules
from gpucells.analysis.interpreter import gradients, logs, on_gpu, outside, reads, settings, undescribed
from gpucells.analysis.interpreter.arguments import Given, may_be
from gpucells.analysis.interpreter.effects import Aspect
from gpucells.analysis.interpreter.items import ITEM
from gpucells.analysis.interpreter.results import views
from gpucells.analysis.interpreter.undescribed_calls import UndescribedCalls
from gpucells.analysis.interpreter.world import World
from gpucells.analysis.libraries import names
from gpucells.analysis.libraries.catalog import Callee, catalog
from gpucells.analysis.libraries.descriptions import Call
from gpucells.analysis.observations import observed
from gpucells.model.objects import Kind

from gpucells.analysis.interpreter.values import (  # isort: skip
    ANY_KEY, NOTHING, UNKNOWN, Arguments, Bound, Fresh, Function, Library, Live, Part, Value, constant, join,
    one, unread, whole_of,
)  # fmt: skip

_is_on = observed()(on_gpu.is_on)


class DescribedCalls(UndescribedCalls):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.library_calls: list[tuple[str, Value]] = []

    def apply(self, callee: Callee, receiver: Value, arguments: Arguments) -> Value:
        package = names.package_of(callee.name)
        if self.inspector.is_own(callee.thing):
            with_self = Arguments((receiver,)).then(arguments) if receiver else arguments
            return self.call(one(Live(callee.thing, callee.name)), with_self)
        if not callee.calls:
            return self.call_undescribed(callee.name, package, receiver, arguments)
        given = Given(callee, receiver, arguments, self.setting)
        if self._is_there_already(callee, given):
            with self.gradients(False):
                self.use(receiver)
            return receiver
        calls = [call for call in callee.calls if given.applies(call)]
        with self.gradients(self._may_record(callee, calls)):
            return self._apply_described(callee, calls, given)

    def _may_record(self, callee: Callee, calls: list[Call]) -> bool:
        said = gradients.of_calls(calls)
        if said == "on" or (said == "needed" and not self.recording):
            self.may_record_anywhere()
        starts_threads = names.package_of(callee.name) in rules.THREADS  # which have a mode of their own
        return said != "off" and (self.recording or starts_threads)

    def _is_there_already(self, callee: Callee, given: Given) -> bool:
        """`model.to(device)` changes nothing if that is where it is."""
        arguments = given.arguments
        if not callee.name.endswith(".to") or len(arguments.positional) + len(arguments.keywords) != 1:
            return False
        (device, *others), models = arguments.all() or UNKNOWN, given.receiver
        return (
            bool(models)
            and not others
            and isinstance(device, Live)
            and all(
                isinstance(model, Live)
                and self.inspector.kind(model.alike) is Kind.MODULE
                and _is_on(self.survey(model), unread(device))
                for model in models
            )
        )

    def _apply_described(self, callee: Callee, calls: list[Call], given: Given) -> Value:
        scoped, receiver, arguments = self.scoped, given.receiver, given.arguments
        self.claims.packages.add(names.package_of(callee.name))
        self.note_settings(callee, calls, given)
        self.claims.may_use_gpu |= not undescribed.is_on_host(callee.name)
        self.library_calls.append((callee.name, arguments.all() | receiver))
        from_callbacks = self._pass_on(callee, calls, arguments, receiver)
        if callee.name in catalog.caught:
            self.change(arguments.all() | receiver, by=callee.name)
        for call in calls:
            outside.claim_for_call(self.claims, callee.name, call, given, scoped)
            if call.gpu and any(isinstance(a, Live) and isinstance(a.alike, dict) for a in arguments.all()):
                observations.spoil()  # its options are read there
            on_gpu.claim_for_call(self.claims, callee.name, call, given)
            self._apply_to_objects(callee, call, given)
        deciding = [call for call in calls if call.returns or call.gives] or [Call(callee.calls[0].package)]
        results = (self.result_of(callee, call, given, from_callbacks) for call in deciding)
        return join([*results, self._apply_keywords(callee, given)]) or UNKNOWN

    def _pass_on(self, callee: Callee, calls: list[Call], arguments: Arguments, receiver: Value) -> Value:
        """Return what the callbacks among the arguments give."""
        if any(call.looks for call in calls):
            self.look_at(arguments.all() | receiver)
            return NOTHING
        results = self.hand_over(arguments, receiver)
        if not any(call.returns == "layers" for call in callee.calls):
            results |= self.call_objects(arguments.all(), receiver, names.described_in(callee.name))
        return results

    def note_settings(self, callee: Callee, calls: list[Call], given: Given) -> None:
        for call in calls:
            if call.sets:
                settings.note_call(self.claims, call.sets, given.arguments, self.certainty)
        settings.note_use(self.claims, callee.name, calls)

    def _apply_to_objects(self, callee: Callee, call: Call, given: Given) -> None:
        if call.pickles:
            loads = call.returns == "anything" or may_be(given.named.get("weights_only", NOTHING), "False")
            self._need_classes_by_name(given.arguments.all() | given.receiver, loads)
        elif (
            self.private
            and (call.writes or call.adds)
            and self._holds_own_code(given.arguments.all() | given.receiver)
        ):
            self.claims.globals |= self.private  # many writers fall back on pickle
        if call.logs:
            self._write_to_handlers(call.package, given.receiver)
        target, kept = given.all_of(call.changes), given.all_of(call.keeps)
        for atom in target:
            if isinstance(atom, Library):
                self._change_shared(atom)
            elif isinstance(atom, Live) and self.inspector.kind(atom.alike) in (Kind.STATEFUL, Kind.UNKNOWN):
                self.keep_in(atom, ANY_KEY, kept)  # any use counts as a change already
            elif call.part == "outside" and isinstance(atom, Part) and _is_of_collection(callee, given):
                self.change(one(atom), Aspect.CONTAINERS)
                self.keep_in(atom.whole, ANY_KEY, kept)
            elif call.part == "outside":
                key = constant(given.all_of(call.under) or UNKNOWN)
                self.change_outside(one(atom), key, kept or None)
            else:
                aspect = Aspect("modules" if call.part == "mode" else call.part)
                self.change(one(atom), aspect, only_if_training=call.part == "mode")
                self.keep_in(whole_of(atom), ANY_KEY, kept)

    def _change_shared(self, atom: Library) -> None:
        """Something that a library's module holds, such as `sys.path`."""
        thing = names.resolve(atom.dotted.removesuffix(f".{ITEM}"))
        if thing is not names.MISSING and not isinstance(thing, io.IOBase):
            if self.inspector.kind(thing) is not Kind.INERT:
                self.change_outside(one(atom))

    def _apply_keywords(self, callee: Callee, given: Given) -> Value:
        """What libraries agree on. Return what the call may give back because of it."""
        changed = given.named.get("out", NOTHING)
        if not (names.is_class(callee.thing) or callee.name.rpartition(".")[2][:1].isupper()):
            flags = (name for name in given.named if name == "inplace" or name.startswith("overwrite_"))
            if may_be(join(given.named[name] for name in flags), None):
                changed |= given.first if "inplace" in given.named else given.arguments.all()
        self.change(changed)
        changed = frozenset(atom for atom in changed if not self.is_immutable(atom))
        may_not_copy = may_be(given.named.get("copy", NOTHING), "False")
        return changed | views(given.first) if may_not_copy else changed

    def _need_classes_by_name(self, value: Value, loads: bool) -> None:
        """Pickle finds a class by its name, which must not have been rebound meanwhile."""
        if self.private and (loads or self._holds_own_code(value)):
            self.claims.globals |= self.private
        classes = reads.own_classes(self.world)
        if any(isinstance(atom, Live | Fresh | Part) for atom in value):
            self.claims.globals |= classes.keys() - self.private
        self.own_classes.update(Live(cls, name) for name, cls in classes.items())

    def _holds_own_code(self, value: Value) -> bool:
        pending, seen = list(value), set(value)
        while pending:
            atom = pending.pop()
            if isinstance(atom, Function | Bound) or (isinstance(atom, Fresh) and self.classes_of(atom)):
                return True
            more = one(atom.whole) if isinstance(atom, Part) and not atom.only_tensors else NOTHING
            if isinstance(atom, Fresh):
                is_tensor = atom.sorts <= {"torch", "torch.Tensor"} and not atom.role
                more = join([*atom.fields.values(), NOTHING if is_tensor else atom.made_from])
            elif isinstance(atom, Live) and self.can_change(atom):
                more = self.stored_within(atom)
            pending += more - seen
            seen |= more
        return False

    def _write_to_handlers(self, package: str, logger: Value) -> None:
        files, streams = logs.destinations(package, logger)
        outside.write(self.claims, frozenset(map(Live, files)))
        self.use(frozenset(Live(stream, "a log's stream") for stream in streams))


def _is_of_collection(callee: Callee, given: Given) -> bool:
    return bool(given.receiver) and names.package_of(callee.name) in ("builtins", "collections")
